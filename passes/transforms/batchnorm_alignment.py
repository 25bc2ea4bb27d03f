"""Make a graph compute the same function in train mode as in eval mode, by restating or freezing its BatchNorms."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from slimc.ir.graph import Graph
from slimc.ir.nodes import get_module
from slimc.ir.ops.layers import freeze_batch_norm
from slimc.ir.verify import compute_normalized_deviation
from slimc.passes.transforms.batchnorm_reestimation import (
    InputStatistics,
    StatisticsRecorder,
    find_unfrozen_norms,
    restate_norm,
)
from slimc.utils.device import DeviceConfig

logger = logging.getLogger(__name__)

# Limits on the deviation of train mode from eval mode, in standard deviations of the outputs. A model that was trained
# with batch statistics tolerates their noise. One whose norms held other statistics has never seen that noise.
_MAX_DEVIATION, _MAX_RESTATED_DEVIATION = 0.5, 0.05
_MAX_VARIANCE_RATIO = 16.0


@dataclass(frozen=True)
class AlignedGraph:
    graph: Graph
    frozen_names: list[str]


@torch.no_grad()
def align_train_mode(
    graph: Graph, inputs: Sequence[Tensor], batch_size: int, device_config: DeviceConfig, restates: bool = True
) -> AlignedGraph:
    """Return a graph with the outputs of `graph`, which it keeps in train mode on batches of `inputs`.

    Without `restates`, the running statistics are kept, because `inputs` are not real data.
    """
    graph = graph.copy()
    if not (norms := find_unfrozen_norms(graph)):
        return AlignedGraph(graph, [])
    batches = [device_config.move_tensors(batch) for batch in zip(*(x.split(batch_size) for x in inputs), strict=True)]
    statistics, expected = _record_statistics(graph, batches, device_config)
    frozen_names: dict[str, None] = {}

    def freeze_norms(nodes: Sequence[Node]) -> None:
        for node in nodes:
            freeze_batch_norm(get_module(node))
            frozen_names[str(node.target)] = None

    def measure_deviation() -> float:
        outputs = device_config.move_module(graph.copy().module).train()(*batches[0])
        # The noise of batch statistics falls with the square root of the batch size.
        deviation = compute_normalized_deviation(outputs, expected) * math.sqrt(len(batches[0][0]) / batch_size)
        logger.debug("With %d frozen norms, train mode deviates by %.3g", len(frozen_names), deviation)
        return deviation

    # The calls of a shared norm have different batch statistics, but one set of running statistics.
    freeze_norms([n for n in norms if graph.is_shared(n) or _is_fixed_affine(get_module(n), statistics[n.name])])
    for node in find_unfrozen_norms(graph) if restates else ():
        restate_norm(get_module(node), statistics[node.name])
    while (norms := find_unfrozen_norms(graph)) and not measure_deviation() <= (
        _MAX_RESTATED_DEVIATION if 2 * len(frozen_names) >= len(statistics) else _MAX_DEVIATION
    ):
        norms.sort(key=lambda node: _compute_batch_noise(get_module(node), statistics[node.name]), reverse=True)
        freeze_norms(norms[: max(1, len(statistics) // 8, len(frozen_names))])  # doubles, so at most 4 rounds
    return AlignedGraph(graph, list(frozen_names))


def _record_statistics(
    graph: Graph, batches: Sequence[Sequence[Tensor]], device_config: DeviceConfig
) -> tuple[dict[str, InputStatistics], Sequence[Tensor]]:
    """Return the input statistics of each unfrozen norm by node name, and the outputs for the first batch."""
    device_config.move_module((graph := graph.copy()).module)
    recorder = StatisticsRecorder(find_unfrozen_norms(graph))
    outputs = graph.run_with_observer(batches[0], recorder)
    for batch in batches[1:]:
        graph.run_with_observer(batch, recorder)
    return {node.name: item for node, item in recorder.compute_statistics().items()}, outputs


def _is_fixed_affine(norm: Any, statistics: InputStatistics) -> bool:
    """Return whether `norm` does not normalize: its running statistics were never updated, or fit no such data."""
    variance, running_variance = statistics.variance + norm.eps, norm.running_var + norm.eps
    shifts = (statistics.mean - norm.running_mean).square() / torch.maximum(variance, running_variance)
    return bool(
        not norm.running_mean.any()
        or shifts.median() > 1
        or (variance / running_variance).log().abs().median() > math.log(_MAX_VARIANCE_RATIO)
    )


def _compute_batch_noise(norm: Any, statistics: InputStatistics) -> float:
    """Return the fraction of the input's variance that is between samples, which batch statistics turn into noise."""
    return float((statistics.variance_of_means / (statistics.variance + norm.eps)).mean())
