"""Latencies as ratios to a reference that is timed beside them, so that drift in the machine's speed cancels."""

import statistics
from weakref import WeakKeyDictionary

from torch import fx

from slimc.ir.graph import Graph
from slimc.passes.profiler import LatencyProfiler


class RatioTimer:
    def __init__(self, reference: Graph, profiler: LatencyProfiler) -> None:
        self._profiler, self._reference_model = profiler, profiler.serialize_int8_model(reference)
        self._reference_timings = profiler.measure_models([self._reference_model], 2)
        self._ratios: WeakKeyDictionary[fx.GraphModule, float] = WeakKeyDictionary({reference.module: 1.0})

    @property
    def reference_ms(self) -> float:
        """The median of all timings so far, so that a slow period does not decide a budget."""
        return statistics.median(self._reference_timings)

    def measure_ratio(self, graph: Graph, duration_multiplier: float = 1) -> float:
        """Return the int8 latency of `graph` over the reference's. Each graph is timed once."""
        if graph.module not in self._ratios:
            models = [self._reference_model, self._profiler.serialize_int8_model(graph)]
            reference_ms, ms = self._profiler.measure_models(models, duration_multiplier)
            self._reference_timings.append(reference_ms)
            self._ratios[graph.module] = ms / reference_ms
        return self._ratios[graph.module]
