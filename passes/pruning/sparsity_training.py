"""Sparsity training: an L1 penalty that drives the BatchNorm scales of unimportant channels to zero."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import nn
from torch.fx import Node

from slimc.ir.graph import Graph
from slimc.ir.nodes import get_module, get_single_user
from slimc.ir.ops import elementwise
from slimc.passes.context import PassContext
from slimc.passes.distillation.distill import Distill
from slimc.train.batchnorm_sparsity import ScalePenalty, compute_near_zero_fraction, find_prunable_batchnorms
from slimc.train.losses import Term

_RAMP_START = 0.1  # fraction of `strength`
_MIN_NEAR_ZERO_FRACTION = 0.1  # below this fraction of near-zero scales, the penalty is reported as too weak


@dataclass(frozen=True)
class SparsityTrain(Distill):
    """Distill with an L1 penalty on BatchNorm scales, to prepare for pruning by `bn-scale`."""

    name: ClassVar[str] = "sparsity-train"
    keeps_best_epoch: ClassVar[bool] = False  # the penalty is expected to reduce accuracy
    feature_weight: float = 0.0
    strength: float = 1e-4
    delay: float = 0.15  # fraction of the run before the penalty starts
    rescale: float = 1.0  # factor applied to the scales during training; preserves the outputs

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.strength > 0, f"strength must be greater than 0, got {self.strength}")
        self.require(0 <= self.delay < 1, f"delay must be at least 0 and below 1, got {self.delay}")
        self.require(0 < self.rescale <= 1, f"rescale must be greater than 0 and at most 1, got {self.rescale}")

    def get_strength(self, progress: float) -> float:
        """Return the penalty weight. It peaks halfway from `delay` to the end, before the learning rate decays."""
        ramp = np.interp(progress, [self.delay, (1 + self.delay) / 2], [_RAMP_START, 1.0], left=0.0)
        return self.strength * float(ramp)

    def build_loss_terms(self, graph: Graph, context: PassContext) -> list[Term]:
        return [*super().build_loss_terms(graph, context), ScalePenalty(self.get_strength)]

    def run(self, graph: Graph, context: PassContext) -> Graph:
        if not find_prunable_batchnorms(graph):
            context.note(f"{self.name} was skipped: no prunable channel has a BatchNorm.")
            return graph
        rescaled = rescale_batchnorm(graph, self.rescale)
        trained = self.tune_options(rescaled, context.score(rescaled), context).train(rescaled, context).graph
        trained = rescale_batchnorm(trained, 1 / self.rescale)
        if (fraction := compute_near_zero_fraction(trained)) < _MIN_NEAR_ZERO_FRACTION:
            context.note(
                f"After {self.name}, only {fraction:.0%} of the BatchNorm scales are near zero. "
                "The penalty was too weak for a run this long: raise its strength or rate, or lower rescale."
            )
        return trained


@torch.no_grad()
def rescale_batchnorm(graph: Graph, factor: float) -> Graph:
    """Return an equivalent copy in which each BatchNorm that feeds only weighted layers is scaled by `factor`."""
    graph = graph.copy()
    for node in find_prunable_batchnorms(graph):
        consumers = _find_consumers(node)
        if all(isinstance(get_module(consumer), nn.Conv2d | nn.Linear) for consumer in consumers) and not any(
            map(graph.is_shared, [node, *consumers])
        ):
            get_module(node).weight *= factor
            get_module(node).bias *= factor
            for consumer in consumers:
                get_module(consumer).weight /= factor
    return graph


def _find_consumers(node: Node) -> list[Node]:
    user = get_single_user(node)
    is_homogeneous = user is not None and user.target in (elementwise.relu, elementwise.leaky_relu)
    return list(user.users if user is not None and is_homogeneous else node.users)
