"""Pickling of graphs between the ranks of one run, which trust each other. Never use it for files."""

import io
import pickle
from types import FunctionType
from typing import Any, NamedTuple

from torch import fx, nn
from torch.fx.node import map_aggregate, map_arg

from slimc.ir.ops import OPS


class _NodeReference:
    def __init__(self, node: fx.Node) -> None:
        self.name = node.name


class _NodeRecord(NamedTuple):
    op: str
    target: Any
    name: str
    arguments: Any
    meta: dict[str, Any]


class _GraphPickler(pickle.Pickler):
    """Pickles a `GraphModule` node by node. fx's default retraces its source, losing operators, names and shapes."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, fx.GraphModule):
            state = {name: vars(value)[name] for name in ("_modules", "_parameters", "_buffers")}
            return _rebuild_module, (state, list(map(_to_node_record, value.graph.nodes)))
        if isinstance(value, FunctionType) and value in OPS:  # factory-built operators are not importable
            return _find_operator, (value.__name__,)
        return NotImplemented


def _to_node_record(node: fx.Node) -> _NodeRecord:
    arguments = map_arg((node.args, dict(node.kwargs)), _NodeReference)  # type: ignore[arg-type]
    return _NodeRecord(node.op, node.target, node.name, arguments, node.meta)


def _find_operator(name: str) -> Any:
    return next(key for key in OPS if key.__name__ == name)


def _rebuild_module(state: dict[str, Any], records: list[_NodeRecord]) -> fx.GraphModule:
    root, graph = nn.Module(), fx.Graph()
    vars(root).update(state)
    nodes: dict[str, fx.Node] = {}
    for record in records:
        args, kwargs = map_aggregate(record.arguments, lambda x: nodes[x.name] if isinstance(x, _NodeReference) else x)
        nodes[record.name] = graph.create_node(record.op, record.target, args, kwargs, record.name)
        nodes[record.name].meta = record.meta
    return fx.GraphModule(root, graph).eval()


def dumps(value: Any) -> bytes:
    _GraphPickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
