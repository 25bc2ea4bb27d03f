"""Per-layer sections of the report, with the original model's layer names."""

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.fx import Node

from slimc.ir.graph import Graph
from slimc.ir.groups import ChannelAnalysis
from slimc.ir.nodes import get_module, get_qualified_name, get_single_user
from slimc.ir.ops import Precision, elementwise, get_op
from slimc.ir.quantization import FakeQuantize, has_integer_kernel, propagate_quant_params
from slimc.targets.latency.providers import LayerTime

_SCALE_BINS = 24


def _find_layer_name(onnx_name: str, layer_names: set[str]) -> str:
    """Strip "/suffix" parts from `onnx_name` until it is in `layer_names`, whose entries may contain slashes too."""
    while onnx_name not in layer_names and "/" in onnx_name:
        onnx_name = onnx_name.rpartition("/")[0]
    return onnx_name


def list_layer_times(graph: Graph, times: list[LayerTime]) -> list[dict[str, Any]]:
    layer_names = set(map(get_qualified_name, graph.nodes))
    return [
        {"layer": _find_layer_name(entry.name, layer_names) or entry.op, "op": entry.op, "ms": entry.ms}
        for entry in times
    ]


def list_locked_groups(channels: ChannelAnalysis) -> list[dict[str, Any]]:
    return [
        {"layer": group.name, "channels": group.channels, "at": group.lock[0], "reason": group.lock[1]}
        for group in channels.groups
        if group.lock
    ]


def compute_batch_norm_histograms(original: Graph, student: Graph) -> dict[str, list[float]] | None:
    """Return histograms of the absolute BatchNorm scales of both graphs, with shared bin edges."""

    def collect_magnitudes(graph: Graph) -> np.ndarray:
        norms = (module for module in graph.module.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm))
        return torch.cat([torch.zeros(0), *(norm.weight.detach().abs() for norm in norms if norm.affine)]).numpy()

    before, after = collect_magnitudes(original), collect_magnitudes(student)
    if not before.any():
        return None
    edges = np.linspace(0, float(max(before.max(), after.max(initial=0))), _SCALE_BINS + 1)
    original_counts, counts = (np.histogram(values, edges)[0] for values in (before, after))
    return {"edges": edges.tolist(), "original": [*map(int, original_counts)], "compiled": [*map(int, counts)]}


def list_float_ops(graph: Graph, unfused: list[str]) -> list[dict[str, str]]:
    """List the operators that compute in float in the int8 model, with reasons. Data movement is omitted."""
    quant_params, layer_names, entries = propagate_quant_params(graph), set(map(get_qualified_name, graph.nodes)), []
    not_fused = {_find_layer_name(name, layer_names) for name in unfused}
    for node in graph.nodes:
        op = get_op(node)
        if op is None or op.precision is Precision.PASS_THROUGH or isinstance(get_module(node), FakeQuantize):
            continue
        if has_integer_kernel(node, quant_params):
            if get_qualified_name(node) not in not_fused:
                continue
            reason = "onnxruntime did not fuse it into an integer kernel"
        elif _is_absorbed_by_quantizer(node, graph):
            continue
        elif graph.implementations.get(op.name) == "float":
            reason = "its float form was chosen for this target"
        elif op.precision is Precision.INTEGER:
            reason = "it loses too much accuracy in int8"
        elif op.precision is Precision.FLOAT:
            reason = "onnxruntime has no integer kernel for it"
        else:
            reason = "what comes before or after it is float"
        entries.append({"layer": get_qualified_name(node), "op": str(node.kwargs.get("op", op.name)), "reason": reason})
    return entries


def _is_absorbed_by_quantizer(node: Node, graph: Graph) -> bool:
    user, op = get_single_user(node), get_op(node)
    is_foldable = elementwise.get_clamp_bounds(node) or (
        op is not None and graph.implementations.get(op.name) == "table"
    )
    return bool(is_foldable) and user is not None and isinstance(get_module(user), FakeQuantize)
