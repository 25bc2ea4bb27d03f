"""Activations and arithmetic."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from slimc.ir.channel_propagation import Axes, ChannelPropagator
from slimc.ir.nodes import get_first_input, get_kwarg, get_module, get_operands, get_shape
from slimc.ir.ops.registry import (
    Builder,
    OperatorDecorator,
    Precision,
    as_onnx,
    propagate_same_channels,
    register_operator,
)


def _register_pointwise(lower: Callable[..., str] | str, *rest: Any, **traits: Any) -> OperatorDecorator:
    """Register a unary operator. `lower` is an ONNX operator type or a function of (builder, input, **kwargs)."""

    def lower_node(b: Builder, node: Node) -> str:
        x = b.get_input(get_first_input(node))
        return b.emit_op(lower, x, **node.kwargs) if isinstance(lower, str) else lower(b, x, **node.kwargs)

    return register_operator(propagate_same_channels, lower_node, *rest, pointwise=True, **traits)


def _lower_relu(b: Builder, node: Node) -> str:
    x = b.get_input(get_first_input(node))
    return b.emit_op("Clip", x, b.emit_level(0.0)) if b.on_codes else b.emit_op("Relu", x)


@register_operator(
    propagate_same_channels, _lower_relu, Precision.PASS_THROUGH, pointwise=True, saturation_bounds=(0.0, None)
)
def relu(x: Tensor) -> Tensor:
    return torch.relu(x)


@_register_pointwise(
    lambda b, x, low, high: b.emit_op("Clip", x, *("" if v is None else b.emit_tensor(v) for v in (low, high)))
)
def clamp(x: Tensor, *, low: float | None, high: float | None) -> Tensor:
    # hardtanh has the faster backward pass
    return x.clamp(low, high) if low is None or high is None else F.hardtanh(x, low, high)


@_register_pointwise("LeakyRelu", Precision.INTEGER_IF_QUANTIZED)
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return F.leaky_relu(x, alpha)


@_register_pointwise("Sigmoid", Precision.INTEGER_IF_QUANTIZED, saturation_bounds=(-7.0, 7.0))
def sigmoid(x: Tensor) -> Tensor:
    return torch.sigmoid(x)


@_register_pointwise(lambda b, x: b.emit_op("Mul", x, b.emit_op("Sigmoid", x)), saturation_bounds=(-9.0, None))
def silu(x: Tensor) -> Tensor:
    return F.silu(x)


def _lower_ramp(b: Builder, x: str, reach: float) -> str:
    if b.on_codes:
        return b.emit_op("Clip", x, b.emit_level(0.0), b.emit_level(1.0))
    return b.emit_op("HardSigmoid", x, alpha=0.5 / reach, beta=0.5)


@_register_pointwise(_lower_ramp, Precision.PASS_THROUGH)
def ramp(x: Tensor, *, reach: float) -> Tensor:
    """Increase linearly from 0 at `-reach` to 1 at `reach`; `reach=3` is hardsigmoid.

    If `reach` is exactly representable in the input's quantization, this lowers to an integer Clip.
    """
    return F.hardsigmoid(x if reach == 3 else x * (3 / reach))


@_register_pointwise(
    lambda b, x: b.emit_op("Mul", x, b.emit_op("HardSigmoid", x, alpha=1 / 6, beta=0.5)), saturation_bounds=(-3.0, None)
)
def hardswish(x: Tensor) -> Tensor:
    return F.hardswish(x)


def _lower_gelu(b: Builder, x: str, approximate: str) -> str:
    if approximate == "tanh":
        cubic = b.emit_op("Add", x, b.emit_op("Mul", b.emit_op("Pow", x, b.emit_tensor(3.0)), b.emit_tensor(0.044715)))
        curve = b.emit_op("Tanh", b.emit_op("Mul", cubic, b.emit_tensor(math.sqrt(2 / math.pi))))
    else:
        curve = b.emit_op("Erf", b.emit_op("Div", x, b.emit_tensor(math.sqrt(2))))
    return b.emit_op("Mul", b.emit_op("Mul", x, b.emit_op("Add", curve, b.emit_tensor(1.0))), b.emit_tensor(0.5))


@_register_pointwise(_lower_gelu, saturation_bounds=(-4.5, None))
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    return F.gelu(x, approximate=approximate)


@_register_pointwise(
    lambda b, x: b.emit_op("Mul", x, b.emit_op("Tanh", b.emit_op("Softplus", x))), saturation_bounds=(-9.0, None)
)
def mish(x: Tensor) -> Tensor:
    return F.mish(x)


@_register_pointwise("Elu", saturation_bounds=(-7.0, None))
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return F.elu(x, alpha)


@_register_pointwise(lambda b, x, exponent: b.emit_op("Pow", x, b.emit_tensor(exponent)))
def power(x: Tensor, *, exponent: float) -> Tensor:
    return x**exponent


@_register_pointwise(
    lambda b, x, factor: x if b.on_codes else b.emit_op("Mul", x, b.emit_tensor(factor)), Precision.PASS_THROUGH
)
def scale(x: Tensor, *, factor: float) -> Tensor:
    """Multiply by a positive `factor`. On quantized data, this changes only the quantization scale."""
    return x * factor


def _wrap_with_name(name: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(*operands: Tensor | float) -> Tensor:
        return function(*operands)

    call.__name__ = call.__qualname__ = name
    return call


# Keyed by PyTorch function name.
UNARY = {
    name: _register_pointwise(op_type)(_wrap_with_name(name, getattr(F, name, None) or getattr(torch, name)))
    for name, op_type in {
        "abs": "Abs",
        "cos": "Cos",
        "erf": "Erf",
        "exp": "Exp",
        "log": "Log",
        "neg": "Neg",
        "reciprocal": "Reciprocal",
        "selu": "Selu",
        "sin": "Sin",
        "softplus": "Softplus",
        "sqrt": "Sqrt",
        "tanh": "Tanh",
    }.items()
}


def _propagate_broadcast(propagator: ChannelPropagator, node: Node) -> Axes:
    return propagator.tie_broadcast_axes(
        node, *((propagator.get_axes(operand), get_shape(operand)) for operand in get_operands(node))
    )


def _lower_add(b: Builder, node: Node) -> str:
    # onnxruntime fuses Add and LayerNorm into a kernel that is ten times slower than the pair. It does not fuse Sum.
    before_norm = any(isinstance(get_module(user), torch.nn.LayerNorm) for user in node.users)
    return as_onnx("Sum" if before_norm else "Add")(b, node)


add = register_operator(_propagate_broadcast, _lower_add, Precision.INTEGER_IF_QUANTIZED)(
    _wrap_with_name("add", torch.add)
)
mul = register_operator(_propagate_broadcast, as_onnx("Mul"), Precision.INTEGER_IF_QUANTIZED)(
    _wrap_with_name("mul", torch.mul)
)
div = register_operator(_propagate_broadcast, as_onnx("Div"))(_wrap_with_name("div", torch.div))
maximum = register_operator(_propagate_broadcast, as_onnx("Max"))(_wrap_with_name("maximum", torch.maximum))
minimum = register_operator(_propagate_broadcast, as_onnx("Min"))(_wrap_with_name("minimum", torch.minimum))


def _lower_sub(b: Builder, node: Node) -> str:
    left, right = node.args
    if b.on_integer_kernel:  # onnxruntime has no integer Sub kernel
        return b.emit_op("Add", b.get_input(left), b.get_input(right, negated=True))
    return b.emit_op("Sub", b.get_input(left), b.get_input(right))


sub = register_operator(_propagate_broadcast, _lower_sub, Precision.INTEGER_IF_QUANTIZED)(
    _wrap_with_name("sub", torch.sub)
)


def get_clamp_bounds(node: Node) -> tuple[float | None, float | None] | None:
    """Return (low, high) if `node` is a ReLU or clamp that a following quantizer can replace, otherwise None."""
    if node.target is clamp:
        low, high = get_kwarg(node, "low"), get_kwarg(node, "high")
        return (low, high) if (low or 0) <= 0 <= (high or 0) else None  # a quantized range always includes zero
    return (0.0, None) if node.target is relu else None
