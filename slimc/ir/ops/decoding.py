"""Operators that decode a detector's feature maps into boxes and per-anchor rows.

Anchors are derived from the feature map size, so decoding stays correct at a lower resolution. Boxes are always
computed in float32, because the spacing of bfloat16 values is 2 pixels from 256 upward.
"""

import torch
from torch import Tensor
from torch.fx import Node

from slimc.ir.channel_propagation import Axes, ChannelPropagator
from slimc.ir.nodes import get_first_input, get_kwarg, get_shape
from slimc.ir.ops.registry import Builder, register_operator

type Extent = tuple[float, float]  # (height, width) in input pixels


def _lock_input_axes(propagator: ChannelPropagator, node: Node) -> Axes:
    propagator.lock_other_axes(node, get_first_input(node), reason="decoded into detections")
    return [None] * len(get_shape(node))


def _compute_cell_centers(x: Tensor, extent: Extent) -> Tensor:
    """Return the (x, y) center of each cell, with shape (height, width, 2), for a feature map that covers `extent`."""
    rows, columns = (
        (torch.arange(cells, device=x.device) + 0.5) * (pixels / cells)
        for cells, pixels in zip(x.shape[2:], extent, strict=True)
    )
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)


def _to_channels_last(b: Builder, node: Node, *sizes: int) -> str:
    """Transpose to NHWC and reshape. onnxruntime cancels this transpose against that of its NHWC integer kernels."""
    return b.emit_op(
        "Reshape",
        b.emit_op("Transpose", b.get_input(get_first_input(node)), perm=(0, 2, 3, 1)),
        b.emit_ints([-1, *sizes]),
    )


def _to_channels_first(b: Builder, node: Node, value: str) -> str:
    _, channels, *sides = get_shape(node)
    return b.emit_op("Transpose", b.emit_op("Reshape", value, b.emit_ints([-1, *sides, channels])), perm=(0, 3, 1, 2))


def _convert_distances_to_boxes(distances: Tensor, x: Tensor, extent: Extent) -> Tensor:
    """Convert (left, top, right, bottom) `distances` in cells to (offset from cell center, size) in pixels."""
    stride = distances.new_tensor([extent[1] / x.shape[3], extent[0] / x.shape[2]])
    before, after = distances.chunk(2, -1)
    return torch.cat([(after - before) * (stride / 2), (after + before) * stride], -1)


def _lower_distance_boxes(b: Builder, node: Node) -> str:
    x, extent = torch.empty(get_shape(get_first_input(node))), get_kwarg(node, "extent")
    bins, cells = x.shape[1] // 4, x[0, 0].numel()
    if bins > 1:
        probabilities = b.emit_op("Softmax", _to_channels_last(b, node, bins), axis=1)
        values = b.emit_op("Reshape", probabilities, b.emit_ints([-1, cells, 4 * bins]))
    else:
        values = _to_channels_last(b, node, cells, 4)
    # The computation after the softmax is affine, so it is one MatMul and one Add.
    distances = torch.kron(torch.eye(4), torch.arange(float(bins))[:, None]) if bins > 1 else torch.eye(4)
    offsets = b.emit_op("MatMul", values, b.emit_tensor(_convert_distances_to_boxes(distances, x, extent)))
    centers = torch.nn.functional.pad(_compute_cell_centers(x, extent).flatten(0, 1), (0, 2))
    return _to_channels_first(b, node, b.emit_op("Add", offsets, b.emit_tensor(centers)))


@register_operator(_lock_input_axes, _lower_distance_boxes)
def distance_boxes(x: Tensor, *, extent: Extent) -> Tensor:
    """Decode YOLO boxes to (center x, center y, width, height).

    Each cell of `x` contains the distances to the four box edges, or logits over integer distances.
    """
    values = x.float().movedim(1, -1).unflatten(-1, (4, -1))
    if (bins := values.shape[-1]) > 1:
        values = values.softmax(-1) * torch.arange(bins, device=x.device)
    boxes = _convert_distances_to_boxes(values.sum(-1), x, extent)
    return (boxes + torch.nn.functional.pad(_compute_cell_centers(x, extent), (0, 2))).movedim(-1, 1)


def _generate_anchors(x: Tensor, extent: Extent, sizes: tuple[Extent, ...]) -> tuple[Tensor, Tensor]:
    """Return the centers and sizes of the anchors, each with shape (height, width, anchors, 2) in (x, y) order."""
    centers, sides = _compute_cell_centers(x, extent)[:, :, None], torch.tensor(sizes, device=x.device).flip(1)
    return centers.expand(-1, -1, len(sizes), -1), sides.expand(*x.shape[2:], -1, -1)


def _lower_offset_boxes(b: Builder, node: Node) -> str:
    x, divisors = torch.empty(get_shape(get_first_input(node))), torch.tensor(get_kwarg(node, "divisors"))
    centers, sides = (
        part.flatten(0, 2) for part in _generate_anchors(x, get_kwarg(node, "extent"), get_kwarg(node, "sizes"))
    )
    zeros, identity = torch.zeros_like(sides), torch.eye(2)

    def concat_constant(
        *halves: Tensor,
    ) -> str:  # onnxruntime slices and broadcasts slowly on short axes
        return b.emit_tensor(torch.cat(halves, 1))

    values = b.emit_op(
        "Mul", _to_channels_last(b, node, len(sides), 4), b.emit_tensor((1 / divisors).repeat(len(sides), 1))
    )
    size_factors = b.emit_op("Exp", b.emit_op("Clip", values, "", b.emit_tensor(get_kwarg(node, "most_growth"))))
    parts = b.emit_op(
        "Add",
        b.emit_op("Mul", values, concat_constant(sides, zeros)),
        b.emit_op("Mul", size_factors, concat_constant(zeros, sides)),
    )
    corners = b.emit_op(
        "MatMul", parts, concat_constant(torch.cat([identity, -identity / 2]), torch.cat([identity, identity / 2]))
    )
    corners = b.emit_op("Relu", b.emit_op("Add", corners, concat_constant(centers, centers)))
    limits = sides.new_tensor(get_kwarg(node, "image")).flip(0).expand_as(sides)
    return _to_channels_first(b, node, b.emit_op("Min", corners, concat_constant(limits, limits)))


@register_operator(_lock_input_axes, _lower_offset_boxes)
def offset_boxes(
    x: Tensor,
    *,
    extent: Extent,
    sizes: tuple[Extent, ...],
    divisors: tuple[float, ...],
    most_growth: float,
    image: Extent,
) -> Tensor:
    """Decode SSD boxes to corners, clipped to `image`.

    Each cell of `x` contains an offset and a log size factor per anchor. `most_growth` is the maximum log size factor.
    """
    values = x.float().movedim(1, -1).unflatten(-1, (-1, 4))
    shifts, log_size_factors = (values / values.new_tensor(divisors)).chunk(2, -1)
    centers, sides = _generate_anchors(x, extent, sizes)
    centers, halves = centers + shifts * sides, log_size_factors.clamp(max=most_growth).exp() * (sides / 2)
    corners = torch.cat([centers - halves, centers + halves], -1)
    return corners.clamp(min=0).minimum(values.new_tensor(2 * image[::-1])).flatten(3).movedim(-1, 1)


def _compute_cell_indices(x: Tensor, grid: tuple[int, int]) -> Tensor:
    """Return, for each cell of `grid`, the flat index of the cell of `x` that contains its center."""
    rows, columns = (
        (2 * torch.arange(grid_size, device=x.device) + 1) * map_size // (2 * grid_size)
        for map_size, grid_size in zip(x.shape[2:], grid, strict=True)
    )
    return (rows[:, None] * x.shape[3] + columns).flatten()


def _lower_anchor_rows(b: Builder, node: Node) -> str:
    x, grid = torch.empty(get_shape(get_first_input(node))), get_kwarg(node, "grid")
    rows = _to_channels_last(b, node, x[0, 0].numel(), x.shape[1])
    if x.shape[2:] != grid:
        rows = b.emit_op("Gather", rows, b.emit_ints(_compute_cell_indices(x, grid).tolist()), axis=1)
    return b.emit_op("Reshape", rows, b.emit_ints([-1, *get_shape(node)[1:]]))


@register_operator(_lock_input_axes, _lower_anchor_rows)
def anchor_rows(x: Tensor, *, grid: tuple[int, int], anchors: int) -> Tensor:
    """Return one row for each of the `anchors` in each cell of `grid`.

    A smaller feature map repeats its cells to fill `grid`. The duplicates are identical boxes, so NMS removes them.
    """
    rows = x.float().movedim(1, -1).flatten(1, 2)
    if x.shape[2:] != grid:
        rows = rows.index_select(1, _compute_cell_indices(x, grid))
    return rows.unflatten(2, (anchors, -1)).flatten(1, 2)
