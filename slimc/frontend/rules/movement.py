"""Rules for reshaping, slicing, concatenation, padding and reindexing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from slimc.frontend.converter import Constant, Converter, Operand, Value
from slimc.frontend.rules.registry import RULES, register_rule
from slimc.ir.nodes import Shape
from slimc.ir.ops import elementwise, movement


def _replace_axis(sizes: Shape, axis: int, *new: int) -> Shape:
    axis %= len(sizes)
    return (*sizes[:axis], *new, *sizes[axis + 1 :])


@register_rule(
    "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as", "_unsafe_view"
)
def _convert_reshape(converter: Converter, x: Value, *_: Any) -> Value | None:
    return converter.emit_reshape(x, converter.sizes) if converter.sizes.count(-1) == 1 else None


@register_rule("permute")
def convert_permute(converter: Converter, x: Any, order: Sequence[int]) -> Any:
    return converter.emit_permute(x, tuple(axis % len(x.sizes) for axis in order))


@register_rule("transpose", "swapaxes", "swapdims", "t", "mT")
def convert_transpose(converter: Converter, x: Operand, first: int = -2, second: int = -1) -> Operand:
    order = list(range(len(x.sizes)))
    if len(order) > 1:
        order[first], order[second] = order[second], order[first]
    return convert_permute(converter, x, order)


@register_rule("movedim", "moveaxis")
def _convert_movedim(converter: Converter, x: Value, *axes: Any) -> Value:
    return convert_permute(converter, x, torch.empty(*range(len(x.sizes)), device="meta").movedim(*axes).shape)


@register_rule("slice")
def _convert_slice(converter: Converter, x: Any, axis: int, start: Any, stop: Any, step: int = 1) -> Any:
    axis %= len(x.sizes)
    if (size := x.sizes[axis]) < 0:
        return x if not start and step == 1 and (stop is None or stop == 2**63 - 1) else None
    start, stop, _ = slice(start, stop).indices(size)
    if (start, stop, step) == (0, size, 1) or start >= stop:
        return x if start < stop else None
    sizes = _replace_axis(x.sizes, axis, len(range(start, stop, step)))
    if isinstance(x, Constant):
        return replace(x, tensor=movement.narrow(x.tensor, axis=axis, start=start, stop=stop, step=step), sizes=sizes)
    return converter.emit_call(
        movement.narrow, x, output_sizes=sizes, axis=axis, start=start, stop=stop if stop < size else None, step=step
    )


@register_rule("select")
def _convert_select(converter: Converter, x: Value, axis: int, index: int) -> Value | None:
    if x.sizes[axis] < 0 or (part := _convert_slice(converter, x, axis, index, index + 1 or None)) is None:
        return None
    return converter.emit_reshape(part, _replace_axis(x.sizes, axis))


@register_rule("split", "split_with_sizes", "chunk", "tensor_split")
def _convert_split(converter: Converter, x: Value, _: Any, axis: int) -> list[Value | None] | None:
    if x.sizes[axis] < 0:
        return None
    lengths = [int(part.shape[axis]) for part in converter.current_node.meta["val"]]
    parts = [_convert_slice(converter, x, axis, sum(lengths[:i]), sum(lengths[: i + 1])) for i in range(len(lengths))]
    return parts if all(parts) else None


RULES["narrow"] = lambda converter, x, axis, start, length: _convert_slice(
    converter, x, axis, start, start + length or None
)
RULES["unbind"] = lambda converter, x, axis: [_convert_select(converter, x, axis, i) for i in range(x.sizes[axis])]


@register_rule("glu")
def _convert_glu(converter: Converter, x: Value, axis: int) -> Value | None:
    if (half := converter.sizes[axis]) < 0:
        return None
    return converter.emit_call(
        elementwise.mul,
        _convert_slice(converter, x, axis, 0, half),
        converter.emit_call(elementwise.sigmoid, _convert_slice(converter, x, axis, half, None)),
    )


@register_rule("cat", "concat", "concatenate")
def _convert_concat(converter: Converter, parts: Sequence[Operand], axis: int) -> Operand:
    axis %= len(converter.sizes)
    if axis and not converter.dynamic_batch:  # with a static batch size, assume a leading 1 is the batch axis
        parts = [replace(p, sizes=(-1, *p.sizes[1:])) if p.sizes[0] == 1 else p for p in parts]
    return (
        parts[0]
        if len(parts) == 1
        else converter.emit_call(movement.concat, *map(converter.expand_batch, parts), axis=axis)
    )


@register_rule("stack")
def _convert_stack(converter: Converter, parts: Sequence[Any], axis: int) -> Operand | None:
    return _convert_concat(
        converter, [converter.emit_reshape(part, _replace_axis(converter.sizes, axis, 1)) for part in parts], axis
    )


@register_rule("copy")
def _convert_copy(converter: Converter, _: Operand, source: Operand, *rest: Any) -> Operand | None:
    return source if source.sizes == converter.sizes else None


@register_rule("slice_scatter")
def _convert_slice_scatter(
    converter: Converter, x: Operand, new: Operand, axis: int, start: Any, stop: Any, step: int
) -> Any:
    """Convert the functionalized form of `x[..., start:stop] = new`."""
    if new.sizes == x.sizes:
        return new
    if x.sizes[axis] < 0 or step != 1:
        return None
    start, stop, _ = slice(start, stop).indices(x.sizes[axis])
    return _convert_concat(
        converter,
        list(
            filter(
                None,
                [_convert_slice(converter, x, axis, 0, start), new, _convert_slice(converter, x, axis, stop, None)],
            )
        ),
        axis,
    )


@register_rule("select_scatter")
def _convert_select_scatter(converter: Converter, x: Operand, new: Operand, axis: int, index: int) -> Any:
    if x.sizes[axis] < 0:
        return None
    return _convert_slice_scatter(
        converter, x, converter.emit_reshape(new, _replace_axis(x.sizes, axis, 1)), axis, index, index + 1 or None, 1
    )


@register_rule("pad")
def convert_pad(
    converter: Converter, x: Any, amounts: Sequence[int], mode: str = "constant", value: Any = None
) -> Value | None:
    pads = [(0, 0)] * (len(x.sizes) - len(amounts) // 2) + list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    if any(size < 0 and any(pair) for size, pair in zip(x.sizes, pads, strict=True)):
        return None
    if min(amounts) < 0 and mode != "constant":
        return None
    for axis, (before, after) in enumerate(pads):
        if mode == "circular" and (before or after):
            x = emit_gather(converter, x, axis, torch.arange(-before, x.sizes[axis] + after) % x.sizes[axis])
        elif min(before, after) < 0:
            x = _convert_slice(converter, x, axis, max(-before, 0), min(after, 0) or None)
            pads[axis] = max(before, 0), max(after, 0)
    if mode == "circular" or max(amounts) <= 0:
        return x
    sizes = tuple(size + sum(pair) for size, pair in zip(x.sizes, pads, strict=True))
    return converter.emit_call(
        movement.pad, x, output_sizes=sizes, pads=tuple(pads), mode=mode, value=float(value or 0)
    )


RULES["constant_pad_nd"] = lambda converter, x, amounts, value: convert_pad(converter, x, amounts, value=value)


def emit_gather(converter: Converter, x: Value, axis: int, indices: Tensor) -> Value:
    sizes = _replace_axis(x.sizes, axis, len(indices))
    return converter.emit_call(
        movement.take, x, output_sizes=sizes, axis=axis % len(x.sizes), indices=tuple(indices.tolist())
    )


def _reindex_axes(
    converter: Converter, x: Value, axes: Sequence[int], order: Callable[[int, Tensor], Tensor]
) -> Value | None:
    """Gather `order(i, arange(size))` along `axes[i]`. Multi-dimensional indices replace that axis with theirs."""
    if not axes or any(x.sizes[axis] < 0 for axis in axes):
        return None
    for i, axis in enumerate(axes):
        indices = order(i, torch.arange(x.sizes[axis]))
        x = converter.emit_reshape(
            emit_gather(converter, x, axis, indices.flatten()), _replace_axis(x.sizes, axis, *indices.shape)
        )
    return x


@register_rule("index_select")
def _convert_index_select(converter: Converter, x: Value, axis: int, index: Constant) -> Value | None:
    return _reindex_axes(converter, x, [axis], lambda _, positions: positions[index.tensor]) if index.sizes else None


@register_rule("index")
def _convert_index(converter: Converter, x: Value, indices: Sequence[Constant | None]) -> Value | None:
    indexed_axes = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    return (
        _convert_index_select(converter, x, *indexed_axes[0])
        if len(indexed_axes) == 1 and indexed_axes[0][1].tensor.dtype != torch.bool
        else None
    )


@register_rule("repeat", "tile")
def _convert_repeat(converter: Converter, x: Value, counts: Sequence[Any]) -> Value | None:
    if len(converter.sizes) != len(x.sizes) or not all(isinstance(count, int) for count in counts):
        return None
    axes = [axis for axis in range(-len(counts), 0) if counts[axis] > 1]
    return _reindex_axes(converter, x, axes, lambda i, positions: positions.repeat(counts[axes[i]])) if axes else x


@register_rule("repeat_interleave")
def _convert_repeat_interleave(converter: Converter, x: Value, count: Any, axis: int | None, *_: Any) -> Value | None:
    if not isinstance(count, int) or axis is None:
        return None
    if x.sizes[axis] < 0:  # batch axis: repeat each sample, as in window attention
        after = axis % len(x.sizes) + 1
        single = converter.emit_reshape(x, (*x.sizes[:after], 1, *x.sizes[after:]))
        counts = tuple(count if a == after else 1 for a in range(len(single.sizes)))
        copies = converter.emit_call(
            movement.expand, single, output_sizes=(*x.sizes[:after], count, *x.sizes[after:]), sizes=counts
        )
        return converter.emit_reshape(copies, converter.sizes)
    return _reindex_axes(converter, x, [axis], lambda _, positions: positions.repeat_interleave(count))


@register_rule("unfold")
def _convert_unfold(converter: Converter, x: Value, axis: int, size: int, step: int) -> Value | None:
    windows = _reindex_axes(converter, x, [axis], lambda _, positions: positions.unfold(0, size, step))
    return windows and _convert_movedim(converter, windows, axis % len(x.sizes) + 1, -1)


@register_rule("im2col")
def _convert_im2col(
    converter: Converter, x: Value, kernel: Any, dilation: Any, padding: Any, stride: Any
) -> Value | None:
    def get_kernel_indices(i: int, positions: Tensor) -> Tensor:
        return positions.unfold(0, dilation[i] * (kernel[i] - 1) + 1, stride[i])[:, :: dilation[i]].T

    padded = convert_pad(converter, x, [padding[1], padding[1], padding[0], padding[0]]) if len(x.sizes) == 4 else None
    windows = padded and _reindex_axes(converter, padded, [-2, -1], get_kernel_indices)
    return windows and converter.emit_reshape(convert_permute(converter, windows, (0, 1, 2, 4, 3, 5)), converter.sizes)


RULES |= {
    "roll": lambda converter, x, shifts, axes: _reindex_axes(
        converter, x, axes, lambda i, index: index.roll(shifts[i])
    ),
    "flip": lambda converter, x, axes: _reindex_axes(converter, x, axes, lambda _, index: index.flip(0)),
    "channel_shuffle": lambda converter, x, groups: _reindex_axes(
        converter, x, [1], lambda _, index: index.view(groups, -1).T.flatten()
    ),
    "pixel_shuffle": lambda converter, x, factor: converter.emit_call(movement.pixel_shuffle, x, factor=factor),
}


@register_rule("pixel_unshuffle")
def _convert_pixel_unshuffle(converter: Converter, x: Value, factor: int) -> Value | None:
    blocks = converter.emit_call(movement.space_to_depth, x, factor=factor)
    return _reindex_axes(converter, blocks, [1], lambda _, index: index.view(factor**2, -1).T.flatten())


@register_rule("expand", "expand_as", "broadcast_to")
def _convert_expand(converter: Converter, x: Value, *_: Any) -> Value | None:
    x = converter.emit_reshape(x, (1,) * (len(converter.sizes) - len(x.sizes)) + x.sizes)
    sizes = tuple(1 if old == new else new for old, new in zip(x.sizes, converter.sizes, strict=True))
    return None if -1 in sizes else x if max(sizes) == 1 else converter.emit_call(movement.expand, x, sizes=sizes)
