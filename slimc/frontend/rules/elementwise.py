"""Rules for activations and elementwise arithmetic."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from slimc.frontend.converter import BatchMultiple, Constant, Converter, Operand, Value
from slimc.frontend.rules.registry import RULES, register_rule
from slimc.ir.ops import elementwise


@register_rule("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "contiguous", "clone", "alias")
@register_rule("detach", "to", "_to_copy", "type_as", "lift_fresh_copy")
def _convert_identity(converter: Converter, x: Operand, *_: Any) -> Operand:
    return x


for _name, _function in {
    **elementwise.UNARY,
    **{f.__name__: f for f in (elementwise.relu, elementwise.sigmoid, elementwise.silu, elementwise.mish)},
}.items():
    RULES[_name] = partial(lambda function, converter, x: converter.emit_call(function, x), _function)


def _convert_clamp(converter: Converter, x: Value, low: Any, high: Any) -> Value | None:
    if not all(isinstance(bound, int | float | None) for bound in (low, high)):
        return None
    if low == 0 and high is None:
        return converter.emit_call(elementwise.relu, x)
    return converter.emit_call(
        elementwise.clamp, x, low=low if low is None else float(low), high=high if high is None else float(high)
    )


def _convert_pow(converter: Converter, x: Any, exponent: Any) -> Value | None:
    return (
        converter.emit_call(elementwise.power, x, exponent=float(exponent))
        if isinstance(exponent, int | float)
        else None
    )


RULES |= {
    "hardswish": lambda converter, x: converter.emit_call(elementwise.hardswish, x),
    "hardsigmoid": lambda converter, x: converter.emit_call(elementwise.ramp, x, reach=3.0),
    "gelu": lambda converter, x, approximate: converter.emit_call(elementwise.gelu, x, approximate=approximate),
    "leaky_relu": lambda converter, x, slope: converter.emit_call(elementwise.leaky_relu, x, alpha=float(slope)),
    "elu": lambda converter, x, alpha, *scales: (
        converter.emit_call(elementwise.elu, x, alpha=float(alpha)) if scales == (1, 1) else None
    ),
    "softplus": lambda converter, x, beta, limit: (
        converter.emit_call(elementwise.UNARY["softplus"], x) if beta == 1 and limit >= 20 else None
    ),
    "rsqrt": lambda converter, x: converter.emit_call(
        elementwise.UNARY["reciprocal"], converter.emit_call(elementwise.UNARY["sqrt"], x)
    ),
    "square": lambda converter, x: _convert_pow(converter, x, 2),
    "pow": _convert_pow,
    "clamp": _convert_clamp,
    "clip": _convert_clamp,
    "hardtanh": _convert_clamp,
    "relu6": lambda converter, x: _convert_clamp(converter, x, 0, 6),
    "clamp_min": lambda converter, x, low: _convert_clamp(converter, x, low, None),
    "clamp_max": lambda converter, x, high: _convert_clamp(converter, x, None, high),
}


def convert_binary(
    converter: Converter, function: Any, left: Any, right: Any, output_sizes: Any = None
) -> Value | None:
    """Convert a binary operator. Scalars become constants, except a positive factor, which is free in int8."""
    if any(isinstance(operand, BatchMultiple) for operand in (left, right)):
        return None
    if isinstance(right, int | float) and function in (elementwise.mul, elementwise.div) and right > 0:
        factor = float(right if function is elementwise.mul else 1 / right)
        return (
            left
            if factor == 1
            else converter.emit_call(elementwise.scale, left, output_sizes=output_sizes, factor=factor)
        )
    left, right = (
        converter.create_constant(torch.tensor(float(x))) if isinstance(x, int | float) else x for x in (left, right)
    )
    left, right = (
        replace(x, tensor=x.tensor.float()) if isinstance(x, Constant) and x.tensor.dtype != torch.float32 else x
        for x in (left, right)
    )
    if isinstance(right, Constant) and function is elementwise.sub:
        function, right = elementwise.add, replace(right, tensor=-right.tensor)
    if isinstance(right, Constant) and function is elementwise.div and right.tensor.all():
        function, right = elementwise.mul, replace(right, tensor=1 / right.tensor)
    if isinstance(left, Constant) and function in (elementwise.add, elementwise.mul):
        left, right = right, left
    return converter.emit_call(
        function, converter.prepare_broadcast(left), converter.prepare_broadcast(right), output_sizes=output_sizes
    )


RULES |= {
    "add": lambda converter, x, y, alpha: convert_binary(converter, elementwise.add, x, y) if alpha == 1 else None,
    "sub": lambda converter, x, y, alpha: convert_binary(converter, elementwise.sub, x, y) if alpha == 1 else None,
    "rsub": lambda converter, x, y, alpha: convert_binary(converter, elementwise.sub, y, x) if alpha == 1 else None,
    "mul": lambda converter, x, y: convert_binary(converter, elementwise.mul, x, y),
    "div": lambda converter, x, y, rounding=None: (
        convert_binary(converter, elementwise.div, x, y) if rounding is None else None
    ),
    "true_divide": lambda converter, x, y: convert_binary(converter, elementwise.div, x, y),
    "maximum": lambda converter, x, y: convert_binary(converter, elementwise.maximum, x, y),
    "minimum": lambda converter, x, y: convert_binary(converter, elementwise.minimum, x, y),
}


@register_rule("addcmul")
def _convert_addcmul(converter: Converter, base: Operand, left: Operand, right: Operand, factor: float) -> Value | None:
    if factor != 1 or (isinstance(left, Constant) and isinstance(right, Constant)):
        return None
    return convert_binary(converter, elementwise.add, convert_binary(converter, elementwise.mul, left, right), base)
