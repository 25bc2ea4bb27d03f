"""Canonicalization of a captured graph: equivalent operator patterns are rewritten to one normal form."""

import math

import torch
from torch import nn
from torch.fx import Node

from slimc.ir.graph import Graph, is_feature_map
from slimc.ir.nodes import get_first_input, get_kwarg, get_module, get_shape
from slimc.ir.ops import elementwise, movement, reductions, spatial


def simplify_graph(graph: Graph) -> Graph:
    for node in graph.nodes:
        if (replacement := _simplify_node(graph, node)) is not None:
            replacement.meta = node.meta | replacement.meta
            node.replace_all_uses_with(replacement)
    return graph.recompile_and_infer_shapes()


def _simplify_node(graph: Graph, node: Node) -> Node | None:
    if node.op in ("placeholder", "get_attr", "output"):
        return None
    x = get_first_input(node)
    if node.target is movement.reshape:
        if x.target is movement.reshape:
            node.update_arg(0, x := get_first_input(x))
        return x if get_shape(x) == get_shape(node) else _rewrite_as_channel_shuffle(graph, node)
    if node.target is movement.permute:
        order = get_kwarg(node, "order")
        if x.target is movement.permute:
            order, x = tuple(get_kwarg(x, "order")[axis] for axis in order), get_first_input(x)
        return x if order == tuple(sorted(order)) else graph.insert_node(node, movement.permute, x, order=order)
    if node.target is reductions.mean:
        return _rewrite_as_global_pool(graph, node)
    if node.target is spatial.adaptive_pool:
        return _rewrite_as_avg_pool(graph, node)
    if node.target is elementwise.mul:
        for value, gate in (node.args, node.args[::-1]):
            assert isinstance(gate, Node)
            if gate.target is elementwise.sigmoid and get_first_input(gate) is value:
                return graph.insert_node(node, elementwise.silu, value)
    if isinstance(get_module(node), nn.Conv2d):
        _fold_padding(graph, node)
    return None


def _rewrite_as_global_pool(graph: Graph, node: Node) -> Node | None:
    """Rewrite a mean over all spatial axes (at once, axis by axis or after flattening) as a global pool."""
    leading_shape = get_shape(node)[:2]
    if min(get_kwarg(node, "axes")) < 2 or math.prod(get_shape(node)[2:]) > 1:
        return None
    x, feature_map = node, None
    while x.target is movement.reshape or (x.target is reductions.mean and min(get_kwarg(x, "axes")) >= 2):
        if get_shape(x := get_first_input(x))[:2] != leading_shape:
            break
        feature_map = x if is_feature_map(x) else feature_map
    if feature_map is None:
        return None
    pool = graph.insert_node(node, spatial.global_pool, feature_map)
    pool.meta["shape"] = (*leading_shape, 1, 1)
    return (
        pool
        if is_feature_map(node)
        else graph.insert_node(pool, movement.reshape, pool, sizes=(-1, *get_shape(node)[1:]))
    )


def _rewrite_as_avg_pool(graph: Graph, node: Node) -> Node | None:
    x = get_first_input(node)
    size_pairs = list(zip(get_shape(x)[2:], get_shape(node)[2:], strict=True))
    if any(old % new for old, new in size_pairs):
        return None
    kernel = tuple(old // new for old, new in size_pairs)
    if kernel == (1, 1):
        return x
    return graph.insert_node(
        node, spatial.avg_pool, x, kernel=kernel, stride=kernel, padding=(0, 0), ceil=False, count_padding=False
    )


def _rewrite_as_channel_shuffle(graph: Graph, node: Node) -> Node | None:
    """Rewrite a reshape-permute-reshape channel shuffle as one gather, which does not couple channels."""
    swap = get_first_input(node)
    if swap.target is not movement.permute or (split := get_first_input(swap)).target is not movement.reshape:
        return None
    x, order = get_first_input(split), get_kwarg(swap, "order")
    if (
        get_shape(x) != get_shape(node)
        or get_shape(split)[3:] != get_shape(x)[2:]
        or order != (0, 2, 1, *range(3, len(order)))
    ):
        return None
    if get_shape(split)[0] != get_shape(x)[0] or get_kwarg(split, "sizes")[0] != -1:
        return None
    indices = torch.arange(get_shape(x)[1]).view(get_shape(split)[1:3]).T.flatten()
    return graph.insert_node(node, movement.take, x, axis=1, indices=tuple(indices.tolist()))


def _fold_padding(graph: Graph, node: Node) -> None:
    conv, padding = get_module(node), movement.get_zero_padding(get_first_input(node))
    if padding and padding[:2] == padding[2:] and not graph.is_shared(node):
        conv.padding = conv.padding[0] + padding[0], conv.padding[1] + padding[1]
        node.update_arg(0, get_first_input(get_first_input(node)))
