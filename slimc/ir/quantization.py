"""Fake-quantization modules: they simulate int8 during QAT and provide the parameters of the QDQ model."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from slimc.ir.graph import Graph
from slimc.ir.nodes import get_first_input, get_kwarg, get_module, get_operands, get_single_user
from slimc.ir.ops import OPS, Precision, elementwise, get_op, movement
from slimc.ir.ops.registry import Op, propagate_same_channels

QUANT_MAX = 255
_MAX_BIAS = 2**30


@dataclass(frozen=True)
class QuantParams:
    """Affine quantization parameters: the integer q in [0, 255] represents `(q - zero_point) * scale`."""

    scale: float
    zero_point: int


class _FakeQuantizeSTE(torch.autograd.Function):
    """Quantize and dequantize with a straight-through estimator. The gradient is zero where the input is clipped."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: float, zero_point: int) -> Tensor:
        ctx.save_for_backward(x)
        ctx.bounds = -zero_point * scale, (QUANT_MAX - zero_point) * scale
        return torch.div(x, scale).round_().clamp_(-zero_point, QUANT_MAX - zero_point).mul_(scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return torch.ops.aten.hardtanh_backward(gradient, *ctx.saved_tensors, *ctx.bounds), None, None


class FakeQuantize(nn.Module):
    """Per-tensor 8-bit fake quantization. `forward` never updates `quant_params`."""

    def __init__(self) -> None:
        super().__init__()
        self.quant_params = QuantParams(1 / 64, 0)  # placeholder for latency measurement, replaced by calibration
        self.enabled = True

    def set_range(self, low: float, high: float) -> None:
        """Set `quant_params` to the smallest scale that covers [`low`, `high`], extended to include zero."""
        low, high = min(low, 0.0), max(high, 0.0)
        if high - low < 1e-8:  # the tensor was zero throughout calibration
            high = low + 1e-3
        # Round down in float32. Otherwise the range exceeds a ReLU6's bounds and onnxruntime leaves its Conv in float.
        scale = _round_to_float32((high - low) / QUANT_MAX * (1 - 2e-7))
        self.quant_params = QuantParams(scale, min(round(-low / scale), QUANT_MAX))

    def forward(self, x: Tensor) -> Tensor:
        return _FakeQuantizeSTE.apply(x, self.quant_params.scale, self.quant_params.zero_point) if self.enabled else x


class _IntegerWeights:
    """Mixin for symmetric per-output-channel weight quantization with an int32 bias."""

    weight: Any
    bias: Any
    weight_limit = 127  # -128 overflows on arm64 without dot products
    input_scale = 1.0
    enabled = True

    def compute_weight_scales(self) -> Tensor:
        scales = self.weight.detach().flatten(1).abs().amax(1) / self.weight_limit
        if self.bias is not None:
            scales = scales.maximum(self.bias.detach().abs() / (self.input_scale * _MAX_BIAS))
        return scales.clamp(min=1e-12)

    def quantize_parameters(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """Return (quantized weight, weight scales, quantized bias, bias scales)."""
        scales = self.compute_weight_scales()
        bias_scales = scales * self.input_scale
        weight = (self.weight.detach() / _reshape_per_channel(scales, self.weight)).round()
        return weight, scales, None if self.bias is None else (self.bias.detach() / bias_scales).round(), bias_scales

    def fake_quantize_parameters(self) -> tuple[Tensor, Tensor | None]:
        if not self.enabled:
            return self.weight, self.bias
        weight, scales, bias, bias_scales = self.quantize_parameters()
        return (
            _apply_straight_through(self.weight, weight * _reshape_per_channel(scales, weight)),
            None if bias is None else _apply_straight_through(self.bias, bias * bias_scales),
        )


def _reshape_per_channel(scales: Tensor, weight: Tensor) -> Tensor:
    return scales.view(-1, *[1] * (weight.dim() - 1))


def _apply_straight_through(value: Tensor, rounded: Tensor) -> Tensor:
    return rounded + (value - value.detach()) if torch.is_grad_enabled() else rounded


class IntegerConv(_IntegerWeights, nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, *self.fake_quantize_parameters())


class IntegerLinear(_IntegerWeights, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, *self.fake_quantize_parameters())


INTEGER_LAYERS = {nn.Conv2d: IntegerConv, nn.Linear: IntegerLinear}
for _float, _integer in INTEGER_LAYERS.items():
    OPS[_integer] = replace(OPS[_float], name=f"int8_{OPS[_float].name}")
# The lowering driver handles FakeQuantize itself, because it changes the data type of a value.
OPS[FakeQuantize] = Op("quantize", propagate_same_channels, lambda b, node: b.get_stored(node))


def is_quantized(graph: Graph) -> bool:
    return bool(graph.find_module_nodes(FakeQuantize))


def preserves_quant_params(node: Node) -> bool:
    """Return whether `node` can run directly on quantized values, without requantization."""
    op = get_op(node)
    pads_with_other_value = node.target is movement.pad and get_kwarg(node, "value") != 0
    return op is not None and op.precision is Precision.PASS_THROUGH and not pads_with_other_value


def propagate_quant_params(graph: Graph) -> dict[Node, QuantParams]:
    """Return the quantization parameters of every node whose value is stored in 8 bits."""
    quant_params: dict[Node, QuantParams] = {}
    for node in graph.nodes:
        if isinstance(get_module(node), FakeQuantize):
            quant_params[node] = get_module(node).quant_params
        elif preserves_quant_params(node) and (params := quant_params.get(get_first_input(node))) is not None:
            if node.target is elementwise.scale:
                params = QuantParams(_round_to_float32(params.scale * get_kwarg(node, "factor")), params.zero_point)
            elif node.target is elementwise.ramp:
                steps = max(1, round(get_kwarg(node, "reach") / params.scale))
                params = QuantParams(_round_to_float32(0.5 / steps), max(0, params.zero_point - steps))
            quant_params[node] = params
    return quant_params


def _round_to_float32(value: float) -> float:
    return float(torch.tensor(value, dtype=torch.float32))


def _align_quant_params_with_ramps(graph: Graph) -> None:
    """Adjust the parameters of each input of a `ramp` so that `-reach` and `reach` are exactly representable."""
    quant_params = propagate_quant_params(graph)
    for node in filter(quant_params.__contains__, graph.find_function_nodes(elementwise.ramp)):
        quantizer_node = get_first_input(node)
        while not isinstance(get_module(quantizer_node), FakeQuantize):
            quantizer_node = get_first_input(quantizer_node)
        params = quant_params[quantizer_node]
        reach = get_kwarg(node, "reach") * params.scale / quant_params[get_first_input(node)].scale
        low, high = max(params.zero_point * params.scale, reach), (QUANT_MAX - params.zero_point) * params.scale
        steps = max(1, math.floor(reach * QUANT_MAX / (low + high) + 1e-3))
        get_module(quantizer_node).quant_params = QuantParams(
            _round_to_float32(reach / steps), min(round(low * steps / reach), QUANT_MAX)
        )


def has_integer_kernel(node: Node, quant_params: dict[Node, QuantParams]) -> bool:
    """Return whether onnxruntime fuses `node` and the adjacent quantizers into an integer kernel."""
    op = get_op(node)
    if op is None or op.precision not in (Precision.INTEGER, Precision.INTEGER_IF_QUANTIZED):
        return False
    if get_module(node) is not None:
        return isinstance(get_module(node), IntegerConv | IntegerLinear)
    user = get_single_user(get_last_fused_node(node))
    has_quantized_output = op.precision is Precision.INTEGER or (
        user is not None and isinstance(get_module(user), FakeQuantize)
    )
    return has_quantized_output and all(operand in quant_params for operand in get_operands(node))


def get_last_fused_node(node: Node) -> Node:
    """Return the ReLU or clamp after `node` if the next quantizer absorbs it, otherwise `node`."""
    user = get_single_user(node)
    return user if user is not None and elementwise.get_clamp_bounds(user) else node


def update_input_scales(graph: Graph) -> None:
    """Set each integer layer's `input_scale`, a factor of its bias scale. Call this after any `quant_params` change."""
    _align_quant_params_with_ramps(graph)
    quant_params = propagate_quant_params(graph)
    for node in graph.find_module_nodes(IntegerConv, IntegerLinear):
        get_module(node).input_scale = quant_params[get_first_input(node)].scale


def set_fake_quant_enabled(graph: Graph, enabled: bool) -> None:
    for node in graph.find_module_nodes(FakeQuantize, IntegerConv, IntegerLinear):
        get_module(node).enabled = enabled
