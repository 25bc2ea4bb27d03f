"""Activation statistics for ranking channels, branches and gates, and the least-squares refit after pruning."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg import lapack
from torch import Tensor, nn
from torch.fx import Node

from slimc.evaluation.tasks import Task
from slimc.ir.channel_propagation import Labels, Role
from slimc.ir.channel_resize import Selection, count_unit_copies, prune_channels
from slimc.ir.graph import Graph
from slimc.ir.groups import Group, find_groups
from slimc.ir.nodes import get_first_input, get_module, get_shape
from slimc.ir.ops import movement, spatial
from slimc.ir.ops.layers import get_channel_axis
from slimc.passes.analysis.branches import find_branches, find_gates
from slimc.passes.analysis.gradient_probe import Edge, backpropagate_noise, flatten_spatial_axes, list_outgoing_edges
from slimc.passes.transforms.activations import find_smooth_activations

_MAX_COVARIANCE_CHANNELS = 4096  # no covariance matrix is kept for a layer with more input channels
_ROWS_PER_BATCH = 1024


@dataclass
class _InputStatistics:
    """Per-channel statistics of one layer's input."""

    fisher: Tensor  # squared output change if a channel is replaced by its mean
    sums: Tensor
    moments: Tensor | None
    row_count: int = 0

    @property
    def shrinkage(self) -> float:
        """Covariance shrinkage coefficient, which grows as the number of rows per channel falls."""
        return min(0.5, 1e-3 + 0.1 * len(self.sums) / self.row_count)


@dataclass(frozen=True)
class Ranking:
    order: Labels  # the group's unit indices, most important first
    loss_increase: np.ndarray  # element k is the loss increase from keeping only the first k units


def _find_unpooled_edge(node: Node) -> Edge:
    """Return the edge to estimate covariance on: before the global pool, if any, which has more rows per sample."""
    x = get_first_input(node)
    x = get_first_input(x) if x.target is movement.reshape and len(get_shape(x)) == 2 else x
    return (x, 0) if x.target is spatial.global_pool and get_shape(x)[0] == get_shape(node)[0] else (node, 0)


def _estimate_loss_increase(change: Tensor, gradient: Tensor | None) -> float:
    return 0.0 if gradient is None else float((change * gradient).flatten(1).sum(1).square().sum())


class ImportanceStatistics:
    """Statistics from one forward and backward pass over `batches`."""

    def __init__(
        self, graph: Graph, batches: Iterable[Sequence[Tensor]], bfloat16: bool = False, task: Task | None = None
    ) -> None:
        self.graph, self.channels = graph, find_groups(graph)
        self.branch_saliency = dict.fromkeys(find_branches(graph), 0.0)
        self.gate_saliency = dict.fromkeys(find_gates(graph), 0.0)  # of replacing a gate with its mean
        self.relu_saliency = dict.fromkeys(find_smooth_activations(graph), 0.0)  # of replacing an activation with ReLU
        consumers = {node for group in self.channels.prunable_groups for node in group.get_nodes(Role.READS)}
        self._input_statistics = {}
        for node in consumers:
            size = len(self._get_input_units(node))
            self._input_statistics[node] = _InputStatistics(
                torch.zeros(size),
                torch.zeros(size),
                torch.zeros(size, size) if size <= _MAX_COVARIANCE_CHANNELS else None,
            )
        edges = [*((node, 0) for node in consumers), *map(_find_unpooled_edge, consumers)]
        edges += [branch.edge for branch in (*self.branch_saliency, *self.gate_saliency)]
        edges += [edge for node in self.relu_saliency for edge in ((node, 0), *list_outgoing_edges(node))]
        for inputs in batches:
            probed = backpropagate_noise(graph, inputs, edges, bfloat16, task)
            edge_values = {edge: (x, gradient) for edge, x, gradient in probed}
            for node in consumers:
                self._accumulate_statistics(node, *edge_values[node, 0], edge_values[_find_unpooled_edge(node)][0])
            for branch in self.branch_saliency:
                self.branch_saliency[branch] += _estimate_loss_increase(*edge_values[branch.edge])
            for gate in self.gate_saliency:
                factors, gradient = edge_values[gate.edge]
                self.gate_saliency[gate] += _estimate_loss_increase(factors - factors.mean(0), gradient)
            for node in self.relu_saliency:
                for y, gradient in (edge_values[edge] for edge in list_outgoing_edges(node)):
                    self.relu_saliency[node] += _estimate_loss_increase(y - edge_values[node, 0][0].relu(), gradient)

    def _get_channel_axis(self, node: Node) -> int:
        return get_channel_axis(get_module(node), len(get_shape(node)))

    def _get_input_units(self, node: Node) -> Labels:
        units = self.channels.axes[get_first_input(node)][self._get_channel_axis(node)]
        assert units is not None
        return units

    def _accumulate_statistics(self, node: Node, x: Tensor, gradient: Tensor | None, unpooled: Tensor) -> None:
        statistics, rows = self._input_statistics[node], flatten_spatial_axes(x, self._get_channel_axis(node))
        if gradient is not None:
            statistics.fisher += (
                ((rows - rows.mean((0, 1))) * flatten_spatial_axes(gradient, self._get_channel_axis(node)))
                .sum(1)
                .square()
                .sum(0)
            )
        rows = (rows if unpooled is x else flatten_spatial_axes(unpooled, 1)).flatten(0, 1)
        rows = rows[:: len(rows) // _ROWS_PER_BATCH | 1]
        statistics.row_count += len(rows)
        statistics.sums += rows.sum(0)
        if statistics.moments is not None:
            statistics.moments.addmm_(rows.T, rows)

    def rank_units(self, group: Group) -> Ranking:
        """Rank units greedily by the weighted variance that earlier units leave unexplained (pivoted Cholesky)."""
        weighted_covariance = (
            torch.zeros(group.size, group.size, dtype=torch.float64) if group.size <= _MAX_COVARIANCE_CHANNELS else None
        )
        diagonal_terms = torch.zeros(group.size, dtype=torch.float64)
        for node in group.get_nodes(Role.READS):
            statistics, units = self._input_statistics[node], self._get_input_units(node)
            (columns,) = torch.from_numpy(np.isin(units, group.units)).nonzero(as_tuple=True)
            positions = torch.from_numpy(self.channels.position[units[columns.numpy()]])
            fisher = statistics.fisher[columns].double().nan_to_num()
            if (
                weighted_covariance is None
                or statistics.moments is None
                or len(columns) != group.size
                or not self._can_refit(node)
            ):
                diagonal_terms.index_add_(0, positions, fisher)
                continue
            mean = statistics.sums[columns].double() / statistics.row_count
            covariance = statistics.moments[columns][:, columns].double() / statistics.row_count - mean.outer(mean)
            weights = (fisher / covariance.diagonal().clamp(min=1e-12)).sqrt() * (covariance.diagonal() > 1e-10)
            weighted_covariance[positions[:, None], positions] += (
                (1 - statistics.shrinkage) * covariance * weights.outer(weights)
            )
            diagonal_terms.index_add_(0, positions, statistics.shrinkage * fisher)
        diagonal_terms += diagonal_terms.mean() * 1e-6 + 1e-30
        if weighted_covariance is None:
            explained, order = (part.numpy() for part in diagonal_terms.sort(descending=True))
        else:
            factor, pivots, rank, _ = lapack.dpstrf((weighted_covariance + diagonal_terms.diag()).numpy(), lower=True)
            explained, order = np.square(np.tril(factor)).sum(0) * (np.arange(group.size) < rank), pivots - 1
        return Ranking(order.astype(np.int64), np.append(np.cumsum(explained[::-1])[::-1], 0.0))

    def _can_refit(self, node: Node) -> bool:
        module = get_module(node)
        return isinstance(module, nn.Linear) or (isinstance(module, nn.Conv2d) and module.groups == 1)

    def prune_and_refit(self, kept: Selection) -> Graph:
        """Prune to `kept`, folding a least-squares estimate of the removed channels into each consumer's weights."""
        graph, copies = self.graph.copy(), count_unit_copies(self.channels, kept)
        use_counts = Counter(id(binding.tensor) for binding in self.channels.bindings if binding.role is Role.READS)
        for node, statistics in self._input_statistics.items():
            is_kept = torch.from_numpy(copies[self._get_input_units(node)] > 0)
            if (
                is_kept.all()
                or statistics.moments is None
                or not self._can_refit(node)
                or use_counts[id(get_module(node).weight)] > 1
            ):
                continue
            moments = statistics.moments.double()[is_kept]
            kept_moments = moments[:, is_kept]
            kept_moments.diagonal().mul_(1 + 0.1 * statistics.shrinkage).add_(
                1e-6 * kept_moments.diagonal().mean() + 1e-20
            )
            estimate = torch.linalg.solve(kept_moments, moments[:, ~is_kept]).float()
            weight = graph.module.get_submodule(str(node.target)).get_parameter("weight").data.movedim(1, -1)
            weight[..., is_kept] += weight[..., ~is_kept] @ estimate.T
        return prune_channels(graph, kept)
