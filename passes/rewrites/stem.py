"""Rewrites of stem convolutions. onnxruntime's fast kernel requires a multiple of 4 input channels."""

import logging
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from slimc.ir.graph import Graph
from slimc.ir.nodes import get_first_input, get_module, get_shape
from slimc.ir.ops import movement
from slimc.ir.quantization import get_last_fused_node
from slimc.passes.rewrites.layers import get_bias, make_conv

logger = logging.getLogger(__name__)

_CHANNEL_MULTIPLE = 4


def find_stem_convs(graph: Graph) -> list[Node]:
    return [
        node
        for node in graph.find_module_nodes(nn.Conv2d)
        if get_module(node).groups == 1 and get_module(node).in_channels < _CHANNEL_MULTIPLE
    ]


def _get_input_and_padding(node: Node) -> tuple[Node, list[int]]:
    """Return the input of the convolution before zero padding, and the total [top, left, bottom, right] padding."""
    x, conv_padding = get_first_input(node), get_module(node).padding * 2
    border = movement.get_zero_padding(x)
    return (
        (get_first_input(x), [a + b for a, b in zip(conv_padding, border, strict=True)])
        if border
        else (x, list(conv_padding))
    )


def _insert_zero_pad(graph: Graph, node: Node, x: Node, *pads: tuple[int, int]) -> Node:
    return graph.insert_node(node.prev, movement.pad, x, pads=((0, 0), *pads), mode="constant", value=0.0)


def _replace_conv(graph: Graph, node: Node, x: Node, border: list[int], conv: nn.Conv2d) -> None:
    top, left, bottom, right = border
    if any(border):
        x = _insert_zero_pad(graph, node, x, (0, 0), (top, bottom), (left, right))
    node.update_arg(0, x)
    graph.set_module(node, conv)


def add_zero_channels(graph: Graph, node: Node) -> None:
    conv, (x, border) = get_module(node), _get_input_and_padding(node)
    extra = _CHANNEL_MULTIPLE - conv.in_channels
    x = _insert_zero_pad(graph, node, x, (0, extra), (0, 0), (0, 0))
    weight = F.pad(conv.weight, (0, 0, 0, 0, 0, extra))
    _replace_conv(graph, node, x, border, make_conv(weight, get_bias(conv), conv, padding=0))


def fold_stride(graph: Graph, node: Node) -> None:
    """Apply space-to-depth to the input and use stride 1. Falls back to `add_zero_channels`."""
    conv, (x, border) = get_module(node), _get_input_and_padding(node)
    stride, sides = conv.stride[0], get_shape(x)[2:]
    if stride < 2 or conv.stride[1] != stride or conv.dilation != (1, 1) or any(side % stride for side in sides):
        logger.debug("%s: space-to-depth does not apply, using zero-channel", node.target)
        return add_zero_channels(graph, node)
    before = [-(-pad // stride) for pad in border[:2]]
    lead = [blocks * stride - pad for blocks, pad in zip(before, border[:2], strict=True)]
    trail = [-(start + size) % stride for start, size in zip(lead, conv.kernel_size, strict=True)]
    weight = movement.space_to_depth(F.pad(conv.weight, (lead[1], trail[1], lead[0], trail[0])), factor=stride)
    after = [get_shape(node)[2 + i] + weight.shape[2 + i] - 1 - before[i] - sides[i] // stride for i in (0, 1)]
    if min(after) < 0:
        logger.debug("%s: space-to-depth does not apply, using zero-channel", node.target)
        return add_zero_channels(graph, node)
    x = graph.insert_node(node.prev, movement.space_to_depth, x, factor=stride)
    return _replace_conv(graph, node, x, [*before, *after], make_conv(weight, get_bias(conv)))


def pack_columns(graph: Graph, node: Node) -> None:
    """Pack adjacent pixels of a row into channels, which moves no data in NHWC. Falls back to `fold_stride`."""
    conv, (x, (top, left, bottom, _)) = get_module(node), _get_input_and_padding(node)
    (_, channels, height, width), (_, filters, out_height, out_width) = get_shape(x), get_shape(node)
    stride = conv.stride[1]
    pack_width = math.lcm(stride, _CHANNEL_MULTIPLE)
    outputs_per_pack = pack_width // stride
    if conv.dilation != (1, 1) or width % pack_width or out_width * stride != width:
        logger.debug("%s: column packing does not apply, using space-to-depth", node.target)
        return fold_stride(graph, node)
    before = -(-left // pack_width)
    lead = before * pack_width - left
    blocks = max(before + 1, -(-(lead + pack_width - stride + conv.kernel_size[1]) // pack_width))
    starts = (lead + output_index * stride for output_index in range(outputs_per_pack))
    weight = torch.cat(
        [F.pad(conv.weight, (start, blocks * pack_width - start - conv.kernel_size[1])) for start in starts]
    )
    weight = weight.unflatten(3, (blocks, pack_width)).permute(0, 4, 1, 2, 3).flatten(1, 2)

    unpacked = graph.insert_on_output(get_last_fused_node(node), movement.permute, order=(0, 2, 3, 1))
    for sizes in (
        (-1, out_height, width // pack_width, outputs_per_pack, filters),
        (-1, out_height, out_width, filters),
    ):
        unpacked = graph.insert_on_output(unpacked, movement.reshape, sizes=sizes)
    graph.insert_on_output(unpacked, movement.permute, order=(0, 3, 1, 2))
    x = graph.insert_node(node.prev, movement.permute, x, order=(0, 2, 3, 1))
    x = graph.insert_node(x, movement.reshape, x, sizes=(-1, height, width // pack_width, pack_width * channels))
    x = graph.insert_node(x, movement.permute, x, order=(0, 3, 1, 2))
    packed = make_conv(weight, get_bias(conv).repeat(outputs_per_pack), stride=(conv.stride[0], 1))
    return _replace_conv(graph, node, x, [top, before, bottom, blocks - 1 - before], packed)


IMPLEMENTATIONS = {"columns": pack_columns, "space-to-depth": fold_stride, "zero-channel": add_zero_channels}
