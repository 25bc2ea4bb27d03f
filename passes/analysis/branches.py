"""Pattern matching for residual branches and squeeze-and-excitation gates."""

from dataclasses import dataclass

from torch.fx import Node

from slimc.ir.graph import Graph
from slimc.ir.nodes import get_first_input, get_module, get_operands, get_qualified_name, get_shape
from slimc.ir.ops import elementwise, movement
from slimc.ir.ops.layers import WEIGHTED_LAYERS


@dataclass(frozen=True)
class Branch:
    """The deeper operand of a residual sum, or a gate. `name` is the name of its first layer."""

    name: str
    edge: tuple[Node, int]
    nodes: frozenset[Node]


def find_exclusive_ancestors(end: Node) -> list[Node]:
    """Return `end` and the ancestors that only `end` depends on, in reverse topological order."""
    exclusive, pending = {end: None}, set(end.all_input_nodes)
    while pending:
        pending.remove(node := max(pending))
        if node.op != "placeholder" and node.users.keys() <= exclusive.keys():
            exclusive[node] = None
            pending.update(node.all_input_nodes)
    return list(exclusive)


def find_branches(graph: Graph) -> list[Branch]:
    """Return the residual branches of `graph` that can be removed."""
    branches = []
    for node in graph.find_function_nodes(elementwise.add):
        ends = get_operands(node)
        if get_shape(ends[0]) != get_shape(ends[1]) or ends[0] is ends[1]:
            continue
        sides = [find_exclusive_ancestors(end) if len(end.users) == 1 else [] for end in ends]
        layers = [[inner for inner in side if isinstance(get_module(inner), WEIGHTED_LAYERS)] for side in sides]
        deeper = int(len(layers[1]) > len(layers[0]))
        starts = [
            {x for inner in side for x in inner.all_input_nodes} - {*side} or {end}
            for side, end in zip(sides, ends, strict=True)
        ]
        # Both operands derive from one tensor.
        if len(layers[deeper]) > len(layers[1 - deeper]) and starts[0] & starts[1]:
            branches.append(Branch(get_qualified_name(layers[deeper][-1]), (node, deeper), frozenset(sides[deeper])))
    return _exclude_essential_branches(graph, branches)


def _exclude_essential_branches(graph: Graph, branches: list[Branch]) -> list[Branch]:
    """If removing all `branches` would leave no layer, as with a global skip, omit those around the first layer."""
    layers = graph.find_module_nodes(*WEIGHTED_LAYERS)
    if set(layers).difference(*(branch.nodes for branch in branches)):
        return branches
    return [branch for branch in branches if layers[0] not in branch.nodes]


def find_gates(graph: Graph) -> list[Branch]:
    """Return the operands of products that compute per-channel factors from the other operand alone."""
    gates = []
    for node in graph.find_function_nodes(elementwise.mul):
        for side, (factors, x) in enumerate((get_operands(node), get_operands(node)[::-1])):
            sizes = get_shape(get_first_input(factors) if factors.target is movement.expand else factors)
            if len(factors.users) == 1 and sizes == (1, *get_shape(x)[1:2], 1, 1) != get_shape(x) == get_shape(node):
                gate_nodes = find_exclusive_ancestors(factors)
                layers = [inner for inner in gate_nodes if isinstance(get_module(inner), WEIGHTED_LAYERS)]
                gate_inputs = {operand for inner in gate_nodes for operand in inner.all_input_nodes} - {*gate_nodes}
                if layers and gate_inputs == {x}:
                    gates.append(Branch(get_qualified_name(layers[-1]), (node, side), frozenset(gate_nodes)))
    return _exclude_essential_branches(graph, gates)
