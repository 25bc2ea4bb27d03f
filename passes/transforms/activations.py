"""Replace smooth activations with ReLU, which onnxruntime fuses into the preceding int8 layer at no cost."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

from torch.fx import Node

from slimc.ir.graph import Graph
from slimc.ir.nodes import get_first_input, get_qualified_name
from slimc.ir.ops import elementwise as ew
from slimc.passes.base import Pass
from slimc.passes.context import PassContext


def find_smooth_activations(graph: Graph) -> list[Node]:
    return graph.find_function_nodes(ew.silu, ew.hardswish, ew.gelu, ew.mish)


def replace_with_relu(graph: Graph, names: Collection[str]) -> Graph:
    """Return a copy of `graph` in which the smooth activations listed in `names` are ReLUs."""
    graph = graph.copy()
    for node in find_smooth_activations(graph):
        if get_qualified_name(node) in names:
            node.replace_all_uses_with(graph.insert_node(node, ew.relu, get_first_input(node)))
    return graph.recompile_and_infer_shapes()


@dataclass(frozen=True)
class UseRelu(Pass):
    """Replace the named SiLU, hardswish, GELU and Mish activations with ReLU. The model then needs recovery."""

    name: ClassVar[str] = "use-relu"
    activations: tuple[str, ...] | None = None  # default: all

    def run(self, graph: Graph, context: PassContext) -> Graph:
        available = [get_qualified_name(node) for node in find_smooth_activations(graph)]
        names = available if self.activations is None else self.activations
        unknown = sorted(set(names) - set(available))
        self.require(
            not unknown,
            f"activations contains unknown names: {', '.join(unknown)}; valid names: {', '.join(available)}",
        )
        return replace_with_relu(graph, names) if names else graph
