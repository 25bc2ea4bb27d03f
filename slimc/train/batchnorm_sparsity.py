"""The L1 penalty on BatchNorm scales, and statistics of their sparsity."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from slimc.ir.channel_propagation import Role
from slimc.ir.graph import Graph
from slimc.ir.groups import find_groups
from slimc.ir.nodes import get_module
from slimc.ir.ops.layers import BATCH_NORMS
from slimc.train.losses import Step, Term, Weight, resolve_weight

_NEAR_ZERO_RATIO = 0.1  # relative to the 90th percentile of the scale magnitudes


def find_prunable_batchnorms(graph: Graph) -> list[Node]:
    prunable_nodes = {node for group in find_groups(graph).prunable_groups for node in group.get_nodes(Role.CARRIES)}
    return [node for node in graph.find_module_nodes(*BATCH_NORMS) if node in prunable_nodes]


def compute_scale_statistics(graph: Graph) -> dict[str, float] | None:
    if not (norms := graph.find_module_nodes(*BATCH_NORMS)):
        return None
    magnitudes = torch.cat([get_module(node).weight.detach().abs() for node in norms])
    near_zero = magnitudes <= _NEAR_ZERO_RATIO * magnitudes.quantile(0.9)
    return {
        "mean": float(magnitudes.mean()),
        "median": float(magnitudes.median()),
        "near_zero": float(near_zero.float().mean()),
    }


def compute_near_zero_fraction(graph: Graph) -> float:
    statistics = compute_scale_statistics(graph)
    return statistics["near_zero"] if statistics else 0.0


class ScalePenalty(Term):
    """The L1 norm of the BatchNorm scales of prunable channels."""

    def __init__(self, weight: Weight) -> None:
        super().__init__()
        self.weight = weight

    def attach(self, student: Graph) -> Sequence[Node]:
        self._scales = [get_module(node).weight for node in find_prunable_batchnorms(student)]
        return ()

    def forward(self, step: Step) -> Tensor:
        return resolve_weight(self.weight, step.progress) * torch.cat(self._scales).abs().sum()
