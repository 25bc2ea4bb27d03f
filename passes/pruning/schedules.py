"""Pruning schedules (gradual and iterative), and backtracking after excessive pruning."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

from slimc.ir.graph import Graph
from slimc.passes.base import GraphProperty, Pass
from slimc.passes.context import PassContext
from slimc.passes.distillation.distill import Distill
from slimc.passes.pruning.channels import ChannelPruner, PruneChannels

_MAX_RATIO = 0.9  # final ratio if every round stays within max_drop
_EXPECTED_ROUND_COUNT = 4


@dataclass(frozen=True)
class _PruningSchedule(Pass):
    """Base class of schedules. Only the pruning and training steps are recorded in the resolved plan."""

    gives: ClassVar[tuple[GraphProperty, ...]] = (GraphProperty.PRUNED,)
    cut: PruneChannels = field(default_factory=PruneChannels)
    recovery: Distill = field(default_factory=Distill)

    def __post_init__(self) -> None:
        self.require(not (self.cut.is_exact or self.cut.regions), "cut cannot have threshold, widths, keep or regions")

    def check(self, context: PassContext) -> None:
        self.cut.check_feasibility(context)
        self.recovery.check(context)

    def find_required_ratio(self, pruner: ChannelPruner, context: PassContext) -> float | None:
        ratio = self.cut.get_fixed_ratio(context)
        return pruner.find_ratio_for_budgets() if ratio is None and context.constraints.has_budget else ratio

    def prune_to_required_ratio(self, graph: Graph, context: PassContext) -> Graph:
        """Prune to the required ratio, recomputed because earlier steps changed the widths."""
        pruner = ChannelPruner(self.cut, graph, context)
        return pruner.prune_to_ratio(self.find_required_ratio(pruner, context) or 0.0)


def _is_ratio_reached(start: float, end: float, context: PassContext) -> bool:
    if end <= start:
        context.note("Nothing was pruned: the model already meets the requested ratio or budget.")
    return end <= start


@dataclass(frozen=True)
class PruneGradually(_PruningSchedule):
    """Prune in `cuts` steps of decreasing size during one recovery run."""

    name: ClassVar[str] = "prune-gradually"
    cuts: int = 6
    span: float = 0.5  # fraction of the recovery run before the last pruning step

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.cuts >= 2, f"cuts must be at least 2, got {self.cuts}")
        self.require(0 < self.span < 1, f"span must be greater than 0 and below 1, got {self.span}")

    def check(self, context: PassContext) -> None:
        self.cut.check(context)
        self.recovery.check(context)

    def get_time_weight(self, context: PassContext) -> float:
        return self.recovery.get_time_weight(context)

    def run(self, graph: Graph, context: PassContext) -> Graph:
        first_pruner = ChannelPruner(self.cut, graph, context)
        start, required = first_pruner.scope.compute_pruned_ratio({}), self.find_required_ratio(first_pruner, context)
        end = (self.cut.default_ratio or 0.0) if required is None else required
        if _is_ratio_reached(start, end, context):
            return graph.with_provenance(shallower_cuts=())
        shallower_cuts = first_pruner.list_backtrack_candidates(end) if required is None else ()
        ratios = [end - (end - start) * (1 - index / self.cuts) ** 2 for index in range(1, self.cuts)]
        graph = first_pruner.prune_to_ratio(ratios[0]).with_provenance(shallower_cuts=shallower_cuts)
        recovery, fraction = self.recovery.tune_options(graph, context.score(graph), context), self.span / len(ratios)
        seconds = fraction * context.seconds_left
        for index, ratio in enumerate(ratios):
            graph = ChannelPruner(self.cut, graph, context).prune_to_ratio(ratio) if index else graph
            graph = recovery.scale_duration(fraction).train(graph, context, min(seconds, context.seconds_left)).graph
        graph = (
            ChannelPruner(self.cut, graph, context).prune_to_ratio(end)
            if required is None
            else self.prune_to_required_ratio(graph, context)
        )
        return context.apply(recovery.scale_duration(1 - self.span), graph)


@dataclass(frozen=True)
class PruneInRounds(_PruningSchedule):
    """Prune and recover in rounds, up to `--prune` or the budgets, or else while within `--max-drop`."""

    name: ClassVar[str] = "prune-in-rounds"
    first: float = 0.25
    step: float = 0.15

    def __post_init__(self) -> None:
        super().__post_init__()
        for option, value in (("first", self.first), ("step", self.step)):
            self.require(0.01 <= value < 1, f"{option} must be at least 0.01 and below 1, got {value}")

    def get_time_weight(self, context: PassContext) -> float:
        return _EXPECTED_ROUND_COUNT * self.recovery.get_time_weight(context)

    def run(self, graph: Graph, context: PassContext) -> Graph:
        graph = graph.with_provenance(shallower_cuts=())
        pruner = ChannelPruner(self.cut, graph, context)
        start, required = pruner.scope.compute_pruned_ratio({}), self.find_required_ratio(pruner, context)
        end = (self.cut.default_ratio or _MAX_RATIO) if required is None else required
        if _is_ratio_reached(start, end, context):
            return graph
        intermediate_ratios = (self.first + index * self.step for index in range(math.ceil(1 / self.step)))
        ratios = [*(ratio for ratio in intermediate_ratios if start < ratio < end - self.step / 3), end]
        for index, ratio in enumerate(ratios):
            if ratio == required and index:
                pruned = self.prune_to_required_ratio(graph, context)
            else:
                pruned = (ChannelPruner(self.cut, graph, context) if index else pruner).prune_to_ratio(ratio)
            # The last round gets twice the time of the others.
            seconds = context.seconds_left / (len(ratios) - index + 1) * (2 if ratio == end else 1)
            pruned = context.apply(self.recovery, pruned, seconds)
            drop = context.add_to_curve(pruned, context.latency(pruned), f"round {index + 1}").drop
            if required is None:
                if drop > context.constraints.max_drop:
                    context.note(f"The round at {ratio:.0%} lost {drop:.1f} points, so slimc stepped back from it.")
                    return context.apply(self.recovery, graph) if index else graph
                pruned = pruned.with_provenance(fallbacks=(*pruned.provenance.fallbacks, graph))
            graph = pruned
        return graph


@dataclass(frozen=True)
class StepBack(Pass):
    """If pruning by `default_ratio` exceeded `--max-drop`, retry with lower ratios."""

    name: ClassVar[str] = "step-back"
    recovery: Distill = field(default_factory=Distill)

    def check(self, context: PassContext) -> None:
        self.recovery.check(context)

    def get_time_weight(self, context: PassContext) -> float:
        return 0.0 if context.constraints.fixes_pruning_amount else self.recovery.get_time_weight(context)

    def run(self, graph: Graph, context: PassContext) -> Graph:
        candidates = graph.provenance.shallower_cuts
        if not candidates:
            return graph
        fallbacks = (*graph.provenance.fallbacks, candidates[-1]())
        best, min_drop = graph, (initial_drop := context.score(graph).drop)
        for create_candidate in candidates:
            if min_drop <= context.constraints.max_drop:
                break
            candidate = context.apply(self.recovery, create_candidate(), context.seconds_left / 2)
            if (drop := context.score(candidate).drop) < min_drop:
                best, min_drop = candidate, drop
        if best is not graph:
            context.note(
                f"Pruning lost {initial_drop:.1f} points after recovery, so slimc stepped back to a lower ratio."
            )
        return best.with_provenance(fallbacks=fallbacks, shallower_cuts=())
