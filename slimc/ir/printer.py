"""Deterministic text form of the IR: operators, shapes and channel groups, without weights."""

from torch.fx import Node

from slimc.ir.graph import Graph
from slimc.ir.groups import find_groups
from slimc.ir.nodes import get_module, get_operands, get_shape
from slimc.ir.ops import get_op


def format_graph(graph: Graph) -> str:
    channels = find_groups(graph)
    value_names = {node: f"%{index}" for index, node in enumerate(graph.nodes)}
    group_names = {group: f"g{index}" for index, group in enumerate(channels.groups)}
    lines = []
    for node in graph.nodes[:-1]:
        groups = [
            group_names[group] for units in channels.axes[node] for group in channels.find_groups_containing(units)
        ]
        arguments = [*(value_names[x] for x in get_operands(node)), *_format_kwargs(node)]
        call = f"{_format_operator(node)}({', '.join(arguments)})"
        lines.append(
            " ".join([value_names[node], "=", call, ":", "x".join(map(str, get_shape(node))) or "scalar", *groups])
        )
    results = zip(graph.signature.output_names, graph.outputs, strict=True)
    lines.append("return " + ", ".join(f"{name}={value_names[node]}" for name, node in results))
    for group, name in group_names.items():
        size = f"{group.size}" + (f"x{group.unit_channels}" if group.unit_channels > 1 else "")
        lock = f", locked at {group.lock[0]}: {group.lock[1]}" if group.lock else ""
        lines.append(f"{name} = {group.name}: {size} channels{lock}")
    return "\n".join(lines) + "\n"


def _format_operator(node: Node) -> str:
    kind = op.name if (op := get_op(node)) else "input" if node.op == "placeholder" else "constant"
    return kind if node.op == "call_function" else f"{kind}[{node.target}]"


def _format_kwargs(node: Node) -> list[str]:
    module = get_module(node)
    kwargs = dict(node.kwargs)
    if hasattr(module, "kernel_size"):
        kwargs = {"kernel": module.kernel_size, "stride": module.stride, "groups": module.groups}
    if "indices" in kwargs:
        kwargs["indices"] = f"{len(kwargs['indices'])} values"  # type: ignore[arg-type]
    return [f"{key}={str(value).replace(', ', ',')}" for key, value in kwargs.items()]
