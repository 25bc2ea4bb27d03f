"""Subgraph extraction, and queries about a graph's input resize and final pooling."""

from collections.abc import Sequence

from torch import fx
from torch.fx import Node

from slimc.ir.graph import Graph
from slimc.ir.nodes import Shape, find_reachable_nodes, get_first_input, get_shape, get_single_user
from slimc.ir.ops import spatial


def extract_subgraph(graph: Graph, inputs: Sequence[Node], outputs: Sequence[Node]) -> fx.GraphModule:
    """Return a module that computes `outputs` from the values of `inputs` and shares the weights of `graph`."""
    subgraph = fx.Graph()
    copies = {node: subgraph.placeholder(node.name) for node in inputs}
    required_nodes = find_reachable_nodes(outputs, lambda node: node.all_input_nodes, stop=copies.__contains__)
    for node in graph.nodes:
        if node in required_nodes and node not in copies:
            copies[node] = subgraph.node_copy(node, copies.__getitem__)
    subgraph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule(graph.module, subgraph)


def find_pooled_feature_map(graph: Graph) -> Node | None:
    """Return the last feature map if every output depends only on its global average, otherwise None."""
    pool = next(reversed(graph.find_function_nodes(spatial.global_pool)), None)
    if pool is None:
        return None
    ancestors = find_reachable_nodes(graph.outputs, lambda node: node.all_input_nodes, stop=lambda node: node is pool)
    return None if ancestors.intersection(graph.inputs) else get_first_input(pool)


def find_input_resize(graph: Graph) -> Node | None:
    """Return the resize node that is the only user of the graph's only input, or None."""
    first = get_single_user(graph.inputs[0]) if len(graph.inputs) == 1 else None
    return first if first is not None and first.target in (spatial.resize, spatial.resize_nearest) else None


def get_internal_resolution(graph: Graph) -> Shape:
    """Return the spatial size after the input resize, or that of the input if there is no resize."""
    return get_shape(find_input_resize(graph) or graph.inputs[0])[2:]
