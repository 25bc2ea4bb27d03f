"""Quantization-aware training."""

import logging
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from slimc.evaluation.evaluator import EvaluationResult
from slimc.ir.graph import Graph
from slimc.passes.base import GraphProperty
from slimc.passes.context import PassContext
from slimc.passes.distillation.distill import Distill

logger = logging.getLogger(__name__)

_MAX_NEGLIGIBLE_LOSS_RATIO = 1.1  # of the int8 graph's distillation loss to the float student's
_MAX_NEGLIGIBLE_DROP_FRACTION = 0.1  # of `max_drop`


@dataclass(frozen=True)
class Qat(Distill):
    """Distill with fake quantization and folded BatchNorm. The result is kept only if it scores better.

    Unless `steps` is set, the pass is skipped if there is no accuracy to recover.
    """

    name: ClassVar[str] = "qat"
    needs: ClassVar[dict[GraphProperty, str]] = {GraphProperty.QUANTIZED: "calibrate"}
    refuses: ClassVar[dict[GraphProperty, str]] = {}
    time_share: ClassVar[float] = 1.0
    augments: ClassVar[bool] = False  # so that the cached teacher is exact
    rate: float = 5e-5
    batch_size: int | None = 16

    def tune_options(self, graph: Graph, initial_score: EvaluationResult, context: PassContext) -> Self:
        """Disable the default feature loss after `distill`: a newly fitted feature adapter degrades the student."""
        distilled = any(step["name"] == Distill.name for step in graph.history)
        if distilled and not self.always_keep and self.feature_weight == Qat.feature_weight:
            return replace(self, feature_weight=0.0).tune_options(graph, initial_score, context)
        return super().tune_options(graph, initial_score, context)

    def run(self, graph: Graph, context: PassContext) -> Graph:
        # With synthetic data, a loss of accuracy on real images could not be detected.
        if context.data.kind == "synthetic" or (self.steps is None and not context.seconds_left):
            logger.debug("Skipping qat: the data is synthetic or no time is left")
            return graph
        if self.steps is None and not _has_recoverable_loss(graph, context):
            context.note("qat was skipped, since int8 left no accuracy that needs recovering.")
            return graph
        return super().run(graph, context)


def _has_recoverable_loss(quantized: Graph, context: PassContext) -> bool:
    """Return whether int8 costs enough accuracy, relative to its float student and the limits, to justify training."""
    constraints, score = context.constraints, context.score(quantized)
    is_within_limit = score.compute_drop_bound() <= constraints.max_drop
    budgets = constraints.latency_ms, constraints.max_bytes, constraints.max_parameters
    # With an external teacher the original may be untrained, so neither the limit nor the loss shows what is lost.
    trusts_original = not context.has_external_teacher
    if trusts_original and is_within_limit and all(budget is None for budget in budgets):
        return False
    if quantized.provenance.student is None:
        return True
    float_score = context.score(quantized.provenance.student)
    if trusts_original and score.loss <= _MAX_NEGLIGIBLE_LOSS_RATIO * float_score.loss:
        return False
    if not is_within_limit and float_score.compute_drop_bound() <= constraints.max_drop:
        return True
    return score.estimated_drop - float_score.estimated_drop > _MAX_NEGLIGIBLE_DROP_FRACTION * constraints.max_drop
