"""Serialization of a float graph to JSON and tensors, so that loading needs no user class and runs no user code."""

import inspect
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, fx, nn

from slimc.ir.detector import Detector
from slimc.ir.graph import Graph, Signature, register_attribute
from slimc.ir.nodes import get_constant, get_module, get_operands
from slimc.ir.ops import OPS

FORMAT_VERSION = 1
_EXCLUDED_KWARGS = ("device", "dtype")


def _get_stored_name(key: Any) -> str:
    return key.__name__


def serialize_graph(graph: Graph) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the JSON-serializable layout and the tensors by key.

    Each tensor is stored once, under its first name, so that tied weights stay tied after loading.
    """
    keys: dict[int, str] = {}
    tensors: dict[str, Tensor] = {}

    def register_tensor(name: str, tensor: Tensor) -> str:
        tensors.setdefault(keys.setdefault(id(tensor), name), tensor.detach().contiguous())
        return keys[id(tensor)]

    nodes = []
    for node in graph.nodes[:-1]:
        entry: dict[str, Any] = {"name": node.name, "inputs": [x.name for x in get_operands(node)]}
        if (module := get_module(node)) is not None:
            state = module.state_dict(keep_vars=True)
            entry |= {
                "layer": node.target,
                "op": _get_stored_name(type(module)),
                "options": _get_constructor_kwargs(module),
            }
            entry["tensors"] = {
                name: register_tensor(f"{node.target}.{name}", tensor) for name, tensor in state.items()
            }
        elif (tensor := get_constant(node)) is not None:
            entry |= {
                "constant": register_tensor(str(node.target), tensor),
                "trainable": isinstance(tensor, nn.Parameter),
            }
        elif node.op == "call_function":
            entry |= {"op": _get_stored_name(node.target), "options": dict(node.kwargs)}
        else:
            entry["input"] = node.target
        nodes.append(entry)
    outputs = [node.name for node in graph.outputs]
    signature = {name: value for name, value in asdict(graph.signature).items() if value not in (None, ())}
    return {"format": FORMAT_VERSION, "signature": signature, "nodes": nodes, "outputs": outputs}, tensors


def _get_constructor_kwargs(module: nn.Module) -> dict[str, Any]:
    names = [name for name in inspect.signature(type(module)).parameters if name not in _EXCLUDED_KWARGS]
    return {n: module.bias is not None if n == "bias" else getattr(module, n) for n in names if hasattr(module, n)}


def _convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value


def deserialize_graph(layout: dict[str, Any], tensors: dict[str, Tensor]) -> Graph:
    """Rebuild the graph from the `layout` and `tensors` that `serialize_graph` returned."""
    operators_by_name = {_get_stored_name(key): key for key in OPS}
    root, graph = nn.Module(), fx.Graph()
    nodes: dict[str, fx.Node] = {}
    paths: dict[str, str] = {}
    parameters = {name: nn.Parameter(tensor) for name, tensor in tensors.items() if tensor.is_floating_point()}
    for entry in layout["nodes"]:
        inputs = tuple(nodes[name] for name in entry["inputs"])
        # fx writes keyword names into generated Python source, so only identifiers are accepted.
        kwargs = {
            name: _convert_lists_to_tuples(value)
            for name, value in entry.get("options", {}).items()
            if name.isidentifier()
        }
        if "layer" in entry:
            if entry["layer"] not in paths:
                with torch.device("meta"):
                    module = operators_by_name[entry["op"]](**kwargs)
                for name, key in entry["tensors"].items():
                    setattr(
                        module, name, (parameters if isinstance(getattr(module, name), nn.Parameter) else tensors)[key]
                    )
                paths[entry["layer"]] = register_attribute(root, entry["layer"], module)
            node = graph.call_module(paths[entry["layer"]], inputs)
        elif (key := entry.get("constant")) is not None:
            if key not in paths:
                paths[key] = register_attribute(root, key, (parameters if entry["trainable"] else tensors)[key])
            node = graph.create_node("get_attr", paths[key])
        elif "op" in entry:
            node = graph.call_function(operators_by_name[entry["op"]], inputs, kwargs)
        else:
            node = graph.placeholder(entry["input"] if entry["input"].isidentifier() else "x")
        nodes[entry["name"]] = node
    graph.output(tuple(nodes[name] for name in layout["outputs"]))
    return Graph(fx.GraphModule(root, graph), _deserialize_signature(layout["signature"])).recompile_and_infer_shapes()


def _deserialize_signature(stored: dict[str, Any]) -> Signature:
    fields = {
        name: value if name == "output_layout" else _convert_lists_to_tuples(value) for name, value in stored.items()
    }
    if fields.get("detector"):
        fields["detector"] = Detector(**fields["detector"])
    return Signature(**fields)
