"""The read-only services of a pass. Passes communicate only through the graphs that they return."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self
from weakref import WeakKeyDictionary

from torch import fx

from slimc.cache.fingerprint import compute_fingerprint
from slimc.cache.journal import Journal
from slimc.data import DataSplits
from slimc.evaluation.evaluator import EvaluationResult, Evaluator, create_torch_runner
from slimc.ir.graph import Graph
from slimc.ir.quantization import is_quantized
from slimc.ir.subgraph import get_internal_resolution
from slimc.passes.constraints import Constraints
from slimc.passes.profiler import LatencyProfiler
from slimc.targets.latency.providers import Latency
from slimc.targets.lowering.onnx_lowering import ExportOptions, lower_to_onnx
from slimc.targets.runtime.batch_inference import create_ort_runner
from slimc.targets.spec import Target
from slimc.train.trainer import Trainer
from slimc.utils.progress import Progress

logger = logging.getLogger(__name__)

_SIZE_BUDGET_FRACTION = 0.98  # calibration can add operators


class PassInterrupted(KeyboardInterrupt):
    """Ctrl-C in a pass that already has a usable result, `graph`."""

    def __init__(self, graph: Graph, description: str) -> None:
        super().__init__()
        self.graph, self.description = graph, description


class GraphPass(Protocol):
    """What the manager requires of a pass. `slimc.passes.Pass` implements it."""

    @property
    def name(self) -> str: ...
    def run(self, graph: Graph, context: PassContext) -> Graph: ...
    def get_time_weight(self, context: PassContext) -> float: ...
    def as_dict(self) -> dict[str, Any]: ...


class PassRunner(Protocol):
    """What the context requires of the pass manager."""

    later_passes: tuple[GraphPass, ...]

    def run_plan(self, passes: Sequence[GraphPass], context: PassContext) -> Graph: ...
    def list_alternatives(self, quantized: Graph, context: PassContext) -> list[Graph]: ...
    def run(self, passes: Sequence[GraphPass], graph: Graph, context: PassContext) -> Graph: ...
    def apply(self, step: GraphPass, graph: Graph, context: PassContext) -> Graph: ...


@dataclass(frozen=True)
class PassContext:
    original: Graph
    data: DataSplits
    constraints: Constraints
    manager: PassRunner
    profiler: LatencyProfiler
    trainer: Trainer
    evaluator: Evaluator
    progress: Progress
    seed: int
    time_limit: float
    deadline: float  # of the running pass, on the journal's clock
    has_external_teacher: bool = False  # if so, closeness to the original does not indicate a good student
    notes: list[str] = field(default_factory=list)  # append-only, for the report
    curve: list[dict[str, Any]] = field(default_factory=list)  # append-only: the candidates timed and scored
    training_outcomes: list[tuple[float, float]] = field(default_factory=list)  # append-only: drops before and after
    score_cache: dict[str, EvaluationResult] = field(default_factory=dict)  # by the graph's fingerprint
    calibration_cache: WeakKeyDictionary[fx.GraphModule, tuple[object, Graph]] = field(
        default_factory=WeakKeyDictionary
    )

    @property
    def target(self) -> Target:
        return self.profiler.provider.target

    @property
    def export_options(self) -> ExportOptions:
        return self.profiler.export_options

    @property
    def journal(self) -> Journal:
        return self.trainer.journal

    @property
    def seconds_left(self) -> float:
        """The only clock that a pass may read, since a resumed run must see the same times."""
        return max(0.0, self.deadline - self.journal.get_elapsed_seconds())

    @property
    def drop_limit(self) -> float:
        """The limit for a drop's upper bound. It is `max_drop`, unless there are too few samples to verify that."""
        max_drop, min_bound = self.constraints.max_drop, self.evaluator.original.compute_drop_bound()
        return max_drop if min_bound <= max_drop else min_bound + max_drop / 2

    def is_within_limits(self, score: EvaluationResult) -> bool:
        """Whether the observed drop, and each class's, is within its limit."""
        constraints = self.constraints
        return score.drop <= constraints.max_drop and not score.count_classes_over(constraints.max_class_drop)

    def limit_time(self, seconds: float | None) -> Self:
        """Return a context whose deadline is at most `seconds` from now."""
        if seconds is None:
            return self
        return replace(self, deadline=min(self.deadline, self.journal.get_elapsed_seconds() + seconds))

    def apply(self, step: GraphPass, graph: Graph, seconds: float | None = None) -> Graph:
        """Run another pass through the manager, within `seconds` if it trains."""
        return self.manager.apply(step, graph, self.limit_time(seconds))

    def time(self, models: Sequence[bytes], seconds: float) -> list[Latency]:
        return self.profiler.time_models(models, seconds)

    def latencies(self, graphs: Sequence[Graph], duration_multiplier: float = 1) -> list[float]:
        """Return each graph's int8 latency in ms, timed in alternation so that drift affects all equally."""
        return self.profiler.measure_models(list(map(self.profiler.serialize_int8_model, graphs)), duration_multiplier)

    def latency(self, graph: Graph, duration_multiplier: float = 1) -> float:
        return self.latencies([graph], duration_multiplier)[0]

    def measure_latency_ratio(self, graph: Graph, reference: Graph) -> float:
        graph_ms, reference_ms = self.latencies([graph, reference])
        return graph_ms / reference_ms

    def fits_latency_budget(self, graph: Graph) -> bool:
        """Apply `Constraints.fits_latency`. Without a latency budget, nothing is timed."""
        return self.constraints.latency_ms is None or self.constraints.fits_latency(self.latency(graph))

    def exceeds_size_budget(self, graph: Graph) -> bool:
        """Whether a float or quantized graph is over `max_parameters` or `max_bytes`."""
        max_parameters, max_bytes = self.constraints.max_parameters, self.constraints.max_bytes
        if max_parameters is not None and (graph.provenance.student or graph).parameter_count > max_parameters:
            return True
        fraction = 1 if is_quantized(graph) else _SIZE_BUDGET_FRACTION
        return max_bytes is not None and len(self.profiler.serialize_int8_model(graph)) > fraction * max_bytes

    def score(self, graph: Graph) -> EvaluationResult:
        """Evaluate on the validation data. The result omits the model's outputs, which are too large to cache."""

        def compute_score() -> dict[str, Any]:
            return vars(self._evaluate_graph(graph)) | {"decoded_outputs": ()}

        if (fingerprint := compute_fingerprint(graph)) not in self.score_cache:
            fields = self.journal.load_or_compute(self.journal.compute_key("score", fingerprint), compute_score)
            self.score_cache[fingerprint] = EvaluationResult(**fields)
        return self.score_cache[fingerprint]

    def _evaluate_graph(self, graph: Graph) -> EvaluationResult:
        """A quantized graph is evaluated by running its file."""
        if is_quantized(graph):
            return self.evaluator.evaluate_model(create_ort_runner(lower_to_onnx(graph, self.target), self.target))
        return self.evaluator.evaluate_model(create_torch_runner(graph, self.trainer.device_config, use_autocast=True))

    def add_to_curve(
        self, graph: Graph, ms: float, description: str, score: EvaluationResult | None = None
    ) -> EvaluationResult:
        """Add a candidate to the report's chart. `score` defaults to that of `graph`."""
        score = score or self.score(graph)
        size, parameters = get_internal_resolution(graph), graph.parameter_count
        point = {"ms": ms, "accuracy": score.accuracy, "agreement": score.agreement, "drop": score.drop}
        self.curve.append(point | {"parameters": parameters, "resolution": list(size)})
        estimated = " (estimated)" * (self.profiler.provider.source == "estimated")
        self.progress.log_message(
            f"{description}: {ms:.3g} ms{estimated}, {score.drop:.1f} points lost, "
            f"{parameters:,} parameters at {'x'.join(map(str, size))}"
        )
        return score

    def note(self, message: str) -> None:
        self.notes.append(message)
        self.progress.log_message(message)

    def note_failure(self, activity: str, error: Exception) -> None:
        """Record an error that the compile survives."""
        logger.debug("%s failed", activity, exc_info=error)
        reason = str(error).partition("\n")[0]
        self.note(f"{activity} failed ({type(error).__name__}: {reason}), so slimc kept the best result before it.")


def append_history(graph: Graph, step: GraphPass) -> Graph:
    """Return `graph` with `step` in its history. A pass that chose something by timing records the choice itself."""
    return replace(graph, history=(*graph.history, step.as_dict()))
