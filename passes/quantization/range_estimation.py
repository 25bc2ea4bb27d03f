"""Activation range estimation that minimizes the expected error in the model's outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Node

from slimc.evaluation.tasks import Detection, Task
from slimc.ir.graph import Graph
from slimc.ir.nodes import (
    find_reachable_nodes,
    get_constant,
    get_first_input,
    get_kwarg,
    get_module,
    get_operands,
    get_shape,
    get_single_user,
)
from slimc.ir.ops import elementwise, get_op, movement, spatial
from slimc.ir.quantization import (
    QUANT_MAX,
    FakeQuantize,
    get_last_fused_node,
    preserves_quant_params,
    propagate_quant_params,
    set_fake_quant_enabled,
    update_input_scales,
)
from slimc.passes.analysis.gradient_probe import backpropagate_noise, flatten_spatial_axes

_BINS = 256
_SAMPLED_VALUES = 2**17  # per batch
_GRADIENT_SAMPLE_COUNT = 16
# Rounding errors cancel in the next layer's sums. Clipping errors have one sign and accumulate.
_CLIPPING_WEIGHT = 4.0
_MAX_SHARED_ERROR_RATIO = 4.0  # relative to a tensor's minimum error; equivalent to one bit


def _flatten_to_rows(x: Tensor) -> Tensor:
    return flatten_spatial_axes(x, 1 if x.dim() == 4 else -1).flatten(0, 1)


def _compute_stride(rows: Tensor) -> int:
    return -(-rows.numel() // _SAMPLED_VALUES) | 1  # odd, so that it samples every column of a feature map


@dataclass
class _Histogram:
    """Histogram of a tensor's values, weighted by the sensitivity of the outputs to each channel."""

    live_range: tuple[float | None, float | None]
    values: list[Tensor] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)
    sensitivities: list[Tensor] = field(default_factory=list)  # per-channel mean squared gradient of each batch

    def add_gradient(self, x: Tensor, gradient: Tensor | None) -> None:
        rows = _flatten_to_rows(torch.ones_like(x) if gradient is None else gradient)
        self.sensitivities.append(rows[:: _compute_stride(rows)].square().mean(0).nan_to_num())

    def add_batch(self, x: Tensor) -> None:
        """Add the values of `x`, weighted by the mean sensitivity of the gradients that were added so far."""
        rows = _flatten_to_rows(x)
        extremes, stride = torch.stack(torch.aminmax(rows)).nan_to_num(), _compute_stride(rows)
        rows, sensitivities = rows[::stride], torch.stack(self.sensitivities).mean(0) * stride
        low, high = (extremes if self.live_range == (None, None) else extremes.clamp(*self.live_range)).tolist()
        bins = ((rows.nan_to_num().clamp(low, high) - low) * ((_BINS - 1) / max(high - low, 1e-12))).round_().long()
        self.values.append(torch.linspace(low, high, _BINS))
        self.weights.append(torch.bincount(bins.flatten(), sensitivities.expand_as(rows).flatten(), _BINS).double())

    def find_best_range(self, allow_clipping: bool) -> tuple[float, float, float]:
        """Return the (low, high, error) of the range with the lowest error."""
        values = torch.cat(self.values).double()
        fractions = torch.logspace(0, -1.5, 64 if allow_clipping else 1, dtype=torch.float64)
        lows, highs = fractions * values.min().clamp(max=0), fractions * values.max().clamp(min=0)
        errors = self.compute_errors(lows, highs)
        low, high = divmod(int(errors.argmin()), len(fractions))
        return float(lows[low]), float(highs[high]), float(errors[low, high])

    def compute_errors(self, lows: Tensor, highs: Tensor) -> Tensor:
        """Return the error of every range, with shape (len(lows), len(highs))."""
        values, weights = torch.cat(self.values).double(), torch.cat(self.weights)
        clipped_low = (lows[:, None] - values).clamp(min=0).square() @ weights
        clipped_high = (values - highs[:, None]).clamp(min=0).square() @ weights
        rounding = ((highs - lows[:, None]) / QUANT_MAX).square() / 12 * weights[values != 0].sum()
        return rounding + _CLIPPING_WEIGHT * (clipped_low[:, None] + clipped_high)


def _get_live_range(node: Node) -> tuple[float | None, float | None]:
    """Return the bounds outside which the quantizer's only consumer is constant. None means unbounded."""
    user = get_single_user(node)
    if user is not None and user.target is elementwise.ramp:
        return -get_kwarg(user, "reach"), get_kwarg(user, "reach")
    op = user and get_op(user)
    return op.saturation_bounds if op else get_first_input(node).meta.get("live_range", (None, None))


def fit_ranges(graph: Graph, batches: Sequence[Sequence[Tensor]], task: Task | None = None) -> dict[Node, float]:
    """Set the range of every quantizer, and return the expected output error of each."""
    histograms = {}
    for node in graph.find_module_nodes(FakeQuantize):
        if (tensor := get_constant(get_first_input(node))) is None:
            histograms[node] = _Histogram(_get_live_range(node))
        else:
            get_module(node).set_range(float(tensor.detach().min()), float(tensor.detach().max()))
    set_fake_quant_enabled(graph, False)
    _fill_histograms(graph, histograms, batches, task)
    set_fake_quant_enabled(graph, True)
    is_detector = bool(graph.signature.detector) or isinstance(task, Detection)
    ranges = {
        node: histogram.find_best_range(not (is_detector and _is_prediction(node)))
        for node, histogram in histograms.items()
    }
    _share_concat_ranges(graph, histograms, ranges)
    for node, (low, high, _) in ranges.items():
        get_module(node).set_range(low, high)
        _apply_kernel_limits(graph, node)
    update_input_scales(graph)
    return {node: error for node, (_, _, error) in ranges.items()}


def _fill_histograms(
    graph: Graph, histograms: dict[Node, _Histogram], batches: Sequence[Sequence[Tensor]], task: Task | None
) -> None:
    """Add every batch. Only the first are backpropagated: a mean sensitivity needs fewer samples than the extremes."""

    def record_values(node: Node, value: Tensor) -> None:
        if node in histograms:
            histograms[node].add_batch(value.float())

    gradient_sample_count = 0
    for inputs in batches:
        if gradient_sample_count < _GRADIENT_SAMPLE_COUNT:
            gradient_sample_count += len(inputs[0])
            for (node, _), x, gradient in backpropagate_noise(graph, inputs, [(n, 0) for n in histograms], task=task):
                histograms[node].add_gradient(x, gradient)
                histograms[node].add_batch(x)
        else:
            with torch.no_grad():
                graph.run_with_observer(inputs, record_values)


def _is_prediction(node: Node) -> bool:
    """Return whether no layer follows `node`. In a detector, outliers there are detections and must not clip."""
    return all(get_module(user) is None for user in find_reachable_nodes(node.users, lambda user: user.users))


def _share_concat_ranges(
    graph: Graph, histograms: dict[Node, _Histogram], ranges: dict[Node, tuple[float, float, float]]
) -> None:
    """Give concat operands the range of the result, so that the kernel copies them without requantization."""
    shared: set[Node] = set()
    for concat in reversed(graph.find_function_nodes(movement.concat)):
        if (result := get_single_user(get_last_fused_node(concat))) not in ranges:
            continue
        low, high, _ = ranges[result]
        for operand in get_operands(concat):
            while preserves_quant_params(operand) and operand.target not in (elementwise.scale, elementwise.ramp):
                operand = get_first_input(operand)
            if (
                operand not in ranges
                or operand in shared
                or (low < 0 and elementwise.get_clamp_bounds(get_first_input(operand)))
            ):
                continue
            error = float(histograms[operand].compute_errors(*torch.tensor([[low], [high]], dtype=torch.float64)))
            if get_single_user(operand) is concat or error <= _MAX_SHARED_ERROR_RATIO * ranges[operand][2]:
                ranges[operand] = low, high, error
                shared.add(operand)


def _apply_kernel_limits(graph: Graph, node: Node) -> None:
    quantizer, x = get_module(node), get_first_input(node)
    low, high = (
        -quantizer.quant_params.zero_point * quantizer.quant_params.scale,
        (QUANT_MAX - quantizer.quant_params.zero_point) * quantizer.quant_params.scale,
    )
    if bounds := elementwise.get_clamp_bounds(x):
        # A clamp is fused only if the range is within its bounds, which a rounded zero point can exceed.
        excess = max([1.0, *(end / bound for end, bound in zip((low, high), bounds, strict=True) if bound)])
        quantizer.set_range(0.0 if bounds[0] == 0 else low / excess, 0.0 if bounds[1] == 0 else high / excess)
    elif x.target is spatial.global_pool and (input_params := propagate_quant_params(graph).get(get_first_input(x))):
        # The integer kernel fails if the input scale reaches 256 * output scale * pooled position count.
        expansion = input_params.scale / (
            128 * math.prod(get_shape(get_first_input(x))[2:]) * quantizer.quant_params.scale
        )
        if expansion > 1:
            quantizer.set_range(low * expansion, high * expansion)
