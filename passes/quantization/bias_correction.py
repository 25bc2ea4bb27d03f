"""Bias correction and balanced weight rounding, which remove the mean of each channel's quantization error."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from slimc.evaluation.tasks import compute_normalized_mse
from slimc.ir.graph import Graph
from slimc.ir.nodes import get_module
from slimc.ir.quantization import IntegerConv, IntegerLinear, set_fake_quant_enabled
from slimc.passes.analysis.gradient_probe import flatten_spatial_axes
from slimc.passes.rewrites.int8_decompositions import compute_exact_gelu_gate

logger = logging.getLogger(__name__)

_SAMPLED_VALUES = 2**18
_OUTLIER_FACTOR = 5.0  # multiple of a channel's median absolute error
_MAX_SAMPLE_COUNT = 32
_MAX_INPUT_ELEMENTS = 16 * 3 * 224 * 224  # the samples run as one batch, so this bounds the peak memory


def is_integer_layer(node: Node) -> bool:
    return isinstance(get_module(node), IntegerConv | IntegerLinear)


def _balance_rounding(conv: IntegerConv) -> None:
    """Flip the roundings nearest to a tie until each filter's errors cancel, as adjacent pixels are correlated."""
    codes, scales, _, _ = conv.quantize_parameters()
    scales = scales.view(-1, 1, 1, 1)
    errors = (conv.weight / scales - codes).flatten(2)
    excess = errors.sum(2, keepdim=True).round()
    ranks = (errors * excess.sign()).argsort(2, descending=True).argsort(2)
    flips = (excess.sign() * (ranks < excess.abs())).view_as(codes)
    conv.weight.copy_(torch.where(flips == 0, conv.weight, (codes + 0.6 * flips) * scales))


def _select_inputs(batches: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Return the first samples of `batches` as one batch of bounded size."""
    count = max(1, min(_MAX_SAMPLE_COUNT, _MAX_INPUT_ELEMENTS // sum(x[0].numel() for x in batches[0])))
    batch_count = -(-count // len(batches[0][0]))
    return [torch.cat(parts)[:count] for parts in zip(*batches[:batch_count], strict=True)]


@torch.no_grad()
def correct_biases(graph: Graph, batches: Sequence[Sequence[Tensor]]) -> None:
    """Add each channel's mean quantization error to its bias, layer by layer. Reverted if the output error rises."""
    inputs = _select_inputs(batches)
    float_activations: dict[Node, Tensor] = {}

    def sample_rows(value: Tensor) -> Tensor:
        return flatten_spatial_axes(value, 1).flatten(0, 1)[:: value.numel() // _SAMPLED_VALUES | 1]

    def record_activation(node: Node, value: Tensor) -> Tensor | None:
        if is_integer_layer(node):
            float_activations[node] = sample_rows(value).clone()
        return compute_exact_gelu_gate(node, value)

    def correct_bias(node: Node, value: Tensor) -> None:
        if is_integer_layer(node):
            errors = float_activations.pop(node) - sample_rows(value)
            # Clamp the errors, so that one clipped outlier does not shift the whole channel.
            error_limit = _OUTLIER_FACTOR * errors.abs().median(0).values
            shift = errors.clamp(-error_limit, error_limit).mean(0)
            get_module(node).bias += shift
            value += shift.view(-1, *[1] * (value.dim() - 2))

    set_fake_quant_enabled(graph, False)
    expected = graph.run_with_observer(inputs, record_activation)
    set_fake_quant_enabled(graph, True)
    for conv in map(get_module, graph.find_module_nodes(IntegerConv)):
        if conv.kernel_size != (1, 1):
            _balance_rounding(conv)
    biases = {node: get_module(node).bias.clone() for node in float_activations}
    error_before, error_after = (
        sum(map(compute_normalized_mse, outputs, expected, strict=True))
        for outputs in (graph(*inputs), graph.run_with_observer(inputs, correct_bias))
    )
    if error_after > error_before:
        logger.debug("Reverting bias correction: the output error rose from %.4g to %.4g", error_before, error_after)
        for node, bias in biases.items():
            get_module(node).bias.copy_(bias)
