"""Data movement operators: they rearrange elements without arithmetic."""

import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from slimc.ir.channel_propagation import Axes, ChannelPropagator, Labels
from slimc.ir.nodes import Shape, find_reachable_nodes, get_first_input, get_kwarg, get_module, get_operands, get_shape
from slimc.ir.ops.reductions import matmul
from slimc.ir.ops.registry import Builder, Precision, WidthFunction, register_operator


def match_reshape_axes(before: Shape, after: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the (input axes, output axes) that a reshape maps to each other, ignoring axes of size 1."""
    old, new = ([axis for axis, size in enumerate(sizes) if size > 1] for sizes in (before, after))
    while old:
        input_axes, output_axes = [old.pop(0)], [new.pop(0)]
        while excess := math.prod(before[a] for a in input_axes) - math.prod(after[a] for a in output_axes):
            (output_axes if excess > 0 else input_axes).append((new if excess > 0 else old).pop(0))
        yield input_axes, output_axes


def _select_prunable_axis(node: Node, label_array: Labels) -> int:
    """Return the one axis of `label_array` that stays prunable when a reshape splits channels across axes."""
    for axis in range(label_array.ndim):
        slices = np.moveaxis(label_array, axis, 0).reshape(label_array.shape[axis], -1)
        if (slices == slices[:, :1]).all():
            return axis
    descendants = find_reachable_nodes(
        node.users, lambda n: n.users, stop=lambda n: get_module(n) is not None or n.target is matmul
    )
    selects_single_index = any(n.target is narrow and get_shape(n)[get_kwarg(n, "axis")] == 1 for n in descendants)
    if any(n.target is matmul for n in descendants) and (label_array.ndim > 2 or not selects_single_index):
        return label_array.ndim - 2  # attention: (..., heads, head size), unless the shape is (qkv, channels)
    return int(np.argmax(label_array.shape))


def _propagate_reshape(propagator: ChannelPropagator, node: Node) -> Axes:
    x = get_first_input(node)
    before, after, old = get_shape(x), get_shape(node), propagator.get_axes(x)
    new: Axes = [None] * len(after)
    for axis in range(len(before)):
        if before[axis] == 1:
            propagator.lock_labels(old[axis], node, "a single channel")
    for input_axes, output_axes in match_reshape_axes(before, after):
        tracked = sorted((axis for axis in input_axes if old[axis] is not None), key=lambda axis: -before[axis])
        for axis in tracked[1:]:
            propagator.lock_labels(old[axis], node, "merged with another axis of channels")
        if tracked:
            spread = propagator.get_labels(x, tracked[0]).reshape(
                [-1 if axis == tracked[0] else 1 for axis in input_axes]
            )
            label_array = np.broadcast_to(spread, [before[a] for a in input_axes]).reshape(
                [after[a] for a in output_axes]
            )
            axis = _select_prunable_axis(node, label_array)
            new[output_axes[axis]] = propagator.tie_slices(label_array, axis)
    return new


def _resize_reshape(node: Node, get_new_width: WidthFunction) -> None:
    sizes = get_kwarg(node, "sizes")
    node.update_kwarg("sizes", tuple(-1 if size < 0 else get_new_width(node, axis) for axis, size in enumerate(sizes)))


@register_operator(
    _propagate_reshape,
    lambda b, node: b.emit_op("Reshape", b.get_input(get_first_input(node)), b.emit_ints(get_kwarg(node, "sizes"))),
    Precision.PASS_THROUGH,
    _resize_reshape,
)
def reshape(x: Tensor, *, sizes: Shape) -> Tensor:
    """Reshape to `sizes`, in which only the axis that contains the batch is -1."""
    return x.reshape(sizes)


@register_operator(
    lambda propagator, node: [propagator.get_axes(get_first_input(node))[axis] for axis in get_kwarg(node, "order")],
    lambda b, node: b.emit_op("Transpose", b.get_input(get_first_input(node)), perm=get_kwarg(node, "order")),
    Precision.PASS_THROUGH,
)
def permute(x: Tensor, *, order: tuple[int, ...]) -> Tensor:
    return x.permute(order)


def _propagate_narrow(propagator: ChannelPropagator, node: Node) -> Axes:
    axes, axis = propagator.get_axes(get_first_input(node)), get_kwarg(node, "axis")
    if (labels := axes[axis]) is not None:
        if get_kwarg(node, "step") > 1:
            propagator.lock_labels(labels, node, "sliced with a stride")
        axes[axis] = labels[get_kwarg(node, "start") : get_kwarg(node, "stop") : get_kwarg(node, "step")]
    return axes


def _resize_narrow(node: Node, get_new_width: WidthFunction) -> None:
    for bound in ("start", "stop"):
        if get_kwarg(node, bound) is not None:
            node.update_kwarg(
                bound, get_new_width(get_first_input(node), get_kwarg(node, "axis"), get_kwarg(node, bound))
            )


def _lower_narrow(b: Builder, node: Node) -> str:
    bounds = (
        get_kwarg(node, "start"),
        get_kwarg(node, "stop") or 2**62,
        get_kwarg(node, "axis"),
        get_kwarg(node, "step"),
    )
    return b.emit_op("Slice", b.get_input(get_first_input(node)), *(b.emit_ints([bound]) for bound in bounds))


@register_operator(_propagate_narrow, _lower_narrow, Precision.PASS_THROUGH, _resize_narrow)
def narrow(x: Tensor, *, axis: int, start: int, stop: int | None, step: int) -> Tensor:
    """Slice `axis`; `stop=None` is its end. A split is represented as one `narrow` per part."""
    return x[(slice(None),) * axis + (slice(start, stop, step),)]


def _propagate_concat(propagator: ChannelPropagator, node: Node) -> Axes:
    parts, concat_axis = get_operands(node), get_kwarg(node, "axis")
    axes = [
        None
        if axis == concat_axis
        else propagator.tie_labels(node, *(propagator.get_axes(part)[axis] for part in parts))
        for axis in range(len(get_shape(node)))
    ]
    if any(propagator.get_axes(part)[concat_axis] is not None for part in parts):
        axes[concat_axis] = np.concatenate([propagator.get_labels(part, concat_axis) for part in parts])
    return axes


@register_operator(
    _propagate_concat,
    lambda b, node: b.emit_op("Concat", *map(b.get_input, node.args), axis=get_kwarg(node, "axis")),
    Precision.INTEGER_IF_QUANTIZED,
)
def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


def _propagate_pad(propagator: ChannelPropagator, node: Node) -> Axes:
    axes = propagator.get_axes(get_first_input(node))
    for axis, (before, after) in enumerate(get_kwarg(node, "pads")):
        if (labels := axes[axis]) is not None and (before or after):
            axes[axis] = np.concatenate([propagator.allocate_labels(before), labels, propagator.allocate_labels(after)])
            if get_kwarg(node, "mode") != "constant":
                propagator.lock_labels(axes[axis], node, "padded with copies of its neighbours")
    return axes


def _resize_pad(node: Node, get_new_width: WidthFunction) -> None:
    pads = []
    for axis, (before, after) in enumerate(get_kwarg(node, "pads")):
        pads.append(
            (
                get_new_width(node, axis, before),
                get_new_width(node, axis) - get_new_width(node, axis, get_shape(node)[axis] - after),
            )
        )
    node.update_kwarg("pads", tuple(pads))


def _lower_pad(b: Builder, node: Node) -> str:
    before, after = zip(*get_kwarg(node, "pads"), strict=True)
    mode = get_kwarg(node, "mode").replace("replicate", "edge")
    return b.emit_op(
        "Pad",
        b.get_input(get_first_input(node)),
        b.emit_ints([*before, *after]),
        b.emit_level(get_kwarg(node, "value")),
        mode=mode,
    )


@register_operator(_propagate_pad, _lower_pad, Precision.PASS_THROUGH, _resize_pad)
def pad(x: Tensor, *, pads: tuple[tuple[int, int], ...], mode: str, value: float) -> Tensor:
    """Pad `x`. `pads` has one (before, after) pair per axis."""
    amounts = [amount for pair in reversed(pads) for amount in pair]
    return F.pad(x, amounts, value=value) if mode == "constant" else F.pad(x, amounts[: 2 * (x.dim() - 2)], mode)


def get_zero_padding(node: Node) -> tuple[int, int, int, int] | None:
    """Return (top, left, bottom, right) if `node` is spatial zero padding that a convolution can absorb, else None."""
    if node.target is not pad or (get_kwarg(node, "mode"), get_kwarg(node, "value")) != ("constant", 0):
        return None
    batch, channels, (top, bottom), (left, right) = get_kwarg(node, "pads")
    return None if any((*batch, *channels)) else (top, left, bottom, right)


def _propagate_take(propagator: ChannelPropagator, node: Node) -> Axes:
    axes, axis = propagator.get_axes(get_first_input(node)), get_kwarg(node, "axis")
    if (labels := axes[axis]) is not None:
        axes[axis] = labels[list(get_kwarg(node, "indices"))]
    return axes


def _resize_take(node: Node, get_new_width: WidthFunction) -> None:
    x, axis = get_first_input(node), get_kwarg(node, "axis")
    spans = (
        range(get_new_width(x, axis, index), get_new_width(x, axis, index + 1)) for index in get_kwarg(node, "indices")
    )
    node.update_kwarg("indices", tuple(index for span in spans for index in span))


def _lower_take(b: Builder, node: Node) -> str:
    return b.emit_op(
        "Gather",
        b.get_input(get_first_input(node)),
        b.emit_ints(get_kwarg(node, "indices")),
        axis=get_kwarg(node, "axis"),
    )


@register_operator(_propagate_take, _lower_take, Precision.PASS_THROUGH, _resize_take)
def take(x: Tensor, *, axis: int, indices: tuple[int, ...]) -> Tensor:
    """Select `indices` along `axis`, as in a channel shuffle, roll or flip."""
    return x.index_select(axis, torch.tensor(indices, device=x.device))


def _propagate_expand(propagator: ChannelPropagator, node: Node) -> Axes:
    x = get_first_input(node)
    axes = propagator.get_axes(x)
    for axis, (old, new) in enumerate(zip(get_shape(x), get_shape(node), strict=True)):
        if old != new:
            propagator.lock_labels(axes[axis], node, "a single channel")
            axes[axis] = propagator.allocate_labels(new)
    return axes


def _resize_expand(node: Node, get_new_width: WidthFunction) -> None:
    node.update_kwarg(
        "sizes", tuple(1 if size == 1 else get_new_width(node, a) for a, size in enumerate(get_kwarg(node, "sizes")))
    )


@register_operator(
    _propagate_expand,
    lambda b, node: b.emit_op("Expand", b.get_input(get_first_input(node)), b.emit_ints(get_kwarg(node, "sizes"))),
    Precision.PASS_THROUGH,
    _resize_expand,
)
def expand(x: Tensor, *, sizes: Shape) -> Tensor:
    """Broadcast `x` to `sizes`, in which 1 marks an unchanged axis."""
    return x.expand([-1 if size == 1 else size for size in sizes])


def _lower_batched(b: Builder, node: Node) -> str:
    x, like = get_operands(node)
    return b.emit_op("Expand", b.get_input(x), b.emit_shape(b.get_stored(like), [1] * len(get_shape(node))))


@register_operator(
    lambda propagator, node: propagator.get_axes(get_first_input(node)), _lower_batched, Precision.PASS_THROUGH
)
def batched(x: Tensor, like: Tensor) -> Tensor:
    """Repeat a constant, such as a class token, for each sample of `like`."""
    return x.expand(like.shape[0], *x.shape[1:])


def _propagate_pixel_shuffle(propagator: ChannelPropagator, node: Node) -> Axes:
    axes = propagator.lock_other_axes(node, get_first_input(node), 1)
    if (labels := axes[1]) is not None:
        axes[1] = propagator.tie_slices(labels.reshape(get_shape(node)[1], -1), 0)
    return axes


def _lower_as_transpose(b: Builder, node: Node, split: Shape, order: Shape) -> str:
    blocks = b.emit_op(
        "Transpose", b.emit_op("Reshape", b.get_input(get_first_input(node)), b.emit_ints([-1, *split])), perm=order
    )
    return b.emit_op("Reshape", blocks, b.emit_ints([-1, *get_shape(node)[1:]]))


def _lower_pixel_shuffle(b: Builder, node: Node) -> str:
    factor, sides = get_kwarg(node, "factor"), get_shape(get_first_input(node))[2:]
    if b.on_codes and b.older_runtime:  # older versions implement DepthToSpace only for float
        return _lower_as_transpose(b, node, (get_shape(node)[1], factor, factor, *sides), (0, 1, 4, 2, 5, 3))
    return b.emit_op("DepthToSpace", b.get_input(get_first_input(node)), blocksize=factor, mode="CRD")


@register_operator(_propagate_pixel_shuffle, _lower_pixel_shuffle, Precision.PASS_THROUGH)
def pixel_shuffle(x: Tensor, *, factor: int) -> Tensor:
    return F.pixel_shuffle(x, factor)


def _propagate_space_to_depth(propagator: ChannelPropagator, node: Node) -> Axes:
    axes = propagator.lock_other_axes(node, get_first_input(node), 1)
    if (labels := axes[1]) is not None:
        axes[1] = np.tile(labels, get_kwarg(node, "factor") ** 2)
    return axes


def _lower_space_to_depth(b: Builder, node: Node) -> str:
    factor, (height, width) = get_kwarg(node, "factor"), get_shape(node)[2:]
    if b.on_codes:  # only recent onnxruntime versions implement SpaceToDepth for 8-bit data
        return _lower_as_transpose(
            b, node, (get_shape(get_first_input(node))[1], height, factor, width, factor), (0, 3, 5, 1, 2, 4)
        )
    return b.emit_op("SpaceToDepth", b.get_input(get_first_input(node)), blocksize=factor)


@register_operator(_propagate_space_to_depth, _lower_space_to_depth, Precision.PASS_THROUGH)
def space_to_depth(x: Tensor, *, factor: int) -> Tensor:
    """Move spatial blocks into channels, in ONNX order: (block row, block column, input channel)."""
    return F.pixel_unshuffle(x, factor).unflatten(1, (-1, factor**2)).transpose(1, 2).flatten(1, 2)
