"""LSTM and GRU layers. Their input channels are prunable; their hidden size is fixed."""

import torch
from torch import Tensor
from torch.fx import Node

from slimc.ir.channel_propagation import Axes, ChannelPropagator
from slimc.ir.nodes import get_kwarg, get_operands, get_shape
from slimc.ir.ops.registry import Builder, register_operator

GATE_ORDER = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2)}  # PyTorch's index of each gate, in ONNX order


def _propagate_recurrent(propagator: ChannelPropagator, node: Node) -> Axes:
    x, weight, *_ = get_operands(node)
    steps, sequences, channels = propagator.lock_other_axes(
        node, x, 1, 2, reason="they are the steps of a recurrent layer"
    )
    propagator.mark_pooled(propagator.tie_labels(node, channels, propagator.get_axes(weight)[2]))
    return [steps, sequences, None]


def _lower_recurrent(b: Builder, node: Node) -> str:
    (x, *tensors), kind = get_operands(node), get_kwarg(node, "kind")
    directions, rows, hidden = get_shape(tensors[1])
    order = b.emit_ints(torch.arange(rows).view(-1, hidden)[list(GATE_ORDER[kind])].flatten().tolist())
    weight, recurrent_weight, *biases = (b.emit_op("Gather", b.get_input(tensor), order, axis=1) for tensor in tensors)
    states = b.emit_op(
        kind.upper(),
        b.get_input(x),
        weight,
        recurrent_weight,
        b.emit_op("Concat", *biases, axis=1),
        hidden_size=hidden,
        direction="forward" if directions == 1 else "bidirectional",
        **({"linear_before_reset": 1} if kind == "gru" else {}),
    )
    return b.emit_op("Reshape", b.emit_op("Transpose", states, perm=(0, 2, 1, 3)), b.emit_ints([0, 0, -1]))


@register_operator(_propagate_recurrent, _lower_recurrent)
def recur(x: Tensor, *tensors: Tensor, kind: str) -> Tensor:
    """Run one recurrent layer from a zero state on `x` of shape (steps, sequences, channels).

    `tensors` are weight_ih, weight_hh, bias_ih and bias_hh, each stacked by direction.
    """
    directions, _, hidden = tensors[1].shape
    state, flat_weights = (
        x.new_zeros(directions, x.shape[1], hidden),
        [t[d] for d in range(directions) for t in tensors],
    )
    options = True, 1, 0.0, torch.is_grad_enabled(), directions == 2, False
    if kind == "gru":
        return torch.gru(x, state, flat_weights, *options)[0]
    return torch.lstm(x, (state, state), flat_weights, *options)[0]
