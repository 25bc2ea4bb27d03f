"""Layers with weights."""

import math
from collections.abc import Iterable
from typing import Self

import numpy as np
import torch
from torch import nn
from torch.fx import Node

from slimc.ir.channel_propagation import Axes, ChannelPropagator, Labels, Role
from slimc.ir.nodes import get_first_input, get_module, get_operands, get_shape
from slimc.ir.ops import movement, recurrent, reductions
from slimc.ir.ops.registry import OPS, Builder, Op, Precision, WidthFunction


class FrozenStatistics(nn.Module):
    """Mixin for a BatchNorm that uses its running statistics in train mode too. Its scale and shift still train."""

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


class FrozenBatchNorm1d(FrozenStatistics, nn.BatchNorm1d): ...


class FrozenBatchNorm2d(FrozenStatistics, nn.BatchNorm2d): ...


class FrozenBatchNorm3d(FrozenStatistics, nn.BatchNorm3d): ...


BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
FROZEN_BATCH_NORMS = (FrozenBatchNorm1d, FrozenBatchNorm2d, FrozenBatchNorm3d)
WEIGHTED_LAYERS = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)
_MIN_GROUPS_TO_PRUNE_WHOLE = 8


def _should_prune_whole_groups(groups: int, channels: int) -> bool:
    """Return whether pruning removes whole groups instead of the same indices from every group.

    Both keep the group sizes equal. Whole groups are removed when there are many or they are the smaller unit.
    """
    return groups > 1 and (groups >= _MIN_GROUPS_TO_PRUNE_WHOLE or groups >= channels // groups)


def is_depthwise(module: nn.Module | None) -> bool:
    return isinstance(module, nn.Conv2d) and 1 < module.groups == module.in_channels


def get_channel_axis(module: nn.Module, rank: int) -> int:
    return rank - 1 if isinstance(module, nn.Linear) else 1


def _propagate_conv(propagator: ChannelPropagator, node: Node) -> Axes:
    conv, x = get_module(node), get_first_input(node)
    axes = propagator.lock_other_axes(node, x, 1)
    inputs, outputs = (
        propagator.get_labels(x, 1).reshape(conv.groups, -1),
        propagator.allocate_labels(conv.out_channels),
    )
    grouped_outputs = outputs.reshape(conv.groups, -1)
    if _should_prune_whole_groups(conv.groups, conv.in_channels):
        outputs = np.repeat(propagator.tie_slices(inputs, 0), conv.out_channels // conv.groups)
        propagator.bind_tensor(node, conv.weight, 0, inputs.ravel() if conv.transposed else outputs)
    elif conv.transposed:
        propagator.tie_slices(inputs, 1)
        propagator.bind_tensor(node, conv.weight, 0, inputs.ravel(), Role.READS)
        propagator.bind_tensor(node, conv.weight, 1, propagator.tie_slices(grouped_outputs, 1), Role.PRODUCES)
    else:
        propagator.tie_slices(grouped_outputs, 1)
        propagator.bind_tensor(node, conv.weight, 1, propagator.tie_slices(inputs, 1), Role.READS)
        propagator.bind_tensor(node, conv.weight, 0, outputs, Role.PRODUCES)
    propagator.bind_tensor(node, conv.bias, 0, outputs)
    axes[1] = outputs
    return axes


def _resize_conv(node: Node, get_new_width: WidthFunction) -> None:
    conv = get_module(node)
    conv.in_channels, conv.out_channels = get_new_width(get_first_input(node), 1), get_new_width(node, 1)
    conv.groups = (conv.out_channels if conv.transposed else conv.in_channels) // conv.weight.shape[1]


def _lower_conv(b: Builder, node: Node) -> str:
    conv, x = get_module(node), get_first_input(node)
    pads = [*conv.padding, *conv.padding]
    if not conv.transposed and (border := movement.get_zero_padding(x)):  # ONNX, unlike PyTorch, can pad unevenly
        pads, x = [conv_pad + border_pad for conv_pad, border_pad in zip(pads, border, strict=True)], get_first_input(x)
    return b.emit_op(
        "ConvTranspose" if conv.transposed else "Conv",
        b.get_input(x),
        *b.emit_weights(),
        kernel_shape=conv.kernel_size,
        strides=conv.stride,
        dilations=conv.dilation,
        group=conv.groups,
        pads=pads,
        **({"output_padding": conv.output_padding} if conv.transposed else {}),
    )


def _propagate_linear(propagator: ChannelPropagator, node: Node) -> Axes:
    linear, x = get_module(node), get_first_input(node)
    outputs = propagator.allocate_labels(linear.out_features)
    propagator.bind_tensor(node, linear.weight, 1, propagator.get_labels(x, -1), Role.READS)
    propagator.bind_tensor(node, linear.weight, 0, outputs, Role.PRODUCES)
    propagator.bind_tensor(node, linear.bias, 0, outputs)
    return [*propagator.get_axes(x)[:-1], outputs]


def _resize_linear(node: Node, get_new_width: WidthFunction) -> None:
    get_module(node).out_features, get_module(node).in_features = get_module(node).weight.shape


def _lower_linear(b: Builder, node: Node) -> str:
    linear, x = get_module(node), b.get_input(get_first_input(node))
    if len(get_shape(node)) == 2:
        return b.emit_op("Gemm", x, *b.emit_weights(), transB=1)
    product = b.emit_op("MatMul", x, b.emit_tensor(linear.weight.T))  # the input of an integer layer always has rank 2
    return product if linear.bias is None else b.emit_op("Add", product, b.emit_tensor(linear.bias))


def _bind_module_tensors(propagator: ChannelPropagator, node: Node, labels: Labels, dim: int = 0) -> None:
    module = get_module(node)
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.dim():
            propagator.bind_tensor(node, tensor, dim, labels)


def _propagate_per_channel(propagator: ChannelPropagator, node: Node) -> Axes:
    x = get_first_input(node)
    if get_module(node).weight.numel() > 1:  # a PReLU may share one slope across all channels
        _bind_module_tensors(propagator, node, propagator.get_labels(x, 1))
    return propagator.get_axes(x)


def compute_batch_norm_affine(norm: nn.BatchNorm2d) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the per-channel (gain, shift) that is equivalent to `norm` in eval mode."""
    assert norm.running_var is not None and norm.running_mean is not None
    gain = norm.weight.detach() * torch.rsqrt(norm.running_var + norm.eps)
    return gain, norm.bias.detach() - norm.running_mean * gain


def freeze_batch_norm(norm: nn.Module) -> None:
    """Make `norm` use its running statistics in train mode. The class holds that state, so it is copied and stored."""
    norm.__class__ = next(kind for kind in FROZEN_BATCH_NORMS if issubclass(kind, type(norm)))
    norm.eval()


def _lower_batch_norm(b: Builder, node: Node) -> str:
    norm = get_module(node)
    statistics = map(b.emit_tensor, (norm.weight, norm.bias, norm.running_mean, norm.running_var))
    return b.emit_op("BatchNormalization", b.get_input(get_first_input(node)), *statistics, epsilon=norm.eps)


def _reshape_per_channel(node: Node, values: torch.Tensor) -> torch.Tensor:
    return values.reshape(-1, *[1] * (len(get_shape(node)) - 2))


def _propagate_layer_norm(propagator: ChannelPropagator, node: Node) -> Axes:
    x, count = get_first_input(node), len(get_module(node).normalized_shape)
    for dim in range(count):
        labels = propagator.get_labels(x, dim - count)
        _bind_module_tensors(propagator, node, labels, dim)
        propagator.mark_pooled(labels)
    return propagator.get_axes(x)


def _lower_layer_norm(b: Builder, node: Node) -> str:
    norm, x = get_module(node), b.get_input(get_first_input(node))
    axes, weight, bias = range(-len(norm.normalized_shape), 0), b.emit_tensor(norm.weight), b.emit_tensor(norm.bias)
    if b.opset >= 17:
        return b.emit_op("LayerNormalization", x, weight, bias, axis=axes[0], epsilon=norm.eps)
    centered = b.emit_op("Sub", x, b.emit_reduce("ReduceMean", x, axes, True))
    variance = b.emit_reduce("ReduceMean", b.emit_op("Pow", centered, b.emit_tensor(2.0)), axes, True)
    normalized = b.emit_op("Div", centered, b.emit_op("Sqrt", b.emit_op("Add", variance, b.emit_tensor(norm.eps))))
    return b.emit_op("Add", b.emit_op("Mul", normalized, weight), bias)


def _propagate_group_norm(propagator: ChannelPropagator, node: Node) -> Axes:
    norm, x = get_module(node), get_first_input(node)
    labels = propagator.get_labels(x, 1)
    prunes_whole_groups = _should_prune_whole_groups(norm.num_groups, norm.num_channels)
    propagator.tie_slices(labels.reshape(norm.num_groups, -1), 0 if prunes_whole_groups else 1)
    if not prunes_whole_groups:
        propagator.mark_pooled(labels)
    _bind_module_tensors(propagator, node, labels)
    return propagator.lock_other_axes(node, x, 1)


def _resize_group_norm(node: Node, get_new_width: WidthFunction) -> None:
    norm, channels = get_module(node), get_new_width(node, 1)
    if _should_prune_whole_groups(norm.num_groups, norm.num_channels):
        norm.num_groups = channels * norm.num_groups // norm.num_channels
    norm.num_channels = channels


def _lower_group_norm(b: Builder, node: Node) -> str:
    norm, size = get_module(node), get_shape(node)[1:]
    groups = norm.num_groups
    grouped = b.emit_op(
        "Reshape", b.get_input(get_first_input(node)), b.emit_ints([-1, groups, math.prod(size) // groups])
    )
    identity_affine = b.emit_tensor(torch.ones(groups)), b.emit_tensor(torch.zeros(groups))
    normalized = b.emit_op(
        "Reshape",
        b.emit_op("InstanceNormalization", grouped, *identity_affine, epsilon=norm.eps),
        b.emit_ints([-1, *size]),
    )
    scaled = b.emit_op("Mul", normalized, b.emit_tensor(_reshape_per_channel(node, norm.weight)))
    return b.emit_op("Add", scaled, b.emit_tensor(_reshape_per_channel(node, norm.bias)))


def _lower_prelu(b: Builder, node: Node) -> str:
    return b.emit_op(
        "PRelu", b.get_input(get_first_input(node)), b.emit_tensor(_reshape_per_channel(node, get_module(node).weight))
    )


def count_multiply_adds(nodes: Iterable[Node]) -> int:
    """Return the multiply-add count per sample of the layers and matrix products in `nodes`."""
    total = 0
    for node in nodes:
        if isinstance(module := get_module(node), WEIGHTED_LAYERS):
            values = get_shape(get_first_input(node) if isinstance(module, nn.ConvTranspose2d) else node)
            total += math.prod(values) * module.weight[0].numel()
        elif node.target is reductions.matmul:
            total += math.prod(get_shape(node)) * get_shape(get_first_input(node))[-1]
        elif node.target is recurrent.recur:
            total += math.prod(get_shape(node)[:2]) * sum(
                math.prod(get_shape(weight)) for weight in get_operands(node)[1:3]
            )
    return total


OPS[nn.Conv2d] = Op("conv", _propagate_conv, _lower_conv, Precision.INTEGER, _resize_conv)
OPS[nn.ConvTranspose2d] = Op("conv_transpose", _propagate_conv, _lower_conv, resize=_resize_conv)
OPS[nn.Linear] = Op("linear", _propagate_linear, _lower_linear, Precision.INTEGER, _resize_linear)
OPS[nn.GroupNorm] = Op("group_norm", _propagate_group_norm, _lower_group_norm, resize=_resize_group_norm)
OPS[nn.LayerNorm] = Op(
    "layer_norm",
    _propagate_layer_norm,
    _lower_layer_norm,
    resize=lambda node, _: setattr(get_module(node), "normalized_shape", tuple(get_module(node).weight.shape)),
)
OPS[nn.PReLU] = Op(
    "prelu",
    _propagate_per_channel,
    _lower_prelu,
    resize=lambda node, _: setattr(get_module(node), "num_parameters", len(get_module(node).weight)),
)
for _kind in (*BATCH_NORMS, *FROZEN_BATCH_NORMS):
    OPS[_kind] = Op(
        "batch_norm",
        _propagate_per_channel,
        _lower_batch_norm,
        resize=lambda node, _: setattr(get_module(node), "num_features", len(get_module(node).weight)),
    )
