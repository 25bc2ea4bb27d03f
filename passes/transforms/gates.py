"""Remove squeeze-and-excitation gates, which have few multiply-adds but a high int8 latency."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Node

from slimc.ir.graph import Graph
from slimc.ir.nodes import get_operands
from slimc.passes.analysis.branches import find_gates
from slimc.passes.analysis.gradient_probe import sample_inputs
from slimc.passes.base import Pass
from slimc.passes.context import PassContext
from slimc.passes.rewrites.fold import fold_forward

_SAMPLE_COUNT = 32


@torch.no_grad()
def remove_gates(graph: Graph, names: Collection[str], batches: Iterable[Sequence[Tensor]]) -> Graph:
    """Return a copy with each gate in `names` replaced by its mean, folded into the next layer if possible."""
    graph = graph.copy()
    edges = {get_operands(gate.edge[0])[gate.edge[1]]: gate.edge for gate in find_gates(graph) if gate.name in names}
    gate_values: dict[Node, list[Tensor]] = {factors: [] for factors in edges}
    for inputs in batches:
        graph.run_with_observer(
            inputs, lambda node, value: gate_values[node].append(value.mean((2, 3))) if node in gate_values else None
        )
    for factors, (product, side) in edges.items():
        mean, x = torch.cat(gate_values[factors]).mean(0), get_operands(product)[1 - side]
        if fold_forward(graph, product, (mean, torch.zeros_like(mean), 1)):
            product.replace_all_uses_with(x)
        else:
            product.args = (
                x,
                graph.insert_node(product.prev, nn.Parameter(mean.view(1, -1, 1, 1)), name=f"gates.{product.name}"),
            )
    return graph.recompile_and_infer_shapes()


@dataclass(frozen=True)
class RemoveGates(Pass):
    """Replace squeeze-and-excitation gates, named by their first layer, with their means. The model needs recovery."""

    name: ClassVar[str] = "remove-gates"
    gates: tuple[str, ...] | None = None  # default: all

    def run(self, graph: Graph, context: PassContext) -> Graph:
        available = [gate.name for gate in find_gates(graph)]
        names = available if self.gates is None else self.gates
        unknown = sorted(set(names) - set(available))
        self.require(
            not unknown, f"gates contains unknown names: {', '.join(unknown)}; valid names: {', '.join(available)}"
        )
        batches = sample_inputs(graph, context.data.train, _SAMPLE_COUNT, context.seed)
        return remove_gates(graph, names, batches) if names else graph
