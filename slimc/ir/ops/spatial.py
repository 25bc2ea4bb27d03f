"""Pooling and resizing of NCHW feature maps."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from slimc.ir.channel_propagation import Axes, ChannelPropagator
from slimc.ir.nodes import find_reachable_nodes, get_first_input, get_kwarg, get_module, get_shape
from slimc.ir.ops.registry import Builder, Precision, as_onnx, register_operator

type Pair = tuple[int, int]
_MIN_GATHER_CHANNELS = 16
_BAND_ROWS = 16


def _propagate_channelwise(propagator: ChannelPropagator, node: Node) -> Axes:
    return propagator.lock_other_axes(node, get_first_input(node), 0, 1)


def _get_window_attributes(node: Node) -> dict[str, object]:
    padding = get_kwarg(node, "padding")
    return {
        "kernel_shape": get_kwarg(node, "kernel"),
        "strides": get_kwarg(node, "stride"),
        "pads": [*padding, *padding],
    }


def needs_ceil_mode(node: Node) -> bool:
    """Return whether `ceil_mode` gives the pooling `node` a window that extends beyond its padding."""
    kernels, strides, pads = (get_kwarg(node, name) for name in ("kernel", "stride", "padding"))
    sides = zip(get_shape(get_first_input(node))[2:], get_shape(node)[2:], kernels, strides, pads, strict=True)
    return any((out - 1) * stride + kernel > size + 2 * pad for size, out, kernel, stride, pad in sides)


@register_operator(
    _propagate_channelwise,
    lambda b, node: b.emit_op(
        "MaxPool",
        b.get_input(get_first_input(node)),
        **_get_window_attributes(node),
        ceil_mode=int(needs_ceil_mode(node)),
    ),
    Precision.PASS_THROUGH,
)
def max_pool(x: Tensor, *, kernel: Pair, stride: Pair, padding: Pair, ceil: bool) -> Tensor:
    return F.max_pool2d(x, kernel, stride, padding, ceil_mode=ceil)


def _lower_avg_pool(b: Builder, node: Node) -> str:
    counts_padding = get_kwarg(node, "count_padding") and any(get_kwarg(node, "padding"))
    modes = {"ceil_mode": int(needs_ceil_mode(node)), "count_include_pad": int(counts_padding)}
    return b.emit_op("AveragePool", b.get_input(get_first_input(node)), **_get_window_attributes(node), **modes)


@register_operator(_propagate_channelwise, _lower_avg_pool, Precision.INTEGER_IF_QUANTIZED)
def avg_pool(x: Tensor, *, kernel: Pair, stride: Pair, padding: Pair, ceil: bool, count_padding: bool) -> Tensor:
    """Capture never combines `ceil` with `count_padding`: onnxruntime's integer kernel computes that incorrectly."""
    return F.avg_pool2d(x, kernel, stride, padding, ceil, count_padding)


@register_operator(_propagate_channelwise, as_onnx("GlobalAveragePool"), Precision.INTEGER_IF_QUANTIZED)
def global_pool(x: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(x, 1)


def _lower_adaptive_pool(b: Builder, node: Node) -> str:
    """Lower to one averaging MatMul per spatial axis, because ONNX has no operator for uneven windows."""
    rows, columns = (
        F.adaptive_avg_pool1d(torch.eye(size), out)
        for size, out in zip(get_shape(get_first_input(node))[2:], get_shape(node)[2:], strict=True)
    )
    return b.emit_op(
        "MatMul", b.emit_tensor(rows.T), b.emit_op("MatMul", b.get_input(get_first_input(node)), b.emit_tensor(columns))
    )


@register_operator(_propagate_channelwise, _lower_adaptive_pool)
def adaptive_pool(x: Tensor, *, size: Pair) -> Tensor:
    return F.adaptive_avg_pool2d(x, size)


def _lower_resize(b: Builder, node: Node, **attributes: str) -> str:
    x = b.get_input(get_first_input(node))
    return b.emit_op("Resize", x, "", "", b.emit_shape(x, get_shape(node)), **attributes)


def can_gather_pixels(node: Node) -> bool:
    """Return whether the nearest resize `node` has enough channels to benefit from a per-pixel Gather."""
    return get_shape(node)[1] >= _MIN_GATHER_CHANNELS


def _compute_onnx_nearest_indices(old_size: int, new_size: int) -> Tensor:
    """Return the source index that onnxruntime's nearest Resize reads for each output index.

    onnxruntime divides by the scale and PyTorch multiplies by its inverse, so they can round differently.
    """
    return (torch.arange(new_size) / torch.full((new_size,), new_size / old_size)).long()


def _lower_nearest(b: Builder, node: Node) -> str:
    _, channels, height, width = get_shape(get_first_input(node))
    source_indices = resize_nearest(
        torch.arange(float(height * width)).view(1, 1, height, width), size=get_kwarg(node, "size")
    )
    if not (b.on_codes and b.forms.get("upsample") == "gather" and can_gather_pixels(node)):
        rows, columns = source_indices[0, 0, :, 0].long() // width, source_indices[0, 0, 0].long()
        if rows.equal(_compute_onnx_nearest_indices(height, len(rows))) and columns.equal(
            _compute_onnx_nearest_indices(width, len(columns))
        ):
            rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return _lower_resize(b, node, mode="nearest", **rule)
        gathered_rows = b.emit_op("Gather", b.get_input(get_first_input(node)), b.emit_ints(rows.tolist()), axis=2)
        return b.emit_op("Gather", gathered_rows, b.emit_ints(columns.tolist()), axis=3)
    # In NHWC, onnxruntime's Resize copies one element at a time. These two transposes cancel against its own.
    pixels = b.emit_op("Transpose", b.get_input(get_first_input(node)), perm=(0, 2, 3, 1))
    pixels = b.emit_op("Reshape", pixels, b.emit_ints([-1, height * width, channels]))
    return b.emit_op(
        "Transpose",
        b.emit_op("Gather", pixels, b.emit_ints(source_indices[0, 0].long().tolist()), axis=1),
        perm=(0, 3, 1, 2),
    )


@register_operator(_propagate_channelwise, _lower_nearest, Precision.PASS_THROUGH)
def resize_nearest(x: Tensor, *, size: Pair) -> Tensor:
    return F.interpolate(x, size)


def is_output_upsampling(node: Node) -> bool:
    """Return whether the resize `node` upsamples after the last layer, as in a segmentation model."""
    descendants = find_reachable_nodes([node], lambda n: n.users)
    return math.prod(get_shape(node)) > math.prod(get_shape(get_first_input(node))) and all(
        get_module(n) is None for n in descendants
    )


def _lower_banded_resize(b: Builder, node: Node, x: str, axis: int, columns: int) -> str:
    """Resize the rows of matrices with `columns` columns, using one small MatMul per band of output rows."""
    old_size, new_size = get_shape(get_first_input(node))[axis], get_shape(node)[axis]
    weights = resize(torch.eye(old_size)[None, None], **{**node.kwargs, "size": (new_size, old_size)})[0, 0]  # type: ignore[arg-type]
    bands = torch.stack(F.pad(weights, (0, 0, 0, -new_size % _BAND_ROWS)).split(_BAND_ROWS))
    used = bands.ne(0).any(1)
    rows = used.byte().argsort(dim=1, descending=True, stable=True)[:, : int(used.sum(1).max())]
    band_inputs = b.emit_op(
        "Gather", b.emit_op("Reshape", x, b.emit_ints([-1, old_size, columns])), b.emit_ints(rows.tolist()), axis=1
    )
    x = b.emit_op("MatMul", b.emit_tensor(bands.take_along_dim(rows[:, None], 2)), band_inputs)
    x = b.emit_op("Reshape", x, b.emit_ints([-1, len(bands) * _BAND_ROWS, columns]))
    return (
        b.emit_op("Slice", x, b.emit_ints([0]), b.emit_ints([new_size]), b.emit_ints([1]))
        if new_size % _BAND_ROWS
        else x
    )


def _lower_interpolation(b: Builder, node: Node) -> str:
    if b.forms.get("interpolate") != "bands" or not is_output_upsampling(node):
        corners = "align_corners" if get_kwarg(node, "align_corners") else "half_pixel"
        mode = get_kwarg(node, "mode").removeprefix("bi")
        return _lower_resize(b, node, mode=mode, coordinate_transformation_mode=corners)
    # Resize the width first, while the feature map is small and cheap to transpose.
    _, channels, height, _ = get_shape(get_first_input(node))
    x = _lower_banded_resize(
        b, node, b.emit_op("Transpose", b.get_input(get_first_input(node)), perm=(0, 3, 1, 2)), 3, channels * height
    )
    x = _lower_banded_resize(b, node, b.emit_op("Transpose", x, perm=(0, 2, 1)), 2, get_shape(node)[3])
    return b.emit_op("Reshape", x, b.emit_ints([-1, *get_shape(node)[1:]]))


@register_operator(_propagate_channelwise, _lower_interpolation)
def resize(x: Tensor, *, size: Pair, mode: str, align_corners: bool) -> Tensor:
    return x if x.shape[2:] == size else F.interpolate(x, size, mode=mode, align_corners=align_corners)
