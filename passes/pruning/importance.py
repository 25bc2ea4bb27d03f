"""Torch-Pruning's importance criteria, applied to slimc's groups."""

import copy
import logging
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch_pruning as tp
from torch import nn
from torch_pruning.dependency import Dependency
from torch_pruning.dependency import Node as LayerNode

from slimc.data import Batch
from slimc.errors import InputError
from slimc.evaluation.tasks import Task
from slimc.ir.channel_propagation import Role
from slimc.ir.graph import Graph
from slimc.ir.groups import ChannelAnalysis, Group, find_groups
from slimc.ir.nodes import get_module
from slimc.ir.ops.layers import BATCH_NORMS, WEIGHTED_LAYERS

logger = logging.getLogger(__name__)

CRITERIA: dict[str, Callable[[], Any]] = {
    "l1": lambda: tp.importance.GroupMagnitudeImportance(p=1),
    "l2": lambda: tp.importance.GroupMagnitudeImportance(p=2),
    # Unnormalized, so that scores compare across groups.
    "bn-scale": lambda: tp.importance.BNScaleImportance(normalizer=None),
    "fpgm": tp.importance.FPGMImportance,
    "lamp": tp.importance.LAMPImportance,
}
TAYLOR = "taylor"
_HANDLERS = {  # layer types -> pruning functions for output and input channels
    (nn.Conv2d, nn.ConvTranspose2d): (tp.prune_conv_out_channels, tp.prune_conv_in_channels),
    (nn.Linear,): (tp.prune_linear_out_channels, tp.prune_linear_in_channels),
    BATCH_NORMS: (tp.prune_batchnorm_out_channels,),
    (nn.LayerNorm,): (tp.prune_layernorm_out_channels,),
}


def as_tp_group(channels: ChannelAnalysis, group: Group) -> Any:
    result = tp.Group()
    for binding in sorted(group.bindings, key=lambda binding: binding.role is not Role.PRODUCES):
        module, is_consumer = get_module(binding.node), binding.role is Role.READS
        handlers = next((found for kinds, found in _HANDLERS.items() if isinstance(module, kinds)), None)
        # Depthwise filters are skipped, as in Torch-Pruning.
        is_depthwise = binding.role is Role.CARRIES and isinstance(module, WEIGHTED_LAYERS)
        if handlers and binding.tensor is module.weight and not is_depthwise:
            ungrouped = copy.copy(module)  # with groups = 1, Torch-Pruning indexes the weight directly
            ungrouped.groups = 1
            (indices,) = np.nonzero(np.isin(binding.labels, group.units))
            node = LayerNode(ungrouped, None)
            result.add_dep(Dependency(handlers[is_consumer], handlers[is_consumer], node, node), indices.tolist())
            result[-1].root_idxs = channels.position[binding.labels[indices]].tolist()
    return result


def score_group(channels: ChannelAnalysis, group: Group, criterion: Any) -> np.ndarray:
    """Return one score per unit of `group`. Falls back to the L2 norm if `criterion` returns None."""
    tp_group = as_tp_group(channels, group)
    values = criterion(tp_group)
    if values is None:
        logger.debug("The importance criterion returned None for group %s; using the L2 norm", group.name)
    values = torch.as_tensor(CRITERIA["l2"]()(tp_group) if values is None else values)
    if values.dim() != 1 or len(values) < group.size:
        raise InputError(
            f"The importance criterion gave scores of shape {tuple(values.shape)} for {group.name}. "
            f"Return one for each of its {group.size} channels."
        )
    return values[: group.size].detach().nan_to_num().numpy()


def score_all_groups(graph: Graph, criterion: Any, batches: Iterable[Batch], task: Task) -> dict[str, np.ndarray]:
    """Return scores by group name. `criterion` is a name or a Torch-Pruning importance object.

    `batches` is consumed only for `taylor` and for importance objects.
    """
    if isinstance(criterion, str) and criterion != TAYLOR:
        criterion = CRITERIA[criterion]()
    else:
        criterion = tp.importance.GroupTaylorImportance() if criterion == TAYLOR else criterion
        graph = graph.copy()
        _accumulate_gradients(graph, criterion, batches, task)
    channels = find_groups(graph)
    return {group.name: score_group(channels, group, criterion) for group in channels.prunable_groups}


def _accumulate_gradients(graph: Graph, criterion: Any, batches: Iterable[Batch], task: Task) -> None:
    """Accumulate weight gradients over `batches`, and call the criterion's optional hooks."""
    generator = torch.Generator().manual_seed(0)
    with getattr(criterion, "compute_importance", nullcontext)(graph.module):
        for batch in batches:
            outputs = graph(*batch.inputs)
            if batch.labels is not None and task.can_train_on(batch.labels):
                loss = task.compute_label_loss(outputs, batch.labels)
            else:  # the distillation loss of an unpruned model has zero gradient, so backpropagate random signs
                output_weights = task.compute_output_weights([x.detach() for x in outputs])
                noisy = (x * torch.randn(x.shape, generator=generator).sign() for x in outputs)
                losses = [
                    (x * weight).sum() if task.dense_prediction else x.mean()
                    for x, weight in zip(noisy, output_weights, strict=True)
                ]
                loss = torch.stack(losses).sum()
            loss.backward()
            if hasattr(criterion, "accumulate_grad"):
                criterion.accumulate_grad(graph.module)
                graph.module.zero_grad(set_to_none=False)
