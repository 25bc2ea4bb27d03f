"""Channel dependency analysis: finds the channels that must be kept or pruned together."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch.fx import Node

from slimc.ir.channel_propagation import Axes, Binding, ChannelPropagator, Labels, Role
from slimc.ir.graph import Graph
from slimc.ir.nodes import get_constant, get_qualified_name, get_shape
from slimc.ir.ops import get_op


@dataclass(eq=False)
class Group:
    """A set of interchangeable units that occur in the same tensor axes.

    A unit is the smallest removable set of channels: one channel for most layers, and several for an attention head or
    one group of a grouped convolution.
    """

    name: str
    units: Labels
    unit_channels: int  # channels per unit in the first layer that produces the group
    lock: tuple[str, str] | None  # (layer name, reason) if the group cannot be pruned
    pooled: bool  # a norm or mean reduces over the channels, so adding even a zero channel changes the result
    bindings: list[Binding] = field(default_factory=list)

    @property
    def size(self) -> int:
        return len(self.units)

    @property
    def channels(self) -> int:
        return self.size * self.unit_channels

    def get_nodes(self, role: Role) -> list[Node]:
        return list(dict.fromkeys(binding.node for binding in self.bindings if binding.role is role))


@dataclass(eq=False)
class ChannelAnalysis:
    """The channel groups of one graph. The labels in `axes` and `bindings` are unit indices."""

    groups: list[Group]
    axes: dict[Node, Axes]
    bindings: list[Binding]
    group_index: Labels  # index into `groups` for each unit; -1 if no layer produces the unit
    position: Labels  # index of each unit within its group

    @property
    def prunable_groups(self) -> list[Group]:
        return [group for group in self.groups if group.lock is None]

    @property
    def locked_groups(self) -> list[Group]:
        return [group for group in self.groups if group.lock is not None]

    def find_groups_containing(self, units: Labels | None) -> list[Group]:
        return [] if units is None else [self.groups[i] for i in np.unique(self.group_index[units]) if i >= 0]


def _propagate_channels(graph: Graph) -> ChannelPropagator:
    propagator = ChannelPropagator()
    for node in graph.nodes:
        if (op := get_op(node)) is not None:
            propagator.axes[node] = op.propagate_channels(propagator, node)
        elif (tensor := get_constant(node)) is not None:
            propagator.axes[node] = [propagator.allocate_labels(size) if size > 1 else None for size in tensor.shape]
            for dim, labels in enumerate(propagator.axes[node]):
                if labels is not None:
                    propagator.bind_tensor(node, tensor, dim, labels)
        elif node.op == "placeholder":
            propagator.axes[node] = [None] * len(get_shape(node))
    for node in graph.outputs:
        propagator.lock_other_axes(node, node, reason="they are the model's output")
    return propagator


def find_groups(graph: Graph) -> ChannelAnalysis:
    """Merge tied channel labels into units, and partition the units into groups."""
    propagator = _propagate_channels(graph)
    left, right = (np.concatenate([np.empty(0, np.int64), *(tie[side] for tie in propagator.ties)]) for side in (0, 1))
    adjacency = coo_array(
        (np.ones(len(left), bool), (left, right)), shape=(propagator.label_count, propagator.label_count)
    )
    unit_count, unit_by_label = connected_components(adjacency, directed=False)

    axes = {
        node: [None if a is None else unit_by_label[a] for a in node_axes]
        for node, node_axes in propagator.axes.items()
    }
    bindings = [replace(binding, labels=unit_by_label[binding.labels]) for binding in propagator.bindings]
    lock_index_by_unit, pooled = np.full(unit_count, -1), np.zeros(unit_count, bool)
    for index, (labels, _, _) in reversed(list(enumerate(propagator.locks))):
        lock_index_by_unit[unit_by_label[labels]] = index
    for labels in propagator.pooled:
        pooled[unit_by_label[labels]] = True

    # Units are interchangeable if they occur equally often in the same axes. A sum of random keys hashes the counts.
    rng = np.random.default_rng(0)
    signature = (lock_index_by_unit >= 0).astype(np.int64)
    for units in (units for node_axes in axes.values() for units in node_axes if units is not None):
        np.add.at(signature, units, rng.integers(2**40))

    analysis = ChannelAnalysis([], axes, bindings, np.full(unit_count, -1), np.zeros(unit_count, np.int64))
    group_counts: dict[str, int] = defaultdict(int)
    for binding in (binding for binding in bindings if binding.role is Role.PRODUCES):
        unassigned = binding.labels[analysis.group_index[binding.labels] < 0]
        for key in dict.fromkeys(signature[unassigned].tolist()):
            members = unassigned[signature[unassigned] == key]
            units = np.array(list(dict.fromkeys(members.tolist())))
            lock = None
            if lock_index_by_unit[units[0]] >= 0:
                _, locking_node, reason = propagator.locks[lock_index_by_unit[units[0]]]
                lock = get_qualified_name(locking_node), reason
            elif len(units) == 1:
                lock = get_qualified_name(binding.node), "they can only be removed all together"
            name = get_qualified_name(binding.node)
            group_counts[name] += 1
            analysis.group_index[units], analysis.position[units] = len(analysis.groups), np.arange(len(units))
            name = name if group_counts[name] == 1 else f"{name}:{group_counts[name]}"
            width = max(
                int((axis_units == units[0]).sum()) for axis_units in axes[binding.node] if axis_units is not None
            )
            analysis.groups.append(Group(name, units, width, lock, bool(pooled[units].any())))
    for binding in bindings:
        for group in analysis.find_groups_containing(binding.labels):
            group.bindings.append(binding)
    return analysis
