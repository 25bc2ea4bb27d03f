"""Decompositions of operators without an integer kernel into operators that have one."""

import logging

import torch
from torch import nn
from torch.fx import Node

from slimc.ir.graph import Graph
from slimc.ir.nodes import get_first_input, get_module, get_shape
from slimc.ir.ops import OPS, movement
from slimc.ir.ops import elementwise as ew
from slimc.passes.rewrites.layers import get_bias, make_conv

logger = logging.getLogger(__name__)

# x * sigmoid(1.702 x) is within 0.021 of GELU, about half a typical quantization step. No other rewrite is inexact.
_GELU_SLOPE = 1.702


def decompose_activation(graph: Graph, node: Node) -> None:
    """Replace the SiLU, GELU or hardswish `node` with `x * gate(x)`."""
    x = get_first_input(node)
    if len(x.users) == 1:
        x.meta["live_range"] = OPS[node.target].saturation_bounds

    def insert_node(target: object, *arguments: object, **options: object) -> Node:
        added = graph.insert_node(node.prev, target, *arguments, name=f"{node.name}_part", **options)
        added.meta = node.meta | {"origin": node.name}
        return added

    if node.target is ew.hardswish:
        gate = insert_node(ew.ramp, x, reach=3.0)
    else:
        gate = insert_node(ew.sigmoid, insert_node(ew.scale, x, factor=_GELU_SLOPE) if node.target is ew.gelu else x)
        gate.meta["stands_for_gelu"] = node.target is ew.gelu
    node.replace_all_uses_with(insert_node(ew.mul, x, gate))
    graph.module.graph.erase_node(node)


def compute_exact_gelu_gate(node: Node, value: torch.Tensor) -> torch.Tensor | None:
    """Return the exact GELU gate for the sigmoid output `value`, or None if `node` does not approximate GELU."""
    return torch.special.ndtr(value.logit() / _GELU_SLOPE) if node.meta.get("stands_for_gelu") else None


def decompose_conv_transpose(graph: Graph, node: Node) -> None:
    """Replace an upsampling transposed convolution with a convolution over all output phases and a pixel shuffle."""
    conv = get_module(node)
    stride, sides = conv.stride[0], get_shape(get_first_input(node))[2:]
    if conv.groups > 1 or conv.dilation != (1, 1) or get_shape(node)[2:] != tuple(side * stride for side in sides):
        logger.debug("%s stays in float: no pixel-shuffle decomposition for %s", node.target, conv)
        return
    if conv.stride[1] != stride:
        logger.debug("%s stays in float: no pixel-shuffle decomposition for %s", node.target, conv)
        return
    weight, radii = conv.weight.detach().transpose(0, 1), []
    for axis, (size, padding) in enumerate(zip(conv.kernel_size, conv.padding, strict=True)):
        radius = max((stride - 1 + padding) // stride, (size - 1 - padding) // stride)
        # The kernel index that connects each input offset to each output phase.
        taps = torch.arange(stride)[:, None] + padding - stride * torch.arange(-radius, radius + 1)
        exists = ((taps >= 0) & (taps < size)).flatten()
        weight = (weight.movedim(2 + axis, -1)[..., taps.clamp(0, size - 1).flatten()] * exists).movedim(-1, 2 + axis)
        radii.append(radius)
    weight = weight.unflatten(3, (stride, -1)).unflatten(2, (stride, -1)).permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
    bias = torch.zeros(conv.out_channels) if conv.bias is None else conv.bias
    graph.set_module(node, make_conv(weight, bias.repeat_interleave(stride**2), padding=tuple(radii)))
    if stride > 1:
        graph.insert_on_output(node, movement.pixel_shuffle, factor=stride)
    node.meta["shape"] = (get_shape(node)[0], len(weight), *sides)


def flatten_token_linear(graph: Graph, node: Node, as_conv: bool) -> None:
    """Rewrite a linear layer on tokens as a 2-D Gemm or, if `as_conv`, a 1x1 convolution with fused requantization."""
    linear, sizes, x = get_module(node), get_shape(node), get_first_input(node)
    batch_axis = node.meta["batch_axes"].index(True)
    graph.insert_on_output(
        node, movement.reshape, sizes=tuple(-1 if a == batch_axis else size for a, size in enumerate(sizes))
    )
    if not as_conv:
        node.update_arg(0, graph.insert_node(node.prev, movement.reshape, x, sizes=(-1, linear.in_features)))
        return
    # onnxruntime runs the convolution channels-last, and cancels these two permutes against its own.
    rows = graph.insert_node(
        node.prev, movement.reshape, x, sizes=(-1, torch.Size(sizes[:-1]).numel(), 1, linear.in_features)
    )
    node.update_arg(0, graph.insert_node(node.prev, movement.permute, rows, order=(0, 3, 1, 2)))
    graph.insert_on_output(node, movement.permute, order=(0, 2, 3, 1))
    graph.set_module(node, make_conv(linear.weight[:, :, None, None], get_bias(linear)))


def find_token_linears(graph: Graph) -> list[Node]:
    return [node for node in graph.find_module_nodes(nn.Linear) if len(get_shape(node)) > 2]
