"""Operators that combine the elements along an axis."""

import torch
from torch import Tensor
from torch.fx import Node

from slimc.ir.channel_propagation import Axes, ChannelPropagator
from slimc.ir.nodes import get_first_input, get_kwarg, get_operands, get_shape
from slimc.ir.ops.registry import OperatorDecorator, Precision, as_onnx, register_operator


def _register_reduction(op_type: str, prunable: bool) -> OperatorDecorator:
    def propagate_channels(propagator: ChannelPropagator, node: Node) -> Axes:
        axes = propagator.get_axes(get_first_input(node))
        for axis in get_kwarg(node, "axes"):
            if prunable:
                propagator.mark_pooled(axes[axis])
            else:
                propagator.lock_labels(axes[axis], node, "a maximum is taken over them")
            axes[axis] = None
        return axes

    return register_operator(
        propagate_channels,
        lambda b, node: b.emit_reduce(op_type, b.get_input(get_first_input(node)), get_kwarg(node, "axes"), True),
    )


@_register_reduction("ReduceMean", prunable=True)
def mean(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    """Average over `axes`. Like the other reductions, it keeps them with size 1."""
    return x.mean(axes, keepdim=True)


@_register_reduction("ReduceSum", prunable=True)
def total(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    return x.sum(axes, keepdim=True)


@_register_reduction("ReduceMax", prunable=False)
def amax(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    return x.amax(axes, keepdim=True)


def _propagate_softmax(propagator: ChannelPropagator, node: Node) -> Axes:
    axes = propagator.get_axes(get_first_input(node))
    propagator.lock_labels(axes[get_kwarg(node, "axis")], node, "a softmax is taken over them")
    return axes


@register_operator(
    _propagate_softmax,
    lambda b, node: b.emit_op("Softmax", b.get_input(get_first_input(node)), axis=get_kwarg(node, "axis")),
    Precision.INTEGER_IF_QUANTIZED,
)
def softmax(x: Tensor, *, axis: int) -> Tensor:
    return x.softmax(axis)


@register_operator(
    _propagate_softmax,
    lambda b, node: b.emit_op("LogSoftmax", b.get_input(get_first_input(node)), axis=get_kwarg(node, "axis")),
)
def log_softmax(x: Tensor, *, axis: int) -> Tensor:
    return x.log_softmax(axis)


def _propagate_matmul(propagator: ChannelPropagator, node: Node) -> Axes:
    (left, left_size), (right, right_size) = ((propagator.get_axes(x), get_shape(x)) for x in get_operands(node))
    propagator.mark_pooled(propagator.tie_labels(node, left[-1], right[-2]))
    return [
        *propagator.tie_broadcast_axes(node, (left[:-2], left_size[:-2]), (right[:-2], right_size[:-2])),
        left[-2],
        right[-1],
    ]


@register_operator(_propagate_matmul, as_onnx("MatMul"), Precision.INTEGER)
def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply `left` by `right`. Both have at least two axes."""
    return torch.matmul(left, right)
