"""Cross-layer equalization: divide each channel by a factor so that all channels use the per-tensor range.

The factors commute with ReLU, pooling, addition and gate multiplication. Producer layers fold the division into their
weights and consumer layers fold the multiplication, so the outputs are unchanged. Any other consumer, such as the
sigmoid of a SiLU, needs a restore operator, which is added only if the error reduction is large.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.fx import Node

from slimc.evaluation.tasks import Task
from slimc.ir.graph import Graph, is_feature_map
from slimc.ir.nodes import get_first_input, get_kwarg, get_module, get_operands, get_shape
from slimc.ir.ops import elementwise as ew
from slimc.ir.ops import movement, spatial
from slimc.ir.ops.layers import get_channel_axis
from slimc.passes.analysis.gradient_probe import Edge, backpropagate_noise, flatten_spatial_axes, list_outgoing_edges
from slimc.passes.rewrites.layers import get_bias, make_per_channel_conv, rebuild_layer

_POINTWISE = (ew.relu, ew.leaky_relu, ew.scale)
_SPATIAL = (spatial.max_pool, spatial.avg_pool, spatial.global_pool, spatial.resize_nearest, spatial.resize)
# Added to each channel's relative range, so that a channel with a small calibration range does not clip on other
# inputs.
_RANGE_MARGIN = 1 / 24
_RESTORED_PREFIX = "restored"
_MIN_GAIN_PER_OPERATOR = 0.12  # fraction of the total rounding error that a restore operator must remove
_MAX_ERROR_RATIO = 0.8  # a region is rescaled only if its error falls below this fraction


@dataclass(eq=False)
class _Region:
    """Tensors that share one set of per-channel factors."""

    axes: dict[Node, int]
    producers: list[Node]
    consumer_edges: list[Edge] = field(default_factory=list)


def _find_propagated_inputs(node: Node, regions: dict[Node, _Region]) -> tuple[list[int], int] | None:
    """Return the indices of the operands whose factors propagate to `node`, and its channel axis."""
    axes = [regions[x].axes[x] if x in regions else None for x in get_operands(node)]
    if node.target is ew.mul:
        full = (i for i, x in enumerate(get_operands(node)) if get_shape(x) == get_shape(node))
        return next((([i], axis) for i in full if (axis := axes[i]) is not None), None)
    if not axes or (axis := axes[0]) is None:
        return None
    if node.target in (ew.add, ew.sub):
        is_aligned = axes[1] == axis and all(get_shape(x) == get_shape(node) for x in get_operands(node))
        return ([0, 1], axis) if is_aligned else None
    if node.target is movement.permute:
        return [0], get_kwarg(node, "order").index(axis)
    if node.target is movement.reshape:
        axis_groups = movement.match_reshape_axes(get_shape(get_first_input(node)), get_shape(node))
        return next(
            (
                ([0], target_axes[0])
                for source_axes, target_axes in axis_groups
                if source_axes == [axis] and len(target_axes) == 1
            ),
            None,
        )
    keeps_channels = axis == 1 and (node.target in _SPATIAL or movement.get_zero_padding(node))
    return ([0], axis) if node.target in _POINTWISE or keeps_channels else None


def _find_regions(graph: Graph) -> list[_Region]:
    regions: dict[Node, _Region] = {}
    for node in graph.nodes[:-1]:
        positions, axis = _find_propagated_inputs(node, regions) or ([], 0)
        for position, x in enumerate(get_operands(node)):
            if x in regions and position not in positions:
                regions[x].consumer_edges.append((node, position))
        if positions:
            region, *others = dict.fromkeys(regions[get_operands(node)[position]] for position in positions)
            for other in others:
                region.axes |= other.axes
                region.producers += other.producers
                region.consumer_edges += other.consumer_edges
                regions |= dict.fromkeys(other.axes, region)
            region.axes[node], regions[node] = axis, region
        elif isinstance(module := get_module(node), nn.Conv2d | nn.Linear):
            regions[node] = _Region({node: get_channel_axis(module, len(get_shape(node)))}, [node])
        elif isinstance(module, nn.LayerNorm) and module.weight.dim() == 1 and not graph.is_shared(node):
            regions[node] = _Region({node: len(get_shape(node)) - 1}, [node])
    output_regions = {regions.get(node) for node in graph.outputs}
    return [region for region in dict.fromkeys(regions.values()) if region not in output_regions]


def _can_absorb_factors(region: _Region, edge: Edge) -> bool:
    module, x = get_module(edge[0]), get_operands(edge[0])[edge[1]]
    return isinstance(module, nn.Conv2d | nn.Linear) and region.axes[x] == get_channel_axis(module, len(get_shape(x)))


def _measure_channel_statistics(
    graph: Graph, axes: dict[Node, int], batches: Iterable[Sequence[Tensor]], task: Task | None
) -> tuple[dict[Node, Tensor], dict[Node, Tensor]]:
    """Return each tensor's per-channel peak magnitude and sensitivity (sum of squared gradients)."""
    peaks = {node: torch.zeros(get_shape(node)[axis]) for node, axis in axes.items()}
    sensitivities = {node: torch.zeros_like(peak) for node, peak in peaks.items()}
    edges = [edge for node in axes for edge in list_outgoing_edges(node)]
    for inputs in batches:
        for (user, position), x, gradient in backpropagate_noise(graph, inputs, edges, task=task):
            node = get_operands(user)[position]
            rows = flatten_spatial_axes(x, axes[node]).flatten(0, 1)
            lower_bound = node.meta.get("live_range", (None,))[0]
            lows = rows.amin(0) if lower_bound is None else rows.amin(0).clamp(min=lower_bound)
            peaks[node] = peaks[node].maximum(rows.amax(0).maximum(-lows))
            if gradient is not None:
                sensitivities[node] += flatten_spatial_axes(gradient, axes[node]).square().sum((0, 1))
    return peaks, sensitivities


def equalize_channels(
    graph: Graph, quantized: Collection[Node], batches: Iterable[Sequence[Tensor]], free: bool, task: Task | None = None
) -> Graph:
    """Equalize a folded `graph` in place, to reduce the rounding error of the `quantized` tensors.

    If `free` is true, no operator is added.
    """
    regions = _find_regions(graph)
    axes = {node: axis for region in regions for node, axis in region.axes.items() if node in quantized}
    peaks, sensitivities = _measure_channel_statistics(graph, axes, batches, task)

    def estimate_error(nodes: Iterable[Node], factors: Tensor) -> float:
        return sum(float((sensitivities[n] * factors**2).sum() * (peaks[n] / factors).max() ** 2) for n in nodes)

    total_error = estimate_error(axes, torch.ones(1))
    for region in regions:
        if not (nodes := [node for node in region.axes if node in axes]):
            continue
        factors = (
            torch.stack([peaks[node] / peaks[node].max().clamp(min=1e-12) for node in nodes]).amax(0) + _RANGE_MARGIN
        )
        if any(
            _can_absorb_factors(region, edge) and get_module(edge[0]).weight.shape[1] > 1
            for edge in region.consumer_edges
        ):
            factors = factors.sqrt()  # split the imbalance between the activations and the consumer's weights
        factors /= factors.min()
        error_before, error_after = estimate_error(nodes, torch.ones(1)), estimate_error(nodes, factors)
        adds_operator = not all(_can_absorb_factors(region, edge) for edge in region.consumer_edges)
        if error_after < _MAX_ERROR_RATIO * error_before and not (
            adds_operator and (free or error_before - error_after < _MIN_GAIN_PER_OPERATOR * total_error)
        ):
            _rescale_region(graph, region, factors)
    return graph.recompile_and_infer_shapes()


def has_restore_operators(graph: Graph) -> bool:
    return hasattr(graph.module, _RESTORED_PREFIX)


@torch.no_grad()
def _rescale_region(graph: Graph, region: _Region, factors: Tensor) -> None:
    for node in region.producers:
        module = get_module(node)
        weight, bias = module.weight / factors.view(-1, *[1] * (module.weight.dim() - 1)), get_bias(module) / factors
        if isinstance(module, nn.LayerNorm):
            module.weight, module.bias = nn.Parameter(weight), nn.Parameter(bias)
        else:
            graph.set_module(node, rebuild_layer(module, weight, bias))
    for edge in region.consumer_edges:
        node, x = edge[0], get_operands(edge[0])[edge[1]]
        if _can_absorb_factors(region, edge):
            module = get_module(node)
            by_group = factors.view(getattr(module, "groups", 1), -1)
            broadcast_factors = by_group.repeat_interleave(len(module.weight) // len(by_group), 0)
            weight = module.weight * broadcast_factors.view(*broadcast_factors.shape, *[1] * (module.weight.dim() - 2))
            graph.set_module(node, rebuild_layer(module, weight, get_bias(module)))
        elif is_feature_map(x) and region.axes[x] == 1 and node.target in (ew.sigmoid, ew.ramp, ew.clamp):
            restore = make_per_channel_conv(factors, torch.zeros_like(factors))
            node.update_arg(edge[1], graph.insert_node(node.prev, restore, x, name=f"{_RESTORED_PREFIX}.{x.name}"))
        else:
            broadcast_factors = factors.view(-1, *[1] * (len(get_shape(x)) - 1 - region.axes[x]))
            factor_node = graph.insert_node(node.prev, broadcast_factors.clone(), name=f"{_RESTORED_PREFIX}.{x.name}")
            node.update_arg(edge[1], graph.insert_node(factor_node, ew.mul, x, factor_node))
