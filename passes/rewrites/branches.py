"""Merging of parallel branches with a common input, as in RepVGG, into one convolution."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from slimc.ir.graph import Graph, is_feature_map
from slimc.ir.nodes import get_first_input, get_module, get_operands, get_shape
from slimc.ir.ops import elementwise
from slimc.passes.rewrites.fold import fold_constants
from slimc.passes.rewrites.layers import get_bias, make_conv, make_per_channel_conv


def merge_branches(graph: Graph) -> Graph:
    """Merge branches and fold constants until no merge applies. A merge can expose another layer scale to fold."""
    while True:
        fold_constants(graph)
        if not [
            node for node in graph.find_function_nodes(elementwise.add, elementwise.sub) if _merge_operands(graph, node)
        ]:
            return graph


def _list_conv_interpretations(node: Node) -> list[tuple[Node, nn.Conv2d | None]]:
    """Return the (input, convolution) pairs that compute `node`. A convolution of None is the identity."""
    is_single_use_conv = isinstance(get_module(node), nn.Conv2d) and len(node.users) == 1
    return [(get_first_input(node), get_module(node)), (node, None)] if is_single_use_conv else [(node, None)]


def _merge_operands(graph: Graph, node: Node) -> bool:
    left, right = get_operands(node)
    if not is_feature_map(node) or get_shape(left) != get_shape(right) or left is right:
        return False
    pairs = (
        (x, first, second)
        for x, first in _list_conv_interpretations(left)
        for y, second in _list_conv_interpretations(right)
        if x is y
    )
    x, first, second = next(pairs, (None, None, None))
    if x is None:
        return False
    identity = make_per_channel_conv(torch.ones(get_shape(x)[1]), torch.zeros(get_shape(x)[1]))
    convs = first or identity, second or identity
    main, other = sorted(convs, key=lambda conv: (conv is identity, -conv.weight.numel()))
    if (embedded := _embed_kernel(other, main)) is None:
        return False
    sign = -1 if node.target is elementwise.sub else 1
    main_sign, other_sign = (1, sign) if main is convs[0] else (sign, 1)
    weight = main_sign * main.weight.detach() + other_sign * embedded
    kept = left if main is convs[0] else right
    graph.set_module(kept, make_conv(weight, main_sign * get_bias(main) + other_sign * get_bias(other), main))
    node.replace_all_uses_with(kept)
    graph.module.graph.erase_node(node)
    if other is not identity:
        graph.module.graph.erase_node(right if kept is left else left)
    return True


def _embed_kernel(small: nn.Conv2d, large: nn.Conv2d) -> Tensor | None:
    """Return the weight of `small` zero-padded to the shape of `large`, or None if `large` does not cover it."""
    if small.stride != large.stride or small.groups % large.groups:
        return None
    if small.dilation != large.dilation and small.kernel_size != (1, 1):
        return None
    margins = []
    for axis in (1, 0):
        before, misaligned = divmod(int(large.padding[axis]) - int(small.padding[axis]), large.dilation[axis])
        margins += [before, large.kernel_size[axis] - small.kernel_size[axis] - before]
        if misaligned or min(margins) < 0:
            return None
    weight = torch.zeros(*large.weight.shape[:2], *small.kernel_size)
    width, filters = small.weight.shape[1], torch.arange(len(weight))
    starts = filters // (len(weight) // small.groups) * width % weight.shape[1]
    weight[filters[:, None], starts[:, None] + torch.arange(width)] = small.weight.detach()
    return F.pad(weight, margins)
