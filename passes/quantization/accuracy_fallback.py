"""Fallbacks for an int8 model whose accuracy drop exceeds `max_drop`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from slimc.evaluation.result import EvaluationResult
from slimc.ir.graph import Graph
from slimc.ir.nodes import get_qualified_name
from slimc.passes.base import GraphProperty, Pass
from slimc.passes.context import GraphPass, PassContext
from slimc.passes.int8.autotune import quantize_with_placeholder_scales
from slimc.passes.quantization.calibrate import Calibrate
from slimc.passes.quantization.data_free import ERROR_TARGET

logger = logging.getLogger(__name__)

_DEFAULT_MAX_FLOAT_LAYERS = 12


@dataclass(frozen=True)
class _Attempt:
    graph: Graph  # in float
    passes: Sequence[GraphPass]  # that quantize it
    ms: float
    is_mostly_int8: bool


@dataclass(frozen=True)
class Rescue(Pass):
    """Revert to an earlier candidate, or keep the most sensitive layers in float."""

    name: ClassVar[str] = "rescue"
    needs: ClassVar[dict[GraphProperty, str]] = {GraphProperty.QUANTIZED: "calibrate"}
    refuses: ClassVar[dict[GraphProperty, str]] = {}
    time_share: ClassVar[float] = 0.3
    most_float_layers: int | None = None  # default: 12; unlimited without data

    def __post_init__(self) -> None:
        self.require(
            (self.most_float_layers or 0) >= 0, f"most_float_layers must be at least 0, got {self.most_float_layers}"
        )

    def run(self, graph: Graph, context: PassContext) -> Graph:
        max_drop, data_free = context.constraints.max_drop, context.data.kind == "synthetic"
        has_latency_headroom = (
            data_free and context.constraints.latency_ms is not None and not _exceeds_budget(graph, context)
        )
        target_drop = min(ERROR_TARGET, max_drop) if has_latency_headroom else max_drop

        def is_acceptable(score: EvaluationResult) -> bool:
            return score.drop <= target_drop and context.is_within_limits(score)

        best, best_score = graph, context.score(graph)
        if is_acceptable(best_score):
            return graph
        for attempt in self._list_attempts(graph, context):
            # Without data, accuracy takes priority: the user can detect a missed budget but not an accuracy loss.
            ignore_budgets = data_free and best_score.drop > max_drop
            if not (ignore_budgets or (attempt.is_mostly_int8 and context.constraints.fits_latency(attempt.ms))):
                continue
            quantized = context.manager.run(attempt.passes, attempt.graph, context)
            if not ignore_budgets and _exceeds_budget(quantized, context):
                continue
            score = context.score(quantized)
            logger.debug("Attempt at %.3g ms: drop=%.2f, target=%.2f", attempt.ms, score.drop, target_drop)
            if is_acceptable(score) or score.drop < best_score.drop:
                best, best_score = quantized.with_provenance(fallbacks=graph.provenance.fallbacks), score
            if is_acceptable(score) or (not context.seconds_left and best is not graph and not ignore_budgets):
                break
        if _get_student(best).module is not _get_student(graph).module:
            context.note("The fastest candidate exceeded the accuracy limit in int8, so an earlier one was exported.")
        elif data_free and best is not graph:
            context.note("To reduce the output error on synthetic images, some layers stay in float.")
        return best

    def _list_attempts(self, graph: Graph, context: PassContext) -> list[_Attempt]:
        """Return the earlier candidates and the sets of float layers, fastest first, each with the plan's passes."""
        student, data_free = _get_student(graph), context.data.kind == "synthetic"
        passes = [step for step in context.manager.later_passes if not isinstance(step, Rescue)]
        index = next((index for index, step in enumerate(passes) if isinstance(step, Calibrate)), len(passes))
        calibrate, *last_passes = passes[index:] or [Calibrate()]  # a user's pass may have calibrated
        assert isinstance(calibrate, Calibrate)
        options = [
            (fallback, calibrate, [*passes[:index], calibrate, *last_passes])
            for fallback in graph.provenance.fallbacks
            if fallback.history != student.history
        ]
        nodes = sorted((node for node in graph.nodes if "error" in node.meta), key=lambda node: -node.meta["error"])
        is_unpruned = data_free and student.module is context.original.module
        if is_unpruned or context.is_within_limits(context.score(student)):
            for count in self._list_float_layer_counts(len(nodes), data_free):
                names = (*calibrate.float_layers, *map(get_qualified_name, nodes[:count]))
                step = replace(calibrate, float_layers=tuple(dict.fromkeys(names)))
                options.append((student, step, [step, *last_passes]))
        implementations = context.profiler.implementations
        placeholders = [
            quantize_with_placeholder_scales(start, context.target, step.forms or implementations, step.float_layers)
            for start, step, _ in options
        ]
        latencies = context.latencies(placeholders) if options else []
        attempts = [
            _Attempt(start, steps, ms, len(step.float_layers) - len(calibrate.float_layers) <= len(nodes) // 3)
            for (start, step, steps), ms in zip(options, latencies, strict=True)
        ]
        return attempts if data_free else sorted(attempts, key=lambda attempt: attempt.ms)

    def _list_float_layer_counts(self, layer_count: int, data_free: bool) -> list[int]:
        """Return the number of float layers for each attempt."""
        if data_free:
            max_count = (
                layer_count - 1 if self.most_float_layers is None else min(self.most_float_layers, layer_count - 1)
            )
            counts = _DEFAULT_MAX_FLOAT_LAYERS // 3, _DEFAULT_MAX_FLOAT_LAYERS, 3 * _DEFAULT_MAX_FLOAT_LAYERS, max_count
            return sorted({min(count, max_count) for count in counts}) if max_count > 0 else []
        max_count = _DEFAULT_MAX_FLOAT_LAYERS if self.most_float_layers is None else self.most_float_layers
        return [count for count in (2, 5, max_count) if count <= min(max_count, layer_count // 3)]


def _get_student(quantized: Graph) -> Graph:
    assert quantized.provenance.student is not None
    return quantized.provenance.student


def _exceeds_budget(quantized: Graph, context: PassContext) -> bool:
    return not context.fits_latency_budget(quantized) or context.exceeds_size_budget(quantized)
