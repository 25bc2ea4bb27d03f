"""Allocation of a model-wide pruning ratio to channel groups."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

import numpy as np

from slimc.errors import InputError
from slimc.ir.channel_propagation import Role
from slimc.ir.graph import Graph
from slimc.ir.groups import ChannelAnalysis, Group, find_groups
from slimc.ir.nodes import get_qualified_name
from slimc.passes.analysis.branches import find_branches
from slimc.passes.pruning.latency_model import compute_unit_step

RATIO_TOLERANCE = 0.03
_MAX_GROUP_RATIO = 0.9  # upper bound for one group, unless the model-wide ratio is higher
_GROUP_TOLERANCE = 0.07  # maximum deviation from a group's own ratio that width rounding may cause
type GroupRatios = Mapping[str, float]  # by group name


def matches_pattern(name: str, pattern: str) -> bool:
    """Return whether `pattern` is `name`, a parent module of it, or a glob that matches it."""
    return name == pattern or name.startswith(f"{pattern}.") or fnmatchcase(name, pattern)


def _list_producer_names(group: Group) -> list[str]:
    return [group.name, *map(get_qualified_name, [*group.get_nodes(Role.PRODUCES), *group.get_nodes(Role.CARRIES)])]


def check_patterns(graph: Graph, regions: Collection[str], protect: Collection[str]) -> None:
    """Raise `InputError` if a pattern in `regions` or `protect` matches no channel group."""
    channels = find_groups(graph)
    for option, patterns, names in (
        ("regions", regions, [group.name for group in channels.prunable_groups]),
        ("protect", protect, [name for group in channels.groups for name in _list_producer_names(group)]),
    ):
        for pattern in patterns:
            if not any(matches_pattern(name, pattern) for name in names):
                raise InputError(f"'{pattern}' in {option} matches no channel group. `slimc inspect` lists them.")


def _find_residual_stages(graph: Graph, channels: ChannelAnalysis) -> tuple[set[Group], list[set[Group]]]:
    """Return the groups on residual shortcuts, and for each stage the groups of all blocks on its shortcut."""
    shortcuts: set[Group] = set()
    stages: list[set[Group]] = []
    for branch in find_branches(graph):
        shortcut_groups = {
            group for units in channels.axes[branch.edge[0]] for group in channels.find_groups_containing(units)
        }
        stage_groups = shortcut_groups | {
            group for group in channels.prunable_groups if branch.nodes.intersection(group.get_nodes(Role.PRODUCES))
        }
        shortcuts |= shortcut_groups
        stages = [
            *(f for f in stages if not f & stage_groups),
            stage_groups.union(*(f for f in stages if f & stage_groups)),
        ]
    return shortcuts, stages


@dataclass(frozen=True)
class PruningScope:
    """The channel groups that a pruning pass may modify.

    Ratios are relative to the original model's unlocked channels, so they include earlier pruning.
    """

    open_groups: list[Group]
    regions: list[tuple[list[Group], float]]  # the groups of each region, and the region's ratio
    tied_groups: list[list[Group]]  # sets of open groups that must have equal ratios
    unlocked_groups: list[Group]
    original_channel_count: int
    pruned_channel_count: int

    @classmethod
    def from_graph(
        cls, graph: Graph, original: Graph, regions: GroupRatios, protect: Collection[str], residual: str | None
    ) -> Self:
        channels, original_channels = find_groups(graph), find_groups(original)
        shortcuts, stages = _find_residual_stages(graph, channels)
        unassigned = [
            group
            for group in channels.prunable_groups
            if not (residual == "whole" and group in shortcuts)
            and not any(matches_pattern(name, pattern) for name in _list_producer_names(group) for pattern in protect)
        ]
        region_groups = []
        for pattern, ratio in regions.items():
            region_groups.append(([group for group in unassigned if matches_pattern(group.name, pattern)], ratio))
            unassigned = [group for group in unassigned if group not in region_groups[-1][0]]
        tied = [[group for group in unassigned if group in stage] for stage in stages if residual == "uniform"]
        pruned_count = _count_channels(original_channels.groups) - _count_channels(channels.groups)
        return cls(
            unassigned,
            region_groups,
            list(filter(None, tied)),
            channels.prunable_groups,
            max(1, _count_channels(original_channels.prunable_groups)),
            pruned_count,
        )

    def compute_pruned_ratio(self, widths: Mapping[str, int]) -> float:
        """Return the model-wide pruning ratio after pruning to `widths`."""
        removed_count = sum(
            (group.size - widths.get(group.name, group.size)) * group.unit_channels for group in self.unlocked_groups
        )
        return (self.pruned_channel_count + removed_count) / self.original_channel_count

    def compute_region_widths(self, multiple: int) -> dict[str, int]:
        region_widths = (compute_widths_for_ratio(groups, ratio, multiple) for groups, ratio in self.regions if ratio)
        return {name: width for widths in region_widths for name, width in widths.items()}

    def compute_open_ratio(self, ratio: float, multiple: int) -> float:
        """Return the fraction of the open groups' channels to remove for a model-wide `ratio`."""
        remaining_channels = (
            ratio - self.compute_pruned_ratio(self.compute_region_widths(multiple))
        ) * self.original_channel_count
        return round(min(1.0, max(0.0, remaining_channels / max(1, _count_channels(self.open_groups)))), 9)

    def allocate_widths(self, ratio: float, multiple: int, group_weights: GroupRatios | None = None) -> dict[str, int]:
        """Return widths for `ratio`. Each open group's ratio is proportional to `group_weights` (default: equal)."""
        widths, open_ratio = self.compute_region_widths(multiple), self.compute_open_ratio(ratio, multiple)
        if not open_ratio:
            return widths
        group_ratios = (
            None
            if group_weights is None
            else _distribute_ratio(self.open_groups, self._average_tied_ratios(group_weights), open_ratio)
        )
        return widths | compute_widths_for_ratio(self.open_groups, open_ratio, multiple, group_ratios)

    def allocate_widths_by_threshold(
        self, scores: Mapping[str, np.ndarray], threshold: float, multiple: int
    ) -> dict[str, int]:
        group_ratios = self._average_tied_ratios(
            {group.name: float((scores[group.name] < threshold).mean()) for group in self.open_groups}
        )
        widths = {group.name: max(1, round(group.size * (1 - group_ratios[group.name]))) for group in self.open_groups}
        return self.compute_region_widths(multiple) | widths

    def compute_global_ratios(self, scores: Mapping[str, np.ndarray], open_ratio: float) -> dict[str, float]:
        """Return the fraction of each open group that is among the lowest-scoring `open_ratio` of all channels."""
        if not self.open_groups:
            return {}
        pooled = np.concatenate([np.repeat(scores[group.name], group.unit_channels) for group in self.open_groups])
        threshold = np.quantile(pooled, open_ratio, method="inverted_cdf")
        # The epsilon lets the other groups compensate for a group that is capped at _MAX_GROUP_RATIO.
        return {group.name: float((scores[group.name] <= threshold).mean()) + 1e-6 for group in self.open_groups}

    def _average_tied_ratios(self, group_ratios: GroupRatios) -> dict[str, float]:
        averaged = dict(group_ratios)
        for stage in self.tied_groups:
            mean = sum(group_ratios[group.name] * group.channels for group in stage) / _count_channels(stage)
            averaged |= {group.name: mean for group in stage}
        return averaged


def _count_channels(groups: Sequence[Group]) -> int:
    return sum(group.channels for group in groups)


def _distribute_ratio(groups: Sequence[Group], group_weights: GroupRatios, ratio: float) -> dict[str, float]:
    """Return per-group ratios that are proportional to `group_weights`, capped, and average to `ratio`."""
    group_ratios, remaining_channels = {}, ratio * _count_channels(groups)
    ordered = sorted(groups, key=lambda group: -group_weights[group.name])
    for index, group in enumerate(ordered):
        scale = remaining_channels / sum(group_weights[pending.name] * pending.channels for pending in ordered[index:])
        group_ratios[group.name] = min(max(ratio, _MAX_GROUP_RATIO), scale * group_weights[group.name])
        remaining_channels = max(0.0, remaining_channels - group_ratios[group.name] * group.channels)
    return group_ratios


def compute_removed_ratio(groups: Sequence[Group], widths: Mapping[str, int]) -> float:
    total = sum(group.channels for group in groups)
    return sum((group.size - widths[group.name]) * group.unit_channels for group in groups) / max(total, 1)


def compute_widths_for_ratio(
    groups: Sequence[Group], ratio: float, multiple: int, group_ratios: GroupRatios | None = None
) -> dict[str, int]:
    """Return widths close to `group_ratios` (default: `ratio` for every group).

    Widths are rounded to `multiple`, which is halved until the overall ratio is within `RATIO_TOLERANCE`.
    """
    while True:
        widths, rounding_excess = {}, 0.0  # the excess counts the channels kept above the targets so far
        for group in sorted(groups, key=lambda group: -group.unit_channels):
            step, target_width = (
                compute_unit_step(group, multiple),
                group.size * (1 - (group_ratios[group.name] if group_ratios else ratio)),
            )
            while step > 1 and 2 * step > group.size:
                step //= 2
            rounded_down = max(step, int(target_width // step) * step)
            choices = (
                rounded_down,
                min(rounded_down + step, group.size) if target_width > rounded_down else rounded_down,
            )
            widths[group.name] = min(
                choices, key=lambda width: abs(rounding_excess + (width - target_width) * group.unit_channels)
            )
            rounding_excess += (widths[group.name] - target_width) * group.unit_channels
        exceeds_tolerance = group_ratios and any(
            abs(1 - widths[g.name] / g.size - group_ratios[g.name]) > _GROUP_TOLERANCE for g in groups
        )
        if multiple == 1 or (
            abs(compute_removed_ratio(groups, widths) - ratio) <= RATIO_TOLERANCE and not exceeds_tolerance
        ):
            return widths
        multiple //= 2
