"""The latency service of the passes: timings that a resumed run replays, and the fastest operator implementations."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field

from slimc.cache.journal import Journal
from slimc.ir.graph import Graph
from slimc.ir.quantization import is_quantized
from slimc.passes.int8.autotune import find_fastest_implementations, quantize_with_placeholder_scales
from slimc.targets.latency.providers import DeviceConnectionError, Latency, LatencyProvider
from slimc.targets.lowering.onnx_lowering import ExportOptions, lower_to_onnx
from slimc.utils.progress import Progress


@dataclass
class LatencyProfiler:
    provider: LatencyProvider
    export_options: ExportOptions
    percentile: float
    timing_seconds: float  # for one model, by default
    journal: Journal
    progress: Progress
    notes: list[str]
    implementations: dict[str, str] = field(default_factory=dict)  # the fastest found so far, by operator
    board_lost: str | None = None  # the error with which the board's connection ended

    def query_provider[T](self, query: Callable[[LatencyProvider], T]) -> T:
        """Return `query(provider)`. If the board's connection fails, continue with estimates."""
        try:
            return query(self.provider)
        except DeviceConnectionError as error:
            self.journal.close()  # so that the same command resumes from here, with the board
            self.board_lost, self.provider = str(error), self.provider.create_fallback()
            self.notes.append(f"{error} Latency is estimated from here on.")
            self.progress.log_message(self.notes[-1])
            return query(self.provider)

    def time_models(self, models: Sequence[bytes], seconds: float) -> list[Latency]:
        """Time serialized ONNX models in alternation, for `seconds` in all."""

        def measure_latencies() -> list[dict[str, object]]:
            latencies = self.query_provider(lambda provider: provider.get_latencies(models, seconds, self.percentile))
            return list(map(asdict, latencies))

        key = self.journal.compute_key("time", list(models), seconds, self.provider.machine)
        return [Latency(**latency) for latency in self.journal.replay_or_compute(key, measure_latencies)]

    def measure_models(self, models: Sequence[bytes], duration_multiplier: float = 1) -> list[float]:
        """Return one latency in ms for each model: `Latency.ms` if measured, `Latency.high_ms` if estimated."""
        results = self.time_models(models, duration_multiplier * self.timing_seconds * len(models))
        return [result.ms if result.source == "measured" else result.high_ms for result in results]

    def serialize_int8_model(self, graph: Graph) -> bytes:
        """Return the int8 file. A float graph gets placeholder scales, which do not affect latency."""
        target = self.provider.target
        if not is_quantized(graph):
            graph = quantize_with_placeholder_scales(graph, target, self.implementations)
        return lower_to_onnx(graph, target, self.export_options).SerializeToString()

    def select_implementations(self, graph: Graph, reset: bool = False) -> None:
        """Time the implementations that are not yet chosen; with `reset`, all of them."""
        with self.progress.open_bar("timing operator implementations"):
            self.implementations = find_fastest_implementations(
                graph,
                self.provider.target,
                {} if reset else self.implementations,
                lambda models: self.time_models(models, self.timing_seconds),
            )
