"""A builder of ONNX graphs with random weights, for microbenchmarks."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from slimc.targets.spec import Target

ACTIVATION_SCALE = np.float32(1 / 32)


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple[int, ...]
    integer: bool


class OnnxGraphBuilder:
    """Builds a graph incrementally. An operator is quantized, in QDQ format, if its first input is."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.opset, self.activation_type = target.opset, target.activation_type
        self._rng = np.random.default_rng(0)
        self._graph = helper.make_graph([], "microbenchmark", [], [])
        zero = np.array(128 if target.activation_type == "uint8" else 0, target.activation_type)
        self._quant_params = [self.add_constant(np.array(ACTIVATION_SCALE)), self.add_constant(zero)]

    def add_constant(self, value: np.ndarray) -> str:
        name = f"constant{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def add_input(self, *shape: int, integer: bool = False) -> Value:
        value = Value(f"input{len(self._graph.input)}", shape, integer)
        self._graph.input.append(self._make_value_info(value))
        return value

    def add_node(self, op: str, inputs: list[str], name: str = "", **attributes: Any) -> str:
        name = name or f"{op}{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def quantize(self, x: Value) -> Value:
        return Value(self.add_node("QuantizeLinear", [x.name, *self._quant_params]), x.shape, True)

    def dequantize(self, x: Value) -> Value:
        return (
            Value(self.add_node("DequantizeLinear", [x.name, *self._quant_params]), x.shape, False) if x.integer else x
        )

    def dequantize_with_half_scale(self, x: Value) -> Value:
        """Dequantize `x` with a scale that differs from `ACTIVATION_SCALE`, which forces requantization."""
        parameters = [self.add_constant(np.array(ACTIVATION_SCALE / 2)), self._quant_params[1]]
        return Value(self.add_node("DequantizeLinear", [x.name, *parameters]), x.shape, False) if x.integer else x

    def add_qdq_op(
        self, op: str, x: Value, *others: Value | str, shape: tuple[int, ...] = (), name: str = "", **attributes: Any
    ) -> Value:
        """Add `op` on dequantized inputs, and quantize its output if `x` is. `shape` defaults to that of `x`."""
        inputs = [self.dequantize(value).name if isinstance(value, Value) else value for value in (x, *others)]
        result = Value(self.add_node(op, inputs, name, **attributes), shape or x.shape, False)
        return self.quantize(result) if x.integer else result

    def add_raw_op(self, op: str, x: Value, *others: str, shape: tuple[int, ...] = (), **attributes: Any) -> Value:
        """Add `op` on the stored values of `x`, without dequantizing."""
        return replace(x, name=self.add_node(op, [x.name, *others], **attributes), shape=shape or x.shape)

    def add_conv(self, x: Value, width: int, size: int = 1, stride: int = 1, groups: int = 1, name: str = "") -> Value:
        weights = self._add_weights((width, x.shape[1] // groups, size, size), x.integer)
        shape = (x.shape[0], width, *(math.ceil(side / stride) for side in x.shape[2:]))
        pads = [(size - 1) // 2] * 2 + [size // 2] * 2
        return self.add_qdq_op(
            "Conv", x, *weights, shape=shape, name=name, group=groups, pads=pads, strides=[stride] * 2
        )

    def add_linear(self, x: Value, width: int, name: str = "") -> Value:
        weights = self._add_weights((width, x.shape[1]), x.integer)
        return self.add_qdq_op("Gemm", x, *weights, shape=(x.shape[0], width), name=name, transB=1)

    def build_model(self, *outputs: Value) -> onnx.ModelProto:
        self._graph.output.extend(map(self._make_value_info, outputs))
        opsets = [helper.make_opsetid("", self._target.opset)]
        return helper.make_model(self._graph, opset_imports=opsets, ir_version=self._target.ir_version)

    def _make_value_info(self, value: Value) -> onnx.ValueInfoProto:
        dtype = np.dtype(self._target.activation_type if value.integer else np.float32)
        return helper.make_tensor_value_info(value.name, helper.np_dtype_to_tensor_dtype(dtype), value.shape)

    def _add_weights(self, shape: tuple[int, ...], integer: bool) -> list[str]:
        limit, width = self._target.weight_limit, shape[0]
        quantized = self._rng.integers(-limit, limit, shape, np.int8, endpoint=True)
        scale = np.float32(math.sqrt(3 / math.prod(shape[1:])) / limit)  # keeps the activations' variance
        if not integer:
            return [self.add_constant(quantized * scale), self.add_constant(np.zeros(width, np.float32))]
        scales = np.full(width, scale)
        weight = [quantized, scales, np.zeros(width, np.int8)]
        bias = [np.zeros(width, np.int32), scales * ACTIVATION_SCALE]
        return [
            self.add_node("DequantizeLinear", list(map(self.add_constant, parts)), axis=0) for parts in (weight, bias)
        ]
