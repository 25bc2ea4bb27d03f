"""Lowering from the IR to ONNX: a float model, or a QDQ model if the graph contains quantizers."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor
from torch.fx import Node

from slimc.errors import InputError
from slimc.ir.graph import Graph
from slimc.ir.nodes import (
    get_constant,
    get_first_input,
    get_module,
    get_operands,
    get_qualified_name,
    get_shape,
    get_single_user,
)
from slimc.ir.ops import Precision, get_op, reductions
from slimc.ir.quantization import (
    QUANT_MAX,
    FakeQuantize,
    IntegerConv,
    IntegerLinear,
    QuantParams,
    has_integer_kernel,
    propagate_quant_params,
)
from slimc.targets.lowering import nms, torch_onnx_fallback
from slimc.targets.spec import IR_VERSIONS, PORTABLE_WEIGHT_LIMIT, Target

BATCH = "batch"


@dataclass(frozen=True)
class ExportOptions:
    dynamic_batch: bool = False
    # If set, the model takes uint8 NHWC frames and computes pixel * gain + shift for each channel.
    frame_gains: Sequence[float] = ()
    frame_shifts: Sequence[float] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    before_nms: bool = False  # omit NMS even if the original model applies it

    @property
    def takes_frames(self) -> bool:
        return bool(self.frame_gains)

    def to_frames(self, images: Tensor) -> Tensor:
        pixels = (images.movedim(1, -1) - torch.tensor(self.frame_shifts)) / torch.tensor(self.frame_gains)
        return pixels.round().clamp(0, 255).byte()

    def from_frames(self, frames: Tensor) -> Tensor:
        return (frames * torch.tensor(self.frame_gains) + torch.tensor(self.frame_shifts)).movedim(-1, 1)


def lower_to_onnx(graph: Graph, target: Target, options: ExportOptions | None = None) -> onnx.ModelProto:
    """Lower `graph` for `target`. Without `options`, the model has exactly the graph's inputs and outputs."""
    return Lowering(graph, target, options or ExportOptions(before_nms=True)).model


class Lowering:
    """The implementation of `Builder`, through which each operator's lowering emits ONNX nodes."""

    def __init__(self, graph: Graph, target: Target, options: ExportOptions) -> None:
        self._graph, self._options, self._quant_params = graph, options, propagate_quant_params(graph)
        self.forms: Mapping[str, str] = graph.implementations
        self.older_runtime = target.onnxruntime is not None
        self._offset = 128 if target.activation_type == "int8" else 0
        self._is_portable_int8 = target.activation_type == "int8" and target.weight_limit <= PORTABLE_WEIGHT_LIMIT
        self._activation_dtype = np.dtype(target.activation_type)
        self.opset = torch_onnx_fallback.select_opset(graph, target, options.dynamic_batch)
        self.origins: dict[str, Node] = {}  # ONNX node name -> IR node
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[TensorProto] = []
        self._values: dict[Node, str] = {}
        self._name_counts = Counter(graph.signature.input_names + graph.signature.output_names)
        self._tensor_ids = count()
        with torch.no_grad():
            for node in graph.nodes[:-1]:
                self._begin_node(node)
                self._values[node] = self._lower_node(node)
        if options.dynamic_batch:
            graph.mark_batch_axes()
        results, outputs = self._lower_outputs()
        for value, output in zip(results, outputs, strict=True):
            self._nodes.append(helper.make_node("Identity", [value], [output.name], f"{output.name}/output"))
        self.model = self._assemble_model(outputs)

    def _lower_outputs(self) -> tuple[list[str], list[onnx.ValueInfoProto]]:
        graph, signature, values = self._graph, self._graph.signature, []
        for node in graph.outputs:
            self._begin_node(node, reads_result=True)
            values.append(self.get_input(node))
        if self._options.before_nms or not (signature.detector and signature.detector.applies_nms):
            return values, [
                self._make_value_info(*pair) for pair in zip(signature.output_names, graph.outputs, strict=True)
            ]
        if self._options.dynamic_batch:
            raise InputError("The file of a detector with NMS takes one image at a time. Drop --dynamic-batch.")
        self._label, (boxes, scores) = "nms", values
        sizes = get_shape(graph.outputs[1]), max(signature.input_shapes[0][2:])
        return nms.lower_nms(self, signature.detector, boxes, scores, *sizes), nms.DETECTION_OUTPUTS

    def _begin_node(self, node: Node, reads_result: bool = False) -> None:
        self._current_node, self._label = node, get_qualified_name(node)
        self.on_codes = (
            not reads_result and node in self._quant_params and not isinstance(get_module(node), FakeQuantize)
        )
        self.on_integer_kernel = not reads_result and has_integer_kernel(node, self._quant_params)
        op = get_op(node)
        # onnxruntime quantizes a float layer's weights at load time if its input is a DequantizeLinear.
        self._stays_float = bool(op and op.precision is Precision.INTEGER and not self.on_integer_kernel)

    def _lower_node(self, node: Node) -> str:
        if node.op == "placeholder":
            return self._lower_input(node)
        if (tensor := get_constant(node)) is not None:
            return self.emit_tensor(tensor)
        if isinstance(get_module(node), FakeQuantize):
            return self._lower_quantizer(node)
        if self._is_lookup_table(node):
            return self._lower_lookup_table(node)
        op = get_op(node)
        assert op is not None
        return op.lower(self, node)

    def _lower_input(self, node: Node) -> str:
        name = self._graph.signature.input_names[self._graph.inputs.index(node)]
        if not self._options.takes_frames:
            return name
        # Expand the constants to a full row, because onnxruntime broadcasts slowly over a last axis of size 3.
        gains, shifts = (
            self.emit_tensor(torch.tensor(values).expand(get_shape(node)[3], get_shape(node)[1]))
            for values in (self._options.frame_gains, self._options.frame_shifts)
        )
        pixels = self.emit_op("Cast", name, to=TensorProto.FLOAT)
        return self.emit_op(
            "Transpose", self.emit_op("Add", self.emit_op("Mul", pixels, gains), shifts), perm=(0, 3, 1, 2)
        )

    def _lower_quantizer(self, node: Node) -> str:
        x, params = get_first_input(node), self._quant_params[node]
        if (tensor := get_constant(x)) is not None:
            return self._add_quantized_constant(tensor, params)
        if self._is_lookup_table(x):
            return self._values[x]
        return self.emit_op("QuantizeLinear", self.get_input(x), *self._add_quant_params(params))

    def _is_lookup_table(self, node: Node) -> bool:
        op, user = get_op(node), get_single_user(node)
        if op is None or user is None or self._graph.implementations.get(op.name) != "table":
            return False
        return (
            op.pointwise and get_first_input(node) in self._quant_params and isinstance(get_module(user), FakeQuantize)
        )

    def _lower_lookup_table(self, node: Node) -> str:
        input_params, output_params = (
            self._quant_params[get_first_input(node)],
            self._quant_params[next(iter(node.users))],
        )
        results = node.target(
            (torch.arange(QUANT_MAX + 1) - input_params.zero_point) * input_params.scale, **node.kwargs
        )  # type: ignore[operator]
        table = self._add_quantized_constant(
            results.roll(-self._offset), output_params
        )  # a negative index counts from the end
        indices = self.emit_op("Cast", self.get_stored(get_first_input(node)), to=TensorProto.INT32)
        return self.emit_op("Gather", table, indices)

    def _add_quantized_constant(self, values: Tensor, params: QuantParams) -> str:
        quantized = ((values / params.scale).round() + params.zero_point).clamp(0, QUANT_MAX) - self._offset
        return self._add_initializer(quantized.numpy().astype(self._activation_dtype))

    def _add_quant_params(self, params: QuantParams, sign: int = 1) -> tuple[str, str]:
        return self.emit_tensor(sign * params.scale), self._add_initializer(
            np.array(params.zero_point - self._offset, self._activation_dtype)
        )

    def _make_unique_name(self, name: str) -> str:
        self._name_counts[name] += 1
        return name if self._name_counts[name] == 1 else self._make_unique_name(f"{name}/{self._name_counts[name]}")

    def _make_tensor_name(self) -> str:
        """Return a short unique name. Layer names on every tensor would be a third of a small model's size."""
        return self._make_unique_name(f"t{next(self._tensor_ids)}")

    def _add_initializer(self, values: np.ndarray) -> str:
        self._initializers.append(numpy_helper.from_array(values, self._make_tensor_name()))
        return self._initializers[-1].name

    def get_input(self, argument: Any, negated: bool = False) -> str:
        value, params = self._values[argument], self._quant_params.get(argument)
        if params is None or self.on_codes:
            return value
        if self._stays_float:
            centered = self.emit_op(
                "Sub",
                self.emit_op("Cast", value, to=TensorProto.FLOAT),
                self.emit_tensor(params.zero_point - self._offset),
            )
            return self.emit_op("Mul", centered, self.emit_tensor(params.scale))
        if self._is_portable_int8 and self._is_in_matmul() and argument is get_first_input(self._current_node):
            # On x86, onnxruntime converts an adjacent int8 Q/DQ pair to uint8, and uint8 x int8 saturates without VNNI
            # if the right operand spans its range. A Reshape to the same shape separates the pair.
            value = self.emit_op("Reshape", value, self.emit_ints([0] * len(get_shape(argument))))
        return self.emit_op("DequantizeLinear", value, *self._add_quant_params(params, -1 if negated else 1))

    def _is_in_matmul(self) -> bool:
        return self._current_node.target is reductions.matmul

    def get_stored(self, node: Node) -> str:
        return self._values[node]

    def emit_op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.emit_multi_output_op(op_type, 1, *inputs, **attributes)[0]

    def emit_multi_output_op(self, op_type: str, outputs: int, *inputs: str, **attributes: Any) -> list[str]:
        is_auxiliary = op_type in ("DequantizeLinear", "Cast", "Shape") or (
            op_type == "Reshape" and self._is_in_matmul()
        )
        name = self._make_unique_name(f"{self._label}/{op_type}" if is_auxiliary else self._label)
        values = [self._make_tensor_name() for _ in range(outputs)]
        self._nodes.append(helper.make_node(op_type, inputs, values, name, **attributes))
        self.origins[name] = self._current_node
        return values

    def emit_ints(self, values: int | Sequence[Any]) -> str:
        return self._add_initializer(np.array(values, np.int64))

    def emit_tensor(self, value: Tensor | float) -> str:
        return self._add_initializer(
            value.detach().numpy() if isinstance(value, Tensor) else np.array(value, np.float32)
        )

    def emit_level(self, value: float) -> str:
        return (
            self._add_quantized_constant(torch.tensor(value), self._quant_params[self._current_node])
            if self.on_codes
            else self.emit_tensor(value)
        )

    def emit_weights(self) -> list[str]:
        module = get_module(self._current_node)
        if not isinstance(module, IntegerConv | IntegerLinear):
            return [self.emit_tensor(tensor) for tensor in (module.weight, module.bias) if tensor is not None]
        weight, scales, bias, bias_scales = module.quantize_parameters()
        stored = [[weight.numpy().astype(np.int8), scales.detach().numpy(), np.zeros(len(scales), np.int8)]]
        if bias is not None:  # ONNX gives int32 no zero point
            stored.append([bias.numpy().astype(np.int32), bias_scales.detach().numpy()])
        return [self.emit_op("DequantizeLinear", *map(self._add_initializer, arrays), axis=0) for arrays in stored]

    def emit_reduce(self, op_type: str, value: str, axes: Sequence[int], keepdim: bool) -> str:
        if self.opset >= 18 or op_type == "ReduceSum":
            return self.emit_op(op_type, value, self.emit_ints(list(axes)), keepdims=int(keepdim))
        return self.emit_op(op_type, value, axes=list(axes), keepdims=int(keepdim))

    def emit_shape(self, like: str, sizes: Sequence[int]) -> str:
        if not self._options.dynamic_batch:
            return self.emit_ints(sizes)
        batch = self.emit_op("Slice", self.emit_op("Shape", like), self.emit_ints([0]), self.emit_ints([1]))
        return self.emit_op("Concat", batch, self.emit_ints(sizes[1:]), axis=0)

    def emit_exported(self, node: Node) -> str:
        subgraph = torch_onnx_fallback.export_node(self._graph, node, self.opset, self._options.dynamic_batch)
        subgraph = onnx.compose.add_prefix_graph(subgraph, self._make_unique_name(f"{self._label}/exported") + "/")
        for subgraph_input, operand in zip(subgraph.input, get_operands(node), strict=True):
            self._nodes.append(
                helper.make_node("Identity", [self.get_input(operand)], [subgraph_input.name], subgraph_input.name)
            )
        self._nodes += subgraph.node
        self._initializers += subgraph.initializer
        self.origins |= {inner.name: node for inner in subgraph.node}
        return subgraph.output[0].name

    def _make_value_info(self, name: str, node: Node, frames: bool = False) -> onnx.ValueInfoProto:
        sizes: list[Any] = list(get_shape(node))
        if self._options.dynamic_batch:
            sizes = [
                BATCH if is_dynamic else size for size, is_dynamic in zip(sizes, node.meta["batch_axes"], strict=True)
            ]
        if frames:
            return helper.make_tensor_value_info(name, TensorProto.UINT8, [sizes[axis] for axis in (0, 2, 3, 1)])
        kind = helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=node.meta["dtype"]).numpy().dtype)
        return helper.make_tensor_value_info(name, kind, sizes)

    def _assemble_model(self, outputs: list[onnx.ValueInfoProto]) -> onnx.ModelProto:
        graph, signature = self._graph, self._graph.signature
        needed, live = {output.name for output in outputs}, []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(_list_consumed_values(node))
                live.append(node)
        frames = self._options.takes_frames
        body = helper.make_graph(
            live[::-1],
            "slimc",
            [self._make_value_info(*pair, frames) for pair in zip(signature.input_names, graph.inputs, strict=True)],
            outputs,
            [tensor for tensor in self._initializers if tensor.name in needed],
        )
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(body, opset_imports=opsets, ir_version=IR_VERSIONS[self.opset], producer_name="slimc")
        helper.set_model_props(model, dict(signature.metadata) | dict(self._options.metadata))
        return model


def _list_consumed_values(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the inputs of `node` and of its subgraphs' nodes, which can reference outer values."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _list_consumed_values(inner)
