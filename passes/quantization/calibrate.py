"""Post-training quantization: operator implementations, quantizers, ranges and bias correction."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import ClassVar, Literal

from torch import Tensor

from slimc.data import Samples
from slimc.evaluation.tasks import Task
from slimc.ir.graph import Graph, Provenance
from slimc.ir.nodes import find_reachable_nodes, get_qualified_name
from slimc.passes.analysis.gradient_probe import sample_inputs
from slimc.passes.base import GraphProperty, Pass
from slimc.passes.context import PassContext, append_history
from slimc.passes.int8.autotune import apply_implementations, check_implementations
from slimc.passes.int8.qdq_insertion import find_quantized_values, insert_quantizers
from slimc.passes.quantization.bias_correction import correct_biases, is_integer_layer
from slimc.passes.quantization.data_free import find_prediction_layers
from slimc.passes.quantization.equalization import equalize_channels, has_restore_operators
from slimc.passes.quantization.range_estimation import fit_ranges

logger = logging.getLogger(__name__)

_SAMPLE_COUNT = 48
_MIN_SAMPLE_COUNT = 2
_MAX_ELEMENTS = _SAMPLE_COUNT * 3 * 640 * 640  # of all calibration inputs together
_ELEMENTS_PER_SECOND = 2**20  # of the time limit, counted as at least `_MIN_SECONDS`
_MIN_SECONDS = 10
_BATCH_ELEMENTS = 4 * 3 * 224 * 224  # backpropagation holds every activation of a batch, and its gradient


@dataclass(frozen=True)
class Calibrate(Pass):
    """Quantize to int8, with ranges fitted on training images."""

    name: ClassVar[str] = "calibrate"
    refuses: ClassVar[dict[GraphProperty, str]] = {GraphProperty.QUANTIZED: "there is nothing left to calibrate"}
    gives: ClassVar[tuple[GraphProperty, ...]] = (GraphProperty.QUANTIZED,)
    samples: int | None = None  # default: 48, or fewer for a large input and a short time limit
    forms: dict[str, str] | None = None  # default: the fastest on the target
    float_layers: tuple[str, ...] = ()
    equalize: Literal["auto", "full", "free", "off"] = "auto"  # free adds no operator; auto may, within the budget

    def __post_init__(self) -> None:
        self.require(self.samples is None or self.samples > 0, f"samples must be greater than 0, got {self.samples}")
        check_implementations(self.forms or {})

    def check(self, context: PassContext) -> None:
        # A resolved plan can also name a restore operator that equalization adds.
        layer_names = {name for name in self.float_layers if not name.startswith("restored.")}
        unknown = layer_names - {get_qualified_name(node) for node in context.original.nodes}
        self.require(
            not unknown,
            f"float_layers contains unknown names {sorted(unknown)}; `slimc inspect` lists the model's layers",
        )

    def run(self, graph: Graph, context: PassContext) -> Graph:
        key, cached = (self, graph.history), context.calibration_cache.get(graph.module)
        if cached is None or cached[0] != key:
            step = replace(self, samples=self.samples or compute_sample_count(graph, context.time_limit))
            if self.forms is None:
                context.profiler.select_implementations(graph)
                step = replace(step, forms=dict(context.profiler.implementations))
            # Without provenance, since a reference to `graph` would keep its cache entry alive.
            quantized = replace(step._quantize_graph(graph, context), provenance=Provenance())
            cached = context.calibration_cache[graph.module] = key, quantized
        return replace(cached[1], provenance=replace(graph.provenance, student=graph))

    def _quantize_graph(self, graph: Graph, context: PassContext) -> Graph:
        data_free = context.data.kind == "synthetic"
        float_layers = (*self.float_layers, *(find_prediction_layers(graph) if data_free else ()))
        with context.progress.open_bar(self.name):
            batches = read_calibration_batches(graph, context.data.train, self.samples or _SAMPLE_COUNT, context.seed)
            equalization_batches, task = batches[: -(-len(batches) // 2)], None if data_free else context.trainer.task

            def equalize_graph(folded: Graph) -> Graph:
                return equalize_channels(
                    folded,
                    find_quantized_values(folded, float_layers),
                    equalization_batches,
                    self.equalize == "free",
                    task,
                )

            folded = apply_implementations(
                graph, context.target, self.forms or {}, None if self.equalize == "off" else equalize_graph
            )
            quantized = insert_quantizers(folded, context.target.weight_limit, float_layers)
            if (
                self.equalize == "auto"
                and not data_free
                and _exceeds_budget_with_equalization(quantized, graph, context)
            ):
                logger.debug("Restore operators exceed the latency budget; recalibrating with equalize=free")
                return replace(self, equalize="free")._quantize_graph(graph, context)
            calibrate_graph(quantized, batches, task)
        return append_history(quantized, replace(self, equalize="full" if self.equalize == "auto" else self.equalize))


def _count_input_elements(graph: Graph) -> int:
    return sum(map(math.prod, graph.signature.input_shapes))


def compute_sample_count(graph: Graph, time_limit: float) -> int:
    """Return the default number of calibration samples for the input size of `graph` and `time_limit` in seconds."""
    elements = min(_MAX_ELEMENTS, _ELEMENTS_PER_SECOND * max(time_limit, _MIN_SECONDS))
    return max(_MIN_SAMPLE_COUNT, min(_SAMPLE_COUNT, int(elements / _count_input_elements(graph))))


def read_calibration_batches(graph: Graph, samples: Samples, count: int, seed: int) -> list[tuple[Tensor, ...]]:
    """Return `count` random samples in batches of at most `_BATCH_ELEMENTS` elements, or of one sample."""
    batch_size = max(1, _BATCH_ELEMENTS // _count_input_elements(graph))
    return [
        batch
        for inputs in sample_inputs(graph, samples, count, seed)
        for batch in zip(*(x.tensor_split(-(-len(x) // batch_size)) for x in inputs), strict=True)
    ]


def _exceeds_budget_with_equalization(quantized: Graph, graph: Graph, context: PassContext) -> bool:
    if context.constraints.latency_ms is None or not has_restore_operators(quantized):
        return False
    equalized_ms, baseline_ms = context.latencies([quantized, graph])
    return not context.constraints.fits_latency(equalized_ms) and equalized_ms > baseline_ms


def calibrate_graph(graph: Graph, batches: Sequence[Sequence[Tensor]], task: Task | None = None) -> None:
    """Fit ranges and correct biases in place. `meta["error"]` of each layer gets its adjacent quantizers' error."""
    for quantizer, error in fit_ranges(graph, batches, task).items():
        for get_neighbors in (attrgetter("all_input_nodes"), attrgetter("users")):
            nearest = list(
                filter(is_integer_layer, find_reachable_nodes([quantizer], get_neighbors, stop=is_integer_layer))
            )
            for node in nearest:
                node.meta["error"] = node.meta.get("error", 0.0) + error / len(nearest)
    correct_biases(graph, batches)
