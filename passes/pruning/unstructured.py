"""Unstructured pruning."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from slimc.ir.graph import Graph
from slimc.ir.nodes import get_module, get_qualified_name
from slimc.ir.ops.layers import WEIGHTED_LAYERS
from slimc.passes.base import GraphProperty, Pass
from slimc.passes.context import PassContext
from slimc.passes.pruning.allocation import matches_pattern


@dataclass(frozen=True)
class PruneWeights(Pass):
    """Zero the smallest weights and keep them zero. The model compresses better but runs no faster."""

    name: ClassVar[str] = "prune-weights"
    gives: ClassVar[tuple[GraphProperty, ...]] = (GraphProperty.SPARSE,)
    ratio: float | None = None  # includes the zeros from earlier passes
    count: int | None = None
    scope: Literal["global", "layer"] = "global"
    protect: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.require((self.ratio is None) != (self.count is None), "give either ratio or count")
        self.require(
            self.ratio is None or 0 <= self.ratio < 1, f"ratio must be at least 0 and below 1, got {self.ratio}"
        )
        self.require(self.count is None or self.count >= 0, f"count must be at least 0, got {self.count}")

    def check(self, context: PassContext) -> None:
        names = [get_qualified_name(node) for node in context.original.find_module_nodes(*WEIGHTED_LAYERS)]
        for pattern in self.protect:
            has_match = any(matches_pattern(name, pattern) for name in names)
            self.require(has_match, f"'{pattern}' in protect matches no layer with weights; `slimc inspect` lists them")
        self._group_weights(context.original)

    def _group_weights(self, graph: Graph) -> list[list[Tensor]]:
        """Return the sets of weight tensors that are ranked together."""
        nodes = [
            n
            for n in graph.find_module_nodes(*WEIGHTED_LAYERS)
            if not any(matches_pattern(get_qualified_name(n), p) for p in self.protect)
        ]
        weights = list(dict.fromkeys(get_module(node).weight for node in nodes))
        self.require(bool(weights), "no convolution or linear layer is left to prune; protect fewer")
        pools = [weights] if self.scope == "global" else [[weight] for weight in weights]
        min_size = min(sum(weight.numel() for weight in pool) for pool in pools)
        self.require(
            (self.count or 0) < min_size, f"count must be below {min_size} to leave a nonzero weight, got {self.count}"
        )
        return pools

    @torch.no_grad()
    def run(self, graph: Graph, context: PassContext) -> Graph:
        # Discard the earlier candidates, which are not sparse.
        graph = graph.copy().with_provenance(
            unpruned=graph.provenance.unpruned or graph, fallbacks=(), shallower_cuts=()
        )
        for pool in self._group_weights(graph):
            magnitudes = torch.cat([weight.abs().flatten() for weight in pool])
            count = round(self.ratio * len(magnitudes)) if self.ratio is not None else self.count or 0
            mask = torch.zeros(len(magnitudes), dtype=torch.bool)
            mask[magnitudes.topk(count, largest=False, sorted=False).indices] = True
            for weight, weight_mask in zip(pool, mask.split([weight.numel() for weight in pool]), strict=True):
                weight.masked_fill_(weight_mask.view(weight.shape), 0)
        return graph
