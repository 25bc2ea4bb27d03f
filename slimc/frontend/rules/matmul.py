"""Rules for matrix products and attention."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from slimc.frontend.converter import Constant, Converter, Operand, Value
from slimc.frontend.rules.elementwise import convert_binary
from slimc.frontend.rules.movement import convert_permute, convert_transpose
from slimc.frontend.rules.registry import register_rule
from slimc.ir.nodes import Shape
from slimc.ir.ops import elementwise, reductions


@register_rule("matmul", "mm", "bmm")
def _convert_matmul(converter: Converter, left: Any, right: Operand, output_sizes: Shape | None = None) -> Value | None:
    if isinstance(right, Constant) and len(right.sizes) == 2:
        weight = replace(right, tensor=right.tensor.T)
        return converter.emit_module_call(
            nn.Linear(*right.sizes, bias=False, device="meta"), left, output_sizes, weight=weight
        )
    if min(len(left.sizes), len(right.sizes)) < 2:
        return None
    return converter.emit_call(
        reductions.matmul,
        converter.prepare_broadcast(left),
        converter.prepare_broadcast(right),
        output_sizes=output_sizes,
    )


def _merge_sizes(sizes: Sequence[int]) -> int:
    return -1 if -1 in sizes else math.prod(sizes)


@register_rule("einsum")
def _convert_einsum(converter: Converter, equation: str, operands: Sequence[Operand], *_: Any) -> Value | None:
    """Convert a two-operand einsum to a matmul of (shared, rows, summed) by (shared, summed, columns)."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    if len(operands) != 2 or not arrow:
        return None
    left, right, result = (
        _expand_ellipsis(text, len(sizes))
        for text, sizes in zip(
            [*inputs.split(","), result], [*(x.sizes for x in operands), converter.sizes], strict=True
        )
    )
    summed = [axis for axis in left if axis not in result]
    repeats = any(len(set(text)) < len(text) for text in (left, right))
    if repeats or set(summed) != set(right) - set(result):
        return None
    shared = [axis for axis in result if axis in left and axis in right]
    rows, columns = ([axis for axis in result if axis not in other] for other in (right, left))

    def reshape_to_matrices(x: Operand, axes: str, first: list[str], second: list[str]) -> Operand:
        size = dict(zip(axes, x.sizes, strict=True))
        ordered = convert_permute(converter, x, [axes.index(axis) for axis in shared + first + second])
        return converter.emit_reshape(
            ordered,
            (*map(size.__getitem__, shared), *(_merge_sizes([size[a] for a in run]) for run in (first, second))),
        )

    factors = (
        reshape_to_matrices(operands[0], left, rows, summed),
        reshape_to_matrices(operands[1], right, summed, columns),
    )
    order = shared + rows + columns
    sizes = tuple(converter.sizes[result.index(axis)] for axis in order)
    product = _convert_matmul(
        converter, *factors, output_sizes=(*sizes[: len(shared)], factors[0].sizes[-2], factors[1].sizes[-1])
    )
    return product and convert_permute(
        converter, converter.emit_reshape(product, sizes), [order.index(axis) for axis in result]
    )


def _expand_ellipsis(axes: str, rank: int) -> str:
    """Replace "..." in `axes` with one digit per axis, numbered from the right as in broadcasting."""
    return axes.replace("...", "".join(map(str, reversed(range(rank - len(axes) + 3)))))


@register_rule("scaled_dot_product_attention")
def _convert_attention(
    converter: Converter,
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    _: float,
    causal: bool,
    scale: Any,
    grouped: bool = False,
) -> Value | None:
    if grouped:
        return None
    if causal:
        mask = converter.create_constant(torch.ones(query.sizes[-2], key.sizes[-2], dtype=torch.bool).tril())
    if isinstance(mask, Constant):  # finite, so that it has an 8-bit range
        additive = mask.tensor.log() if mask.tensor.dtype == torch.bool else mask.tensor
        mask = replace(mask, tensor=additive.clamp(min=-1e4))
    factor = query.sizes[-1] ** -0.5 if scale is None else scale
    if isinstance(query, Value):  # scaling the query only changes its quantization scale
        query, factor = convert_binary(converter, elementwise.mul, query, factor, output_sizes=query.sizes), 1
    scores: Any = convert_binary(
        converter,
        elementwise.mul,
        converter.emit_call(reductions.matmul, query, convert_transpose(converter, key)),
        factor,
    )
    if mask is not None:
        scores = convert_binary(converter, elementwise.add, scores, mask)
    return converter.emit_call(
        reductions.matmul, converter.emit_call(reductions.softmax, scores, axis=len(converter.sizes) - 1), value
    )
