"""Inlining an exported program's `no_grad` and `autocast` blocks, where they change no value."""

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx import Node


def _is_inlinable_region(node: Node) -> bool:
    if node.target is torch.ops.higher_order.wrap_with_autocast:
        device, _, enabled = node.args[:3]
        return not (enabled and device == "cpu")
    return node.target is torch.ops.higher_order.wrap_with_set_grad_enabled


def inline_regions(program: ExportedProgram) -> ExportedProgram:
    """Inline the regions in place. Functionalization would also inline them, but retraces the model."""
    _inline_module_regions(program.graph_module)
    return program


def _inline_module_regions(module: fx.GraphModule) -> None:
    regions = [node for node in module.graph.nodes if _is_inlinable_region(node)]
    for node in regions:
        name, *inputs = (argument for argument in node.args if isinstance(argument, Node))
        body = getattr(module, str(name.target))
        _inline_module_regions(body)
        with module.graph.inserting_before(node):
            arguments = dict(zip(body.graph.find_nodes(op="placeholder"), inputs, strict=True))
            results: Any = module.graph.graph_copy(body.graph, arguments)
        for user in list(node.users):
            user.replace_all_uses_with(results[user.args[1]])
            module.graph.erase_node(user)
        module.graph.erase_node(node)
        module.graph.erase_node(name)
    if regions:
        module.recompile()
