"""Fine-tuning on labels only."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from slimc.evaluation.evaluator import EvaluationResult
from slimc.ir.graph import Graph
from slimc.passes.context import PassContext
from slimc.passes.distillation.distill import Distill

_ACCURACY_DROPS, _RATE_DIVISORS = (2, 5, 20), (10, 50, 100)


@dataclass(frozen=True)
class FineTune(Distill):
    """Train on the labels with early stopping. With `original_rate`, the rate depends on the accuracy drop."""

    name: ClassVar[str] = "fine-tune"
    soft_weight: float = 0.0
    feature_weight: float = 0.0
    patience: int | None = 4
    original_rate: float | None = None  # the Adam learning rate of the model's original training

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(
            self.original_rate is None or self.original_rate > 0,
            f"original_rate must be greater than 0, got {self.original_rate}",
        )

    def tune_options(self, graph: Graph, initial_score: EvaluationResult, context: PassContext) -> Self:
        if self.original_rate is None:
            return super().tune_options(graph, initial_score, context)
        rate = self.original_rate / float(np.interp(initial_score.drop, _ACCURACY_DROPS, _RATE_DIVISORS))
        return replace(self, rate=rate, original_rate=None).tune_options(graph, initial_score, context)
