"""Padding of channel counts to the multiples that the fast integer kernels require."""

import math

import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from slimc.ir.channel_propagation import Role
from slimc.ir.channel_resize import can_widen, widen_channels
from slimc.ir.graph import Graph
from slimc.ir.groups import Group, find_groups
from slimc.ir.nodes import get_first_input, get_module
from slimc.ir.ops import movement
from slimc.ir.ops.layers import is_depthwise
from slimc.ir.quantization import get_last_fused_node
from slimc.passes.rewrites.layers import get_bias, make_conv

_DENSE_MULTIPLE = 8


def _count_padding_units(group: Group, multiple: int) -> int:
    """Return the number of units to add to `group`.

    The depthwise kernel requires `multiple`. The dense kernel requires only `_DENSE_MULTIPLE` once the group has at
    least `multiple` channels.
    """
    depthwise = any(is_depthwise(get_module(node)) for node in group.get_nodes(Role.CARRIES))
    step = multiple if depthwise or group.channels < multiple else min(multiple, _DENSE_MULTIPLE)
    return -group.size % (step // math.gcd(step, group.unit_channels))


def find_unaligned_groups(graph: Graph, multiple: int) -> dict[str, int]:
    """Return the number of padding units for each group that needs padding and can be widened."""
    padding_units = {
        group.name: int(_count_padding_units(group, multiple))
        for group in find_groups(graph).prunable_groups
        if can_widen(group)
    }
    return {name: count for name, count in padding_units.items() if count}


def pad_widths(graph: Graph, multiple: int) -> Graph:
    extra = find_unaligned_groups(graph, multiple)
    return widen_channels(graph, extra) if extra else graph


def find_unaligned_depthwise(graph: Graph, multiple: int) -> list[Node]:
    layers = (
        node
        for node in graph.find_module_nodes(nn.Conv2d)
        if is_depthwise(get_module(node)) and get_module(node).kernel_size != (1, 1)
    )
    return [
        node
        for node in layers
        if get_module(node).groups == get_module(node).out_channels and get_module(node).groups % multiple
    ]


def pad_depthwise_conv(graph: Graph, node: Node, multiple: int) -> None:
    """Pad the input of the depthwise convolution `node` to `multiple` channels, and slice its output.

    This is for groups that cannot be widened, such as under a LayerNorm. The two copies cost less than the generic
    kernel.
    """
    conv = get_module(node)
    width, extra = conv.groups, -conv.groups % multiple
    graph.insert_on_output(get_last_fused_node(node), movement.narrow, axis=1, start=0, stop=width, step=1)
    pads = (0, 0), (0, extra), (0, 0), (0, 0)
    node.update_arg(
        0, graph.insert_node(node.prev, movement.pad, get_first_input(node), pads=pads, mode="constant", value=0.0)
    )
    weight, bias = F.pad(conv.weight, (0, 0, 0, 0, 0, 0, 0, extra)), F.pad(get_bias(conv), (0, extra))
    graph.set_module(node, make_conv(weight, bias, conv, groups=width + extra))
