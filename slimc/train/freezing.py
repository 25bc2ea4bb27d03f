"""Freezes a student's early layers, and runs them as an inference graph."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.fx import Node

from slimc.ir.graph import Graph
from slimc.ir.nodes import find_reachable_nodes, get_constant, get_module
from slimc.ir.ops.layers import count_multiply_adds
from slimc.ir.subgraph import extract_subgraph
from slimc.train.inference import create_inference_runner
from slimc.utils.device import DeviceConfig


def freeze_early_layers(graph: Graph, fraction: float) -> list[Node]:
    """Freeze the leading layers that account for `fraction` of the multiply-adds, and return the nodes up to there.

    They have the largest feature maps, so their backward pass is expensive and gains little in a short run.
    """
    remaining_multiply_adds, frozen_nodes = fraction * count_multiply_adds(graph.nodes), []
    for node in graph.nodes[:-1]:
        if (remaining_multiply_adds := remaining_multiply_adds - count_multiply_adds([node])) <= 0:
            break
        if get_module(node) is not None:
            get_module(node).requires_grad_(False)
        frozen_nodes.append(node)
    return frozen_nodes


def split_frozen_layers(
    graph: Graph, frozen_nodes: Sequence[Node], outputs: Sequence[Node], device_config: DeviceConfig
) -> Callable[..., Sequence[Tensor]] | None:
    """Return a function that computes `outputs` with `frozen_nodes` in eval mode, or None if that saves nothing.

    Their BatchNorm statistics stop changing, so they are folded into the convolutions.
    """
    # A parameter outside any layer, such as a position embedding, is still trained.
    trained = [
        node
        for node in frozen_nodes
        if graph.is_shared(node) or ((constant := get_constant(node)) is not None and constant.requires_grad)
    ]
    prefix = set(frozen_nodes) - find_reachable_nodes(trained, lambda node: node.users)
    prefix &= find_reachable_nodes(graph.inputs, lambda node: node.users)
    if not count_multiply_adds(prefix):
        return None
    boundary = [
        node
        for node in frozen_nodes
        if node in prefix and node.op != "placeholder" and (node in outputs or not prefix.issuperset(node.users))
    ]
    for node in prefix:
        if get_module(node) is not None:
            get_module(node).eval()
    run_prefix = create_inference_runner(graph, boundary, device_config)
    suffix = extract_subgraph(graph, [*graph.inputs, *boundary], outputs)
    return lambda *inputs: suffix(*inputs, *run_prefix(inputs))
