"""Finds the input feature maps of a dense prediction model's heads from the graph structure."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from slimc.ir.graph import Graph, is_feature_map
from slimc.ir.nodes import find_reachable_nodes, get_first_input, get_module, get_shape
from slimc.ir.ops import reductions
from slimc.ir.ops.layers import WEIGHTED_LAYERS

_MAX_POSITIONS = 40 * 40


def find_head_inputs(graph: Graph, outputs: Sequence[Node]) -> list[Node]:
    """Return one node for each prediction layer of `outputs`: the point where its head branches off, or its input."""
    reachable_nodes = find_reachable_nodes(outputs, _get_data_inputs, stop=_is_prediction_layer)
    predictors = [
        node
        for node in graph.nodes
        if node in reachable_nodes and _is_prediction_layer(node) and is_feature_map(get_first_input(node))
    ]
    ancestors = {node: find_reachable_nodes([node], _get_data_inputs) for node in predictors}
    maps = []
    for node in predictors:
        shared = set().union(*(ancestors[other] for other in predictors if other is not node))
        forks = [
            x
            for x in find_reachable_nodes([get_first_input(node)], _get_data_inputs, stop=shared.__contains__)
            if x in shared
        ]
        same_size = len(forks) == 1 and get_shape(forks[0])[2:] == get_shape(get_first_input(node))[2:]
        maps.append(forks[0] if same_size else get_first_input(node))
    return maps


def _get_data_inputs(node: Node) -> list[Node]:
    return [x for x in node.all_input_nodes if x.op != "get_attr"]


def _is_prediction_layer(node: Node) -> bool:
    """Return whether `node` is a weighted layer whose input is not a softmax.

    A layer after a softmax only computes an expectation, as in decoding box edges from bins.
    """
    if not isinstance(get_module(node), WEIGHTED_LAYERS):
        return False
    x = get_first_input(node)
    while x.op == "call_function" and x.target is not reductions.softmax and len(_get_data_inputs(x)) == 1:
        (x,) = _get_data_inputs(x)
    return x.target is not reductions.softmax


def compute_pooling_factor(size: Sequence[int]) -> int:
    """Return the pooling factor that reduces a map of `size` (height, width) to about `_MAX_POSITIONS`."""
    return min(math.ceil(math.sqrt(math.prod(size) / _MAX_POSITIONS)), *size)


def downsample_feature_map(maps: Tensor) -> Tensor:
    factor = compute_pooling_factor(maps.shape[2:])
    return maps if factor == 1 else F.adaptive_avg_pool2d(maps, (maps.shape[2] // factor, maps.shape[3] // factor))
