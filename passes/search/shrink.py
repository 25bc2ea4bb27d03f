"""The default compression pass."""

from dataclasses import dataclass
from typing import ClassVar

from slimc.ir.graph import Graph
from slimc.passes.base import GraphProperty, Pass
from slimc.passes.context import PassContext
from slimc.passes.pruning.channels import ChannelPruner, PruneChannels
from slimc.passes.search.recovery import RECOVERY
from slimc.passes.search.search import Search
from slimc.passes.transforms.batchnorm_reestimation import RestateNorms


@dataclass(frozen=True)
class Shrink(Pass):
    """Prune to `--prune` or a size budget and distill; otherwise search. Skipped with synthetic data."""

    name: ClassVar[str] = "shrink"
    gives: ClassVar[tuple[GraphProperty, ...]] = (GraphProperty.PRUNED,)
    time_share: ClassVar[float] = Search.time_share

    def run(self, graph: Graph, context: PassContext) -> Graph:
        if context.constraints.prune is not None:
            return (
                context.manager.run([RestateNorms(), PruneChannels(), RECOVERY], graph, context)
                if context.constraints.prune
                else graph
            )
        if context.data.kind == "synthetic":
            context.note("Nothing was pruned, since without real images the loss of accuracy cannot be measured.")
            return graph
        budget_ms = context.constraints.latency_ms
        if context.exceeds_size_budget(graph):
            pruner = ChannelPruner(PruneChannels(), context.apply(RestateNorms(), graph), context)
            graph = pruner.prune_to_ratio(pruner.find_ratio_for_budgets(include_latency=False))
            if context.fits_latency_budget(graph):
                return context.apply(RECOVERY, graph)
        elif budget_ms is None and context.constraints.has_budget:
            return context.apply(PruneChannels(), graph)  # only adds the note that nothing was pruned
        return context.apply(Search(), graph)
