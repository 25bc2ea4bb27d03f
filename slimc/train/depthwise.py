"""Faster gradients for depthwise convolutions on the CPU.

oneDNN has fast depthwise kernels for the input gradient only at stride 1, and for the weight gradient only up to 3x3.
Its other kernels are up to 100 times slower and would take half of a MobileNet's training step, so this module composes
those cases from the fast kernels.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight
from torch.overrides import TorchFunctionMode

_MAX_FAST_KERNEL_SIZE = 3


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
        result = F.conv2d(x, weight, bias, stride, padding, 1, len(weight))
        ctx.save_for_backward(x, weight)
        ctx.stride, ctx.padding = stride, padding
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = (tensor.to(gradient.dtype) for tensor in ctx.saved_tensors)
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        return (
            _compute_input_gradient(x, weight, gradient, ctx.stride, ctx.padding) if needs_input else None,
            _compute_weight_gradient(x, weight, gradient, ctx.stride, ctx.padding) if needs_weight else None,
            gradient.sum((0, 2, 3), dtype=torch.float32) if needs_bias else None,
            None,
            None,
        )


def _compute_input_gradient(x: Tensor, weight: Tensor, gradient: Tensor, stride: int, padding: int) -> Tensor:
    """Convolve the zero-dilated `gradient` with the flipped `weight` at stride 1."""
    kernel_size = weight.shape[2]
    if stride > 1:
        size = (*x.shape[:2], *(length + 2 * padding - kernel_size + 1 for length in x.shape[2:]))
        dilated = torch.empty(size, dtype=x.dtype, memory_format=torch.channels_last).zero_()
        dilated[:, :, ::stride, ::stride] = gradient
        gradient = dilated
    return F.conv2d(gradient, weight.flip(2, 3), None, 1, kernel_size - 1 - padding, 1, len(weight))


def _compute_weight_gradient(x: Tensor, weight: Tensor, gradient: Tensor, stride: int, padding: int) -> Tensor:
    """Compute the gradient of `weight` in 3x3 tiles."""
    channels, kernel_size = len(weight), weight.shape[2]
    if kernel_size <= _MAX_FAST_KERNEL_SIZE:
        return conv2d_weight(x, weight.shape, gradient, stride, padding, 1, channels)
    x, result = F.pad(x, [padding] * 4), torch.empty_like(weight)
    height, width = ((length - 1) * stride + _MAX_FAST_KERNEL_SIZE for length in gradient.shape[2:])
    starts = {
        *range(0, kernel_size - _MAX_FAST_KERNEL_SIZE, _MAX_FAST_KERNEL_SIZE),
        kernel_size - _MAX_FAST_KERNEL_SIZE,
    }
    for top in starts:
        for left in starts:
            window = x[:, :, top : top + height, left : left + width].contiguous(memory_format=torch.channels_last)
            tile = conv2d_weight(
                window, (channels, 1, _MAX_FAST_KERNEL_SIZE, _MAX_FAST_KERNEL_SIZE), gradient, stride, 0, 1, channels
            )
            result[:, :, top : top + _MAX_FAST_KERNEL_SIZE, left : left + _MAX_FAST_KERNEL_SIZE] = tile
    return result


class FastDepthwise(TorchFunctionMode):
    """A mode that routes strided or large-kernel CPU depthwise convolutions through `_Depthwise`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.conv2d and len(args) == 7 and torch.is_grad_enabled():
            x, weight, bias, stride, padding, dilation, groups = args
            filters, depth, kernel_size, kernel_width = weight.shape
            regular = (
                kernel_size == kernel_width > padding[0] == padding[1] and stride[0] == stride[1] and max(dilation) == 1
            )
            slow = stride[0] > 1 or kernel_size > _MAX_FAST_KERNEL_SIZE
            if x.is_cpu and depth == 1 < groups == filters and regular and slow:
                return _Depthwise.apply(x, weight, bias, stride[0], padding[0])
        return func(*args, **(kwargs or {}))
