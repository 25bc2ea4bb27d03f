"""Accessors and traversal for the nodes of a graph in normal form."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from torch import Tensor, fx
from torch.fx import Node

Shape = tuple[int, ...]


def get_shape(node: Node) -> Shape:
    """Return the output shape of `node` at batch size 1."""
    return node.meta["shape"]


def get_first_input(node: Node) -> Node:
    """Return the first input of `node`."""
    first = node.args[0]
    assert isinstance(first, Node)
    return first


def get_operands(node: Node) -> list[Node]:
    """Return the tensor inputs of `node` in order, including duplicates."""
    return [argument for argument in node.args if isinstance(argument, Node)]


def get_kwarg(node: Node, name: str) -> Any:
    return node.kwargs[name]


def get_module(node: Node) -> Any:
    """Return the module that `node` calls, or None if it is not a `call_module` node."""
    return _resolve_target(node) if node.op == "call_module" else None


def get_constant(node: object) -> Tensor | None:
    """Return the tensor that `node` reads, or None if it is not a `get_attr` node."""
    return _resolve_target(node) if isinstance(node, Node) and node.op == "get_attr" else None


def _resolve_target(node: Node) -> Any:
    return attrgetter(str(node.target))(node.graph.owning_module)


def get_qualified_name(node: Node) -> str:
    """Return the user-facing name of `node`: its module or tensor path, or `<enclosing module>.<node name>`."""
    if node.op in ("call_module", "get_attr"):
        return str(node.target)
    scope = node.meta.get("scope")
    return f"{scope}.{node.name}" if scope else node.name


def get_single_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def find_reachable_nodes(
    start_nodes: Iterable[Node],
    get_neighbors: Callable[[Node], Iterable[Node]],
    stop: Callable[[Node], bool] = lambda _: False,
) -> set[Node]:
    """Return the nodes reachable from `start_nodes` through `get_neighbors`.

    A node that satisfies `stop` is included, but its neighbors are not visited.
    """
    visited: set[Node] = set()
    pending = list(start_nodes)
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            if not stop(node):
                pending.extend(get_neighbors(node))
    return visited


class Observer(fx.Interpreter):
    """Interpreter that calls `observe(node, value)` for each node. A result other than None replaces the value."""

    def __init__(self, module: fx.GraphModule, observe: Callable[[Node, Any], Any]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._observe = observe

    def run_node(self, n: Node) -> Any:
        try:
            value = super().run_node(n)
        except RuntimeError as error:
            raise RuntimeError(f"at {get_qualified_name(n)}: {error}") from error
        replacement = None if n.op == "output" else self._observe(n, value)
        return value if replacement is None else replacement
