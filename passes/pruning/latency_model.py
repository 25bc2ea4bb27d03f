"""Estimated latency as a function of group widths, and the greedy pruning order based on it."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from torch.fx import Node

from slimc.ir.channel_propagation import Role
from slimc.ir.graph import Graph
from slimc.ir.groups import ChannelAnalysis, Group, find_groups
from slimc.ir.nodes import get_first_input, get_module, get_qualified_name, get_shape
from slimc.ir.ops.layers import get_channel_axis
from slimc.passes.context import PassContext
from slimc.passes.int8.autotune import quantize_with_placeholder_scales
from slimc.passes.pruning.reconstruction import Ranking
from slimc.targets.cost_model.features import Kernel, extract_kernels
from slimc.targets.lowering.onnx_lowering import Lowering

type Widths = Mapping[str, int]  # group name -> unit count
type AxisFractions = list[tuple[str, float, int]]  # (group name, fraction of the axis per unit, current unit count)


@dataclass(frozen=True)
class _KernelDependencies:
    kernel: Kernel
    node: Node | None
    inputs: AxisFractions
    outputs: AxisFractions
    scales_groups: bool


class WidthLatencyModel:
    """Latency estimates from the lowered int8 graph, which account for operator rewrites and fusion."""

    def __init__(self, graph: Graph, channels: ChannelAnalysis, context: PassContext) -> None:
        quantized = quantize_with_placeholder_scales(graph, context.target, context.profiler.implementations)
        lowering, self._quantized_channels = (
            Lowering(quantized, context.target, context.export_options),
            find_groups(quantized),
        )
        self._cost_model = context.profiler.query_provider(lambda provider: provider.get_cost_model())
        names = {
            get_qualified_name(node): group.name
            for group in channels.prunable_groups
            for node in group.get_nodes(Role.PRODUCES)
        }
        self.widths = {group.name: group.size for group in channels.prunable_groups}
        # Branch merging can remove the layer that a group is named after.
        self._group_names = {
            g: g.name if g.name in self.widths else names.get(g.name) for g in self._quantized_channels.prunable_groups
        }
        self._kernels = [
            self._find_dependencies(kernel, lowering.origins.get(kernel.name))
            for kernel in extract_kernels(lowering.model)
        ]
        self._kernels_by_group: dict[str, list[_KernelDependencies]] = defaultdict(list)
        for dependencies in self._kernels:
            for name in {name for name, _, _ in dependencies.inputs + dependencies.outputs}:
                self._kernels_by_group[name].append(dependencies)

    def _compute_axis_fractions(self, node: Node, axes: Iterable[int]) -> AxisFractions:
        return [
            (name, np.isin(units, group.units).mean() / group.size, group.size)
            for units in (self._quantized_channels.axes[node][axis] for axis in axes)
            for group in self._quantized_channels.find_groups_containing(units)
            if units is not None and (name := self._group_names.get(group))
        ]

    def _find_dependencies(self, kernel: Kernel, node: Node | None) -> _KernelDependencies:
        if node is None:
            return _KernelDependencies(kernel, node, [], [], False)
        if kernel.kind not in ("conv", "linear") or get_module(node) is None:
            fractions = self._compute_axis_fractions(node, range(len(get_shape(node))))
            return _KernelDependencies(kernel, node, fractions, fractions, False)
        axis = [get_channel_axis(get_module(node), len(get_shape(node)))]
        inputs, outputs = (
            self._compute_axis_fractions(get_first_input(node), axis),
            self._compute_axis_fractions(node, axis),
        )
        return _KernelDependencies(kernel, node, inputs, outputs, kernel.groups > 1 and inputs == outputs)

    def _estimate_kernel_ms(self, dependencies: _KernelDependencies, widths: Widths) -> float:
        kernel = dependencies.kernel
        kept_in, kept_out = (
            1
            - sum(
                fraction * (units - widths[name])
                for name, fraction, units in fractions
                if widths[name] < self.widths[name]
            )
            for fractions in (dependencies.inputs, dependencies.outputs)
        )
        resized = replace(
            kernel,
            in_channels=max(1, round(kernel.in_channels * kept_in)),
            out_channels=max(1, round(kernel.out_channels * kept_out)),
            groups=max(1, round(kernel.groups * kept_in)) if dependencies.scales_groups else kernel.groups,
        )
        return self._cost_model.predict_kernel_ms(resized)

    def estimate_total_ms(self, widths: Widths) -> float:
        return sum(self._estimate_kernel_ms(dependencies, widths) for dependencies in self._kernels)

    def estimate_group_ms(self, name: str, widths: Widths) -> float:
        return sum(self._estimate_kernel_ms(dependencies, widths) for dependencies in self._kernels_by_group[name])

    def estimate_nodes_ms(self, nodes: Iterable[Node]) -> float:
        """Return the latency of `nodes` of the float graph, including the nodes that rewrites derived from them."""
        names = {node.name for node in nodes}
        selected = (p for p in self._kernels if p.node is not None and p.node.meta.get("origin", p.node.name) in names)
        return sum(self._estimate_kernel_ms(dependencies, self.widths) for dependencies in selected)


def compute_unit_step(group: Group, multiple: int) -> int:
    """Return the smallest unit count of `group` whose channel count is divisible by `multiple`."""
    return multiple // math.gcd(multiple, group.unit_channels)


def compute_pruning_order(
    groups: Iterable[Group],
    rankings: Mapping[str, Ranking],
    latency_model: WidthLatencyModel,
    multiple: int,
    min_fraction: float,
) -> list[dict[str, int]]:
    """Return a sequence of decreasing widths. Each step has the lowest loss increase per millisecond saved.

    A step may remove several multiples at once, since latency is a step function of width. Each group keeps at least
    `min_fraction` of its size, rounded down to its step size.
    """
    widths, by_name = dict(latency_model.widths), {group.name: group for group in groups}

    def find_best_step(name: str) -> tuple[float, str, int] | None:
        group, loss_increase, current_width = by_name[name], rankings[name].loss_increase, widths[name]
        step = compute_unit_step(group, multiple)
        step *= 2 ** max(0, int(math.log2(max(1, group.size / step / 8))))
        min_width, current_ms = (
            math.floor(group.size * min_fraction / step) * step,
            latency_model.estimate_group_ms(name, widths),
        )
        candidate_widths = range((current_width - 1) // step * step, max(min_width, 1) - 1, -step)[:4]
        savings = (
            (width, current_ms - latency_model.estimate_group_ms(name, widths | {name: width}))
            for width in candidate_widths
        )
        return min(
            (((loss_increase[w] - loss_increase[current_width]) / saved, name, w) for w, saved in savings if saved > 0),
            default=None,
        )

    path = []
    while queue := sorted(filter(None, map(find_best_step, by_name))):
        while queue:
            # Recompute the entry: adjacent groups may have been pruned since it was queued.
            if (current := find_best_step(heapq.heappop(queue)[1])) is None:
                continue
            if not queue or current <= queue[0]:
                widths[current[1]] = current[2]
                path.append(dict(widths))
                current = find_best_step(current[1])
            if current:
                heapq.heappush(queue, current)
    return path
