"""Rules for sums, moments, norms and softmax."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from slimc.frontend.converter import Converter, Operand, Value
from slimc.frontend.rules.elementwise import convert_binary
from slimc.frontend.rules.registry import RULES, register_rule
from slimc.ir.ops import elementwise, reductions


def convert_reduction(
    converter: Converter, function: Any, x: Value, axes: Any, keepdim: Any = True, *_: Any
) -> Value | None:
    axes = tuple(sorted(axis % len(x.sizes) for axis in ([axes] if isinstance(axes, int) else axes or ())))
    if not axes or any(x.sizes[axis] < 0 for axis in axes):
        return None
    reduced = converter.emit_call(
        function, x, output_sizes=tuple(1 if a in axes else size for a, size in enumerate(x.sizes)), axes=axes
    )
    return reduced if keepdim else converter.emit_reshape(reduced, converter.sizes)


RULES |= {
    "mean": lambda converter, x, *rest: convert_reduction(converter, reductions.mean, x, *rest),
    "sum": lambda converter, x, *rest: convert_reduction(converter, reductions.total, x, *rest),
    "amax": lambda converter, x, *rest: convert_reduction(converter, reductions.amax, x, *rest),
}


@register_rule("max")
def _convert_max(converter: Converter, x: Value, axis: Any = None, keepdim: bool = False) -> Any:
    if isinstance(axis, Operand):
        return convert_binary(converter, elementwise.maximum, x, axis)
    return converter.wrap_first_result(convert_reduction(converter, reductions.amax, x, axis, keepdim))


def _emit_safe_sqrt(converter: Converter, x: Value | None) -> Value | None:
    """Emit sqrt of `x` clamped above zero, where the gradient would be infinite."""
    return x and converter.emit_call(
        elementwise.UNARY["sqrt"], converter.emit_call(elementwise.clamp, x, low=1e-30, high=None)
    )


@register_rule("var")
def _convert_var(
    converter: Converter, x: Value, axes: Any, correction: Any = None, keepdim: bool = False
) -> Value | None:
    if isinstance(axes, bool) or (mean := convert_reduction(converter, reductions.mean, x, axes)) is None:
        return None
    count = math.prod(x.sizes[axis] for axis in axes)
    squares = converter.emit_call(
        elementwise.power,
        converter.emit_call(elementwise.sub, x, mean, output_sizes=x.sizes),
        output_sizes=x.sizes,
        exponent=2.0,
    )
    ddof = 1 if correction is None else correction
    return convert_binary(
        converter,
        elementwise.mul,
        convert_reduction(converter, reductions.mean, squares, axes, keepdim),
        count / (count - ddof),
    )


RULES["std"] = lambda converter, *arguments: _emit_safe_sqrt(converter, _convert_var(converter, *arguments))


@register_rule("var_mean")
def _convert_var_mean(
    converter: Converter, x: Value, axes: Any, correction: Any = None, keepdim: bool = False
) -> list[Any] | None:
    variance = _convert_var(converter, x, axes, correction, keepdim)
    return variance and [variance, convert_reduction(converter, reductions.mean, x, axes, keepdim)]


@register_rule("linalg_vector_norm", "norm")
def _convert_vector_norm(
    converter: Converter, x: Value, order: Any = 2, axes: Any = None, keepdim: bool = False, *_: Any
) -> Value | None:
    squares = converter.emit_call(elementwise.power, x, output_sizes=x.sizes, exponent=2.0)
    return (
        _emit_safe_sqrt(converter, convert_reduction(converter, reductions.total, squares, axes, keepdim))
        if order == 2
        else None
    )


@register_rule("rms_norm")
def _convert_rms_norm(
    converter: Converter, x: Value, normalized_shape: Sequence[int], weight: Operand | None, eps: float | None
) -> Value | None:
    mean_square = convert_reduction(
        converter,
        reductions.mean,
        converter.emit_call(elementwise.power, x, exponent=2.0),
        range(-len(normalized_shape), 0),
    )
    root = converter.emit_call(
        elementwise.UNARY["sqrt"],
        convert_binary(converter, elementwise.add, mean_square, torch.finfo(torch.float32).eps if eps is None else eps),
    )
    normalized = converter.emit_call(elementwise.div, x, root)
    return normalized if weight is None else convert_binary(converter, elementwise.mul, normalized, weight)


RULES["softmax"] = RULES["_softmax"] = lambda converter, x, axis, _: converter.emit_call(
    reductions.softmax, x, axis=axis % len(x.sizes)
)
RULES["log_softmax"] = lambda converter, x, axis, _: converter.emit_call(
    reductions.log_softmax, x, axis=axis % len(x.sizes)
)
