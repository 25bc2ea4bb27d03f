"""Channel label propagation, the state that the operators' channel rules update.

Each index of a prunable axis has an integer label, and a fixed-size axis has None. A channel rule returns the labels of
the operator's output, ties the labels that must be pruned together, and binds labels to slices of the weights.
"""

from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.fx import Node

from slimc.ir.nodes import get_shape

type Labels = NDArray[np.int64]
type Axes = list[Labels | None]


class Role(Enum):
    PRODUCES = "produces"  # filters that produce the channels
    CARRIES = "carries"  # per-channel values: biases, norm parameters, depthwise filters
    READS = "reads"  # weights that sum over the channels


@dataclass(frozen=True)
class Binding:
    """Index i of dimension `dim` of `tensor` belongs to `labels[i]`."""

    node: Node
    tensor: Tensor
    dim: int
    labels: Labels
    role: Role


class ChannelPropagator:
    def __init__(self) -> None:
        self.label_count = 0
        self.axes: dict[Node, Axes] = {}
        self.ties: list[tuple[Labels, Labels]] = []
        self.locks: list[tuple[Labels, Node, str]] = []
        self.bindings: list[Binding] = []
        self.pooled: list[Labels] = []  # labels under an unweighted mean or sum, which depends on their count
        self._bound_labels: dict[tuple[int, int], Labels] = {}

    def get_axes(self, node: Node) -> Axes:
        return list(self.axes[node])

    def allocate_labels(self, size: int) -> Labels:
        self.label_count += size
        return np.arange(self.label_count - size, self.label_count)

    def get_labels(self, node: Node, axis: int) -> Labels:
        """Return the labels of `axis`. A fixed-size axis gets new locked labels, so any label tied to it is locked."""
        labels = self.axes[node][axis]
        if labels is None:
            labels = self.allocate_labels(get_shape(node)[axis])
            self.lock_labels(labels, node, "tied to an axis of fixed size, such as the model's input")
        return labels

    def lock_labels(self, labels: Labels | None, node: Node, reason: str) -> None:
        if labels is not None:
            self.locks.append((labels, node, reason))

    def lock_other_axes(self, node: Node, value: Node, *kept_axes: int, reason: str = "used as a spatial axis") -> Axes:
        """Lock every axis of `value` except `kept_axes`, attributing the lock to `node`, and return the axes."""
        axes = self.get_axes(value)
        for axis in set(range(len(axes))) - {axis % len(axes) for axis in kept_axes}:
            self.lock_labels(axes[axis], node, reason)
            axes[axis] = None
        return axes

    def tie_labels(self, node: Node, *axes: Labels | None) -> Labels | None:
        """Tie index i of all `axes`. Return the common labels, or lock them and return None if any axis is None."""
        tracked = [labels for labels in axes if labels is not None]
        if not tracked:
            return None
        self.ties += [(tracked[0], labels) for labels in tracked[1:]]
        if len(tracked) == len(axes):
            return tracked[0]
        self.lock_labels(tracked[0], node, "combined with an axis of fixed size")
        return None

    def tie_slices(self, label_array: Labels, axis: int) -> Labels:
        """Tie all labels within each slice of `label_array` along `axis`, and return one label per slice."""
        slices = np.moveaxis(label_array, axis, 0).reshape(label_array.shape[axis], -1)
        self.ties.append((np.repeat(slices[:, 0], slices.shape[1]), slices.ravel()))
        return slices[:, 0]

    def tie_broadcast_axes(self, node: Node, *operands: tuple[Axes, tuple[int, ...]]) -> Axes:
        """Tie the axes of `operands` as broadcasting aligns them: from the last axis, skipping axes of size 1."""
        rank = max(len(axes) for axes, _ in operands)
        return [
            self.tie_labels(
                node, *(axes[-offset] for axes, size in operands if offset <= len(size) and size[-offset] > 1)
            )
            for offset in range(rank, 0, -1)
        ]

    def bind_tensor(
        self, node: Node, tensor: Tensor | None, dim: int, labels: Labels, role: Role = Role.CARRIES
    ) -> None:
        """Bind dimension `dim` of `tensor` to `labels`. All labels bound to the same tensor dimension are tied."""
        if tensor is not None:
            self.tie_labels(node, self._bound_labels.setdefault((id(tensor), dim), labels), labels)
            self.bindings.append(Binding(node, tensor, dim, labels, role))

    def mark_pooled(self, labels: Labels | None) -> None:
        if labels is not None:
            self.pooled.append(labels)
