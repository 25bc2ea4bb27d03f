"""Folding of BatchNorm, layer scales and other per-channel constants into adjacent layers."""

import torch
from torch import Tensor, nn
from torch.fx import Node

from slimc.ir.graph import Graph
from slimc.ir.nodes import get_constant, get_first_input, get_kwarg, get_module, get_shape
from slimc.ir.ops import elementwise, movement
from slimc.ir.ops.layers import BATCH_NORMS, compute_batch_norm_affine, get_channel_axis
from slimc.passes.rewrites.layers import get_bias, make_per_channel_conv, rebuild_layer

type Affine = tuple[Tensor, Tensor, int | None]  # (gain, shift, axis); axis is None for scalars
_LAYOUT_OPERATORS = (movement.permute, movement.reshape, movement.pixel_shuffle)


def fold_constants(graph: Graph) -> Graph:
    for node in graph.nodes:
        if (affine := get_affine(node)) is None:
            continue
        if _fold_backward(graph, node, affine) or fold_forward(graph, node, affine):
            node.replace_all_uses_with(get_first_input(node))
            graph.module.graph.erase_node(node)
        elif isinstance(
            get_module(node), nn.BatchNorm2d
        ):  # BatchNorm has no integer kernel; a depthwise convolution does
            graph.set_module(node, make_per_channel_conv(*affine[:2]))
    return graph


def get_affine(node: Node) -> Affine | None:
    """Return the per-channel or scalar affine transform that `node` applies, or None."""
    if isinstance(get_module(node), BATCH_NORMS):
        return *compute_batch_norm_affine(get_module(node)), 1
    if node.target is elementwise.scale:
        return torch.tensor([get_kwarg(node, "factor")]), torch.zeros(1), None
    if node.target not in (elementwise.add, elementwise.mul) or (tensor := get_constant(node.args[1])) is None:
        return None
    axes = [axis - tensor.dim() + len(get_shape(node)) for axis, size in enumerate(tensor.shape) if size > 1]
    if len(axes) > 1 or get_shape(node) != get_shape(get_first_input(node)):
        return None
    values, axis = tensor.detach().flatten(), axes[0] if axes else None
    if node.target is elementwise.add:
        return torch.ones_like(values), values, axis
    return values, torch.zeros_like(values), axis


def _find_input_axis(node: Node, axis: int) -> int | None:
    """Return the input axis of a permute or reshape that maps one-to-one to output `axis`, or None."""
    if node.target is movement.permute:
        return get_kwarg(node, "order")[axis]
    runs = movement.match_reshape_axes(get_shape(get_first_input(node)), get_shape(node))
    return next(
        (input_axes[0] for input_axes, output_axes in runs if output_axes == [axis] and len(input_axes) == 1), None
    )


def _fold_backward(graph: Graph, node: Node, affine: Affine) -> bool:
    """Fold `affine` into the layer that produces the input of `node`, and return whether that was possible."""
    gain, shift, axis = affine
    producer = get_first_input(node)
    while len(producer.users) == 1 and producer.target in _LAYOUT_OPERATORS:
        if producer.target is movement.pixel_shuffle and axis is not None:
            if axis != 1:
                return False
            gain, shift = (values.repeat_interleave(get_kwarg(producer, "factor") ** 2) for values in (gain, shift))
        elif axis is not None and (axis := _find_input_axis(producer, axis)) is None:
            return False
        producer = get_first_input(producer)
    module = get_module(producer)
    if len(producer.users) > 1 or not isinstance(module, nn.Conv2d | nn.Linear):
        return False
    if axis not in (None, get_channel_axis(module, len(get_shape(producer)))):
        return False
    weight = module.weight.detach() * gain.view(-1, *[1] * (module.weight.dim() - 1))
    graph.set_module(producer, rebuild_layer(module, weight, get_bias(module) * gain + shift))
    return True


def fold_forward(graph: Graph, node: Node, affine: Affine) -> bool:
    """Fold `affine` into all users of `node`, and return whether that was possible.

    A nonzero shift cannot be folded into a padded convolution, because it would also apply to the padding.
    """
    gain, shift, axis = affine
    for user in node.users:
        module = get_module(user)
        is_foldable_conv = (
            isinstance(module, nn.Conv2d) and module.groups == 1 and not (any(module.padding) and shift.any())
        )
        if not (is_foldable_conv or isinstance(module, nn.Linear)) or axis not in (
            None,
            get_channel_axis(module, len(get_shape(node))),
        ):
            return False
    for user in node.users:
        module = get_module(user)
        weight, input_axis_shape = module.weight.detach(), (1, -1, *[1] * (module.weight.dim() - 2))
        bias = get_bias(module) + (weight * shift.view(input_axis_shape)).flatten(1).sum(1)
        graph.set_module(user, rebuild_layer(module, weight * gain.view(input_axis_shape), bias))
    return True
