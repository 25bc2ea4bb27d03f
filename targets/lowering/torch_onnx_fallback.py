"""Lowering through `torch.onnx` of single operators that are not in the operator table."""

import functools
import json
import logging
from contextlib import suppress
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.fx import Node

from slimc.errors import InputError
from slimc.ir.graph import Graph
from slimc.ir.nodes import Shape, get_operands, get_qualified_name, get_shape
from slimc.ir.ops import opaque
from slimc.targets.spec import IR_VERSIONS, Target
from slimc.utils.log_suppression import suppress_logs

logger = logging.getLogger(__name__)

EXPORTER_OPSET = 18  # the oldest opset that torch.onnx writes without conversion
_OPS_WITH_CHANGED_SEMANTICS = {"RoiAlign"}  # between opsets 13 and 18, for the same inputs and attributes


def select_opset(graph: Graph, target: Target, dynamic_batch: bool) -> int:
    """Return the opset that `target` specifies, or else the oldest from its default on that `graph` supports."""
    is_specified = "opset" in target.model_fields_set
    first_opset = target.opset if is_specified else EXPORTER_OPSET
    required_opsets = {
        node: _find_required_opset(export_node(graph, node, max(first_opset, EXPORTER_OPSET), dynamic_batch))
        for node in graph.find_function_nodes(opaque.call)
    }
    limit = target.opset if is_specified else max(IR_VERSIONS)
    for node, opset in required_opsets.items():
        if opset > limit:
            fix = f"Set opset = {opset} in the target, or write" if opset in IR_VERSIONS else "Write"
            raise InputError(
                f"{get_qualified_name(node)} uses {node.kwargs['op']}, which needs ONNX opset {opset}, but the limit "
                f"of target {target.name} is {limit}. {fix} that step with other operators."
            )
    return target.opset if is_specified or not required_opsets else max(EXPORTER_OPSET, *required_opsets.values())


def _find_required_opset(subgraph: onnx.GraphProto) -> int:
    """Return the oldest opset that defines the operators in `subgraph` that are newer than `EXPORTER_OPSET`, or 1."""
    opsets = range(1, onnx.defs.onnx_opset_version() + 1)
    op_types = {node.op_type for node in subgraph.node if onnx.defs.has(node.op_type, node.domain)}
    first_opsets = (next((n for n in opsets if onnx.defs.has(op_type, n, "")), 1) for op_type in op_types)
    return max((opset for opset in first_opsets if opset > EXPORTER_OPSET), default=1)


def export_node(graph: Graph, node: Node, opset: int, dynamic_batch: bool) -> onnx.GraphProto:
    if dynamic_batch and "batch_axes" not in node.meta:
        graph.mark_batch_axes()
    inputs = tuple(
        (get_shape(x), x.meta["dtype"], x.meta["batch_axes"] if dynamic_batch else ()) for x in get_operands(node)
    )
    logger.debug("Lowering %s (%s) with torch.onnx", get_qualified_name(node), node.kwargs["op"])
    try:
        return _export_operator(json.dumps(node.kwargs), inputs, opset)
    except (torch.onnx.OnnxExporterError, onnx.version_converter.ConvertError, RuntimeError) as error:
        raise InputError(
            f"{get_qualified_name(node)} uses {node.kwargs['op']}, which PyTorch cannot write in ONNX opset {opset}. "
            "Write that step with other operators."
        ) from error


class _OperatorModule(nn.Module):
    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__()
        self.options = options

    def forward(self, tensors: list[Tensor]) -> Tensor:
        return opaque.call(*tensors, **self.options)


@functools.lru_cache(maxsize=256)  # an export takes about a second, and a search lowers the same node many times
def _export_operator(
    options: str, inputs: tuple[tuple[Shape, torch.dtype, tuple[bool, ...]], ...], opset: int
) -> onnx.GraphProto:
    axes = [
        {axis: torch.export.Dim.AUTO for axis, is_dynamic in enumerate(batch_axes) if is_dynamic}
        for _, _, batch_axes in inputs
    ]
    tensors = [
        torch.zeros([size * (2 if axis in dynamic_axes else 1) for axis, size in enumerate(sizes)], dtype=dtype)
        for (sizes, dtype, _), dynamic_axes in zip(inputs, axes, strict=True)
    ]
    with suppress_logs():
        program = torch.onnx.export(
            _OperatorModule(json.loads(options)).eval(),
            (tensors,),
            dynamic_shapes=(axes,),
            opset_version=max(opset, EXPORTER_OPSET),
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    if opset < EXPORTER_OPSET:
        model = _downgrade_opset(model, opset)
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, which contain local paths
    return model.graph


def _downgrade_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """Convert `model` to `opset`.

    ONNX's converter lacks adapters for many operators that only gained element types, so first try changing only the
    opset number and running the checker.
    """
    relabeled = onnx.helper.make_model(model.graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
    if all(node.op_type not in _OPS_WITH_CHANGED_SEMANTICS for node in model.graph.node):
        with suppress(onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            onnx.checker.check_model(relabeled, full_check=True)
            return relabeled
    return onnx.version_converter.convert_version(model, opset)
