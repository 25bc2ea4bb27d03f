"""Re-estimate BatchNorm statistics on the training data without changing the model's outputs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Node

from slimc.ir.graph import Graph
from slimc.ir.nodes import get_first_input, get_module
from slimc.ir.ops.layers import BATCH_NORMS, FrozenStatistics, compute_batch_norm_affine
from slimc.passes.analysis.gradient_probe import flatten_spatial_axes, sample_inputs
from slimc.passes.base import Pass
from slimc.passes.context import PassContext

SAMPLE_COUNT = 48
_SIGNIFICANT_VARIANCE_RATIO = 1.5
_SIGNIFICANCE_FACTOR = 4.0  # multiple of the sampling variance of the mean


@dataclass(frozen=True)
class InputStatistics:
    """The per-channel statistics of a BatchNorm's input."""

    mean: Tensor
    variance: Tensor
    variance_of_means: Tensor  # between samples; the cause of the sampling noise of a batch's mean
    sample_count: int


class StatisticsRecorder:
    """An observer for `Graph.run_with_observer` that records the input statistics of `norms`."""

    def __init__(self, norms: Sequence[Node]) -> None:
        self._norms = norms
        self._moments: dict[Node, list[Tensor]] = {get_first_input(node): [] for node in norms}

    def __call__(self, node: Node, value: Tensor) -> None:
        if node in self._moments:
            rows = flatten_spatial_axes(value, 1).float()
            means = rows.mean(1)
            self._moments[node].append(torch.stack([means, (rows - means[:, None]).square_().mean(1)], 1).cpu())

    def compute_statistics(self) -> dict[Node, InputStatistics]:
        statistics = {}
        for node in self._norms:
            means, variances = torch.cat(self._moments[get_first_input(node)]).unbind(1)
            variance_of_means = means.var(0, correction=0)
            statistics[node] = InputStatistics(
                means.mean(0), variances.mean(0) + variance_of_means, variance_of_means, len(means)
            )
        return statistics


def find_unfrozen_norms(graph: Graph) -> list[Node]:
    """Return the BatchNorm nodes that use batch statistics in train mode."""
    return [
        node for node in graph.find_module_nodes(*BATCH_NORMS) if not isinstance(get_module(node), FrozenStatistics)
    ]


@torch.no_grad()
def restate_norm(norm: Any, statistics: InputStatistics) -> bool:
    """Give `norm` the `statistics` if they differ significantly, preserving its outputs. Return whether they did."""
    mean, variance = statistics.mean, statistics.variance
    sampling_variance = statistics.variance_of_means / statistics.sample_count
    excess = (mean - norm.running_mean).square() - _SIGNIFICANCE_FACTOR * sampling_variance
    has_other_mean = (excess / (variance + norm.running_var + norm.eps)).mean() > 0
    log_ratios = ((variance + norm.eps) / (norm.running_var + norm.eps)).log()
    if not (has_other_mean or log_ratios.median().abs() > math.log(_SIGNIFICANT_VARIANCE_RATIO)):
        return False
    gain, shift = compute_batch_norm_affine(norm)
    norm.weight = nn.Parameter(gain * (variance + norm.eps).sqrt())  # a new tensor: the old one may be shared
    norm.bias = nn.Parameter(shift + gain * mean)
    norm.running_mean, norm.running_var = mean, variance
    return True


@torch.no_grad()
def reestimate_batchnorm(graph: Graph, batches: Iterable[Sequence[Tensor]]) -> Graph:
    """Return an equivalent graph with the statistics of `batches` in each BatchNorm where they differ significantly.

    Returns `graph` itself if no layer changes.
    """
    copy = graph.copy()
    # The preflight check leaves a zero running mean only in an untrained student, whose initial scales must be kept.
    norms = [
        node for node in find_unfrozen_norms(copy) if get_module(node).running_mean.any() and not copy.is_shared(node)
    ]
    recorder = StatisticsRecorder(norms)
    for inputs in batches if norms else ():
        copy.run_with_observer(inputs, recorder)
    changes = [restate_norm(get_module(node), item) for node, item in recorder.compute_statistics().items()]
    return copy if any(changes) else graph


@dataclass(frozen=True)
class RestateNorms(Pass):
    """Set BatchNorm statistics from the training data, adjusting scales and shifts to preserve the outputs.

    Training uses batch statistics, which would otherwise change the outputs of a backbone that still has the statistics
    of its pretraining data.
    """

    name: ClassVar[str] = "restate-norms"

    def run(self, graph: Graph, context: PassContext) -> Graph:
        if context.data.kind == "synthetic":
            return graph
        device_config = context.trainer.device_config
        batches = list(sample_inputs(graph, context.data.train, SAMPLE_COUNT, context.seed))
        with torch.autocast(
            "cpu", torch.bfloat16, enabled=device_config.bfloat16 and device_config.device.type == "cpu"
        ):
            return reestimate_batchnorm(graph, batches)
