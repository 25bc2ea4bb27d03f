"""Channel pruning and widening: each unit is removed, kept or duplicated."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx import Node

from slimc.ir.channel_propagation import Labels, Role
from slimc.ir.graph import Graph
from slimc.ir.groups import ChannelAnalysis, Group, find_groups
from slimc.ir.nodes import get_shape
from slimc.ir.ops import get_op

type Selection = Mapping[str, Sequence[int] | NDArray[np.int64]]  # group name -> indices of the units to keep


def count_unit_copies(analysis: ChannelAnalysis, kept: Selection) -> Labels:
    """Return the copy count of each unit: 1 if it is kept, 0 if it is pruned."""
    copies = np.ones(len(analysis.group_index), np.int64)
    prunable_groups = {group.name: group for group in analysis.prunable_groups}
    for name, indices in kept.items():
        if not len(indices):
            raise ValueError(f"kept[{name!r}] is empty, but a group must keep at least one unit")
        copies[prunable_groups[name].units] = 0
        copies[prunable_groups[name].units[np.asarray(indices)]] = 1
    return copies


def prune_channels(graph: Graph, kept: Selection) -> Graph:
    """Return a copy of `graph` with only the `kept` units in the named groups.

    Its outputs equal those of `graph` with the pruned units zeroed at the layers that read them.
    """
    graph = graph.copy()
    analysis = find_groups(graph)
    return _resize_channels(graph, analysis, count_unit_copies(analysis, kept))


def can_widen(group: Group) -> bool:
    return group.lock is None and not group.pooled and all(np.diff(b.labels).all() for b in group.bindings)


def widen_channels(graph: Graph, extra: Mapping[str, int]) -> Graph:
    """Return a copy of `graph` with `extra[name]` more units in each named group, and the same outputs.

    The new units duplicate the last unit and are read with zero weights, so activation ranges do not change.
    """
    graph = graph.copy()
    analysis = find_groups(graph)
    copies = np.ones(len(analysis.group_index), np.int64)
    for group in analysis.prunable_groups:
        copies[group.units[-1]] += extra.get(group.name, 0)
    return _resize_channels(graph, analysis, copies)


def _resize_channels(graph: Graph, analysis: ChannelAnalysis, copies: Labels) -> Graph:
    # If a tied weight both produces and reads the channels, READS takes precedence, so that duplicates are zeroed.
    sorted_bindings = sorted(analysis.bindings, key=lambda binding: binding.role is Role.READS)
    for binding in {(id(b.tensor), b.dim): b for b in sorted_bindings}.values():
        if (copies[binding.labels] != 1).any():
            index = torch.from_numpy(np.repeat(np.arange(len(binding.labels)), copies[binding.labels]))
            values = binding.tensor.data.index_select(binding.dim, index)
            if binding.role is Role.READS:
                values.index_fill_(binding.dim, torch.nonzero(index.diff() == 0).flatten() + 1, 0)
            binding.tensor.data, binding.tensor.grad = values, None  # in place, so that tied weights stay tied

    cumulative_widths: dict[tuple[Node, int], Labels] = {}

    def get_new_width(node: Node, axis: int, stop: int | None = None) -> int:
        stop = get_shape(node)[axis] if stop is None else stop
        if (units := analysis.axes[node][axis]) is None:
            return stop
        if (node, axis) not in cumulative_widths:
            cumulative_widths[node, axis] = np.concatenate([[0], np.cumsum(copies[units])])
        return int(cumulative_widths[node, axis][stop])

    for node in graph.nodes:
        if (op := get_op(node)) is not None and op.resize is not None:
            op.resize(node, get_new_width)
    return graph.recompile_and_infer_shapes()
