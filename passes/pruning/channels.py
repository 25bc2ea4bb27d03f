"""Channel pruning: to a ratio, a score threshold, given widths or the budgets."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Literal, Self

import numpy as np

from slimc.ir.channel_resize import Selection, prune_channels
from slimc.ir.graph import Graph
from slimc.passes.analysis.gradient_probe import sample_batches, sample_inputs
from slimc.passes.base import GraphProperty, Pass, has_property
from slimc.passes.context import PassContext, append_history
from slimc.passes.pruning import importance
from slimc.passes.pruning.allocation import RATIO_TOLERANCE, PruningScope, check_patterns
from slimc.passes.pruning.latency_model import WidthLatencyModel, Widths, compute_pruning_order
from slimc.passes.pruning.reconstruction import ImportanceStatistics, Ranking
from slimc.passes.pruning.sensitivity import create_training_evaluator, measure_sensitivities
from slimc.train.batchnorm_sparsity import compute_near_zero_fraction

logger = logging.getLogger(__name__)

# A dense-prediction model has many outputs per sample, so it needs fewer samples.
IMPORTANCE_SAMPLE_COUNT, _DENSE_PREDICTION_SAMPLE_COUNT = 96, 40
_MAX_LATENCY_CORRECTIONS = 5
_BISECTION_STEPS = 7
_INSPECT_HINT = "`slimc inspect` lists the groups"
_BACKTRACK_FRACTIONS = (2 / 3, 1 / 3)  # of the increase in the pruning ratio


@dataclass(frozen=True)
class PruneChannels(Pass):
    """Remove channels. If no option sets the amount, `--prune` or the budgets do."""

    name: ClassVar[str] = "prune-channels"
    gives: ClassVar[tuple[GraphProperty, ...]] = (GraphProperty.PRUNED,)
    ratio: float | None = None  # of the original model's unlocked channels, including earlier pruning
    widths: dict[str, int] | None = None  # units to keep, by group
    importance: str | Callable[[Any], Any] = "reconstruction"
    min_near_zero: float | None = None  # minimum fraction of near-zero BatchNorm scales to use bn-scale
    refit: bool = True
    default_ratio: float | None = None  # used if nothing else sets the amount; step-back may lower it
    threshold: float | None = None
    keep: dict[str, tuple[int, ...]] | None = None  # indices of the units to keep, by group
    regions: dict[str, float] | None = None
    protect: tuple[str, ...] | None = None
    allocation: Literal["uniform", "global", "sensitivity"] | None = None
    residual: Literal["together", "whole", "uniform"] | None = None

    def __post_init__(self) -> None:
        ratios = self.ratio or 0, self.default_ratio or 0, *(self.regions or {}).values()
        for ratio in ratios:
            self.require(0 <= ratio < 1, f"a ratio must be at least 0 and below 1, got {ratio}")
        amounts = self.ratio, self.threshold, self.widths, self.keep
        self.require(amounts.count(None) >= 3, "give only one of ratio, threshold, widths and keep")
        self.require(
            (self.widths, self.keep) == (None, None) or not self._has_allocation_options,
            "widths and keep cannot be combined with regions, protect, allocation or residual",
        )
        known = ("reconstruction", importance.TAYLOR, *importance.CRITERIA)
        self.require(
            callable(self.importance) or self.importance in known,
            f"importance must be one of {', '.join(known)}, got {self.importance!r}",
        )
        if self.min_near_zero is not None:
            uses_bn_scale = self.importance == "bn-scale" and self.threshold is None
            self.require(uses_bn_scale, "min_near_zero requires importance = bn-scale and no threshold")
            self.require(0 <= self.min_near_zero <= 1, f"min_near_zero must be from 0 to 1, got {self.min_near_zero}")
        self.require(
            not hasattr(self.importance, "_prepare_model"), "OBDC needs Torch-Pruning's own pruner; use taylor"
        )

    @property
    def _has_allocation_options(self) -> bool:
        return bool(self.regions or self.protect or self.allocation or self.residual in ("whole", "uniform"))

    @property
    def is_exact(self) -> bool:
        return (self.threshold, self.widths, self.keep) != (None, None, None)

    def resolve_importance(self, graph: Graph, context: PassContext) -> Self:
        """Fall back to `reconstruction` if fewer than `min_near_zero` of the BatchNorm scales are near zero."""
        if not self.min_near_zero or compute_near_zero_fraction(graph) >= self.min_near_zero:
            return self
        context.note("Too few BatchNorm scales are near zero for bn-scale, so channels were ranked by reconstruction.")
        return replace(self, importance="reconstruction", min_near_zero=None)

    def get_fixed_ratio(self, context: PassContext) -> float | None:
        return None if self.is_exact else context.constraints.prune if self.ratio is None else self.ratio

    def build_scope(self, graph: Graph, context: PassContext) -> PruningScope:
        return PruningScope.from_graph(graph, context.original, self.regions or {}, self.protect or (), self.residual)

    def check(self, context: PassContext) -> None:
        self.require(
            self.is_exact
            or context.constraints.fixes_pruning_amount
            or (self.ratio, self.default_ratio, self.regions) != (None,) * 3,
            "the pruning amount is not set; give ratio, --prune, or a budget such as --latency-ms",
        )
        self.check_feasibility(context)

    def check_feasibility(self, context: PassContext) -> None:
        check_patterns(context.original, self.regions or (), self.protect or ())
        if (ratio := self.get_fixed_ratio(context)) is not None:
            scope = self.build_scope(context.original, context)
            self._require_ratio(scope, scope.allocate_widths(ratio, context.target.width_multiple), ratio)

    def _require_ratio(self, scope: PruningScope, widths: Widths, ratio: float) -> None:
        self.require(
            bool(scope.unlocked_groups) or ratio <= RATIO_TOLERANCE,
            "the model has no channels that can be removed; `slimc inspect` says what is locked and why",
        )
        removed = scope.compute_pruned_ratio(widths)
        self.require(
            abs(removed - ratio) <= RATIO_TOLERANCE or (not widths and scope.pruned_channel_count > 0),
            f"a ratio of {ratio:.0%} is not reachable; the nearest is {removed:.0%} of the unlocked channels",
        )

    def run(self, graph: Graph, context: PassContext) -> Graph:
        ratio, graph = self.get_fixed_ratio(context), graph.with_provenance(shallower_cuts=())
        if ratio is not None or self.is_exact:
            graph = graph.with_provenance(fallbacks=())  # a fallback would undo pruning that the user fixed
        to_budget = ratio is None and not self.is_exact and context.constraints.has_budget
        if to_budget and not self.regions and not context.exceeds_size_budget(graph):
            if context.constraints.latency_ms is None:
                context.note("Nothing was pruned: in int8 the model is within the size budget.")
            if context.constraints.latency_ms is None or is_within_latency_budget(graph, context):
                return graph
        pruner = ChannelPruner(self, graph, context)
        if self.is_exact:
            return self._prune_exactly(pruner, context)
        if ratio is not None:
            widths = pruner.allocate_widths(ratio)
            self._require_ratio(pruner.scope, widths, ratio)
            return pruner.prune_to_widths(widths)
        if not to_budget:
            ratio = self.default_ratio or 0.0
            return pruner.prune_to_ratio(ratio).with_provenance(shallower_cuts=pruner.list_backtrack_candidates(ratio))
        if context.constraints.latency_ms is None or self._has_allocation_options or context.exceeds_size_budget(graph):
            return pruner.prune_to_ratio(pruner.find_ratio_for_budgets())
        return pruner.prune_to_latency(context.constraints.target_ms, context.latency(graph), 0.0, verify_latency=True)

    def _prune_exactly(self, pruner: ChannelPruner, context: PassContext) -> Graph:
        if self.threshold is not None:
            return pruner.prune_to_widths(
                pruner.scope.allocate_widths_by_threshold(pruner.scores, self.threshold, context.target.width_multiple)
            )
        sizes = {group.name: group.size for group in pruner.groups}
        if self.keep is not None:
            for name, kept in self.keep.items():
                self.require(name in sizes, f"keep contains the unknown group '{name}'; {_INSPECT_HINT}")
                self.require(bool(kept), f'keep["{name}"] is empty; keep at least one unit')
                invalid = sorted({*kept} - {*range(sizes[name])})
                self.require(not invalid, f'keep["{name}"] contains {invalid}; valid indices: 0 to {sizes[name] - 1}')
            return append_history(pruner.prune_to_selection(self.keep), self)
        assert self.widths is not None
        for name, width in self.widths.items():
            self.require(name in sizes, f"widths contains the unknown group '{name}'; {_INSPECT_HINT}")
            self.require(0 < width <= sizes[name], f'widths["{name}"] must be from 1 to {sizes[name]}, got {width}')
        return pruner.prune_to_widths(self.widths)


def is_within_latency_budget(graph: Graph, context: PassContext) -> bool:
    context.profiler.select_implementations(graph)
    latency, budget = context.latency(graph), context.constraints.latency_ms
    if budget is None or not context.constraints.fits_latency(latency):
        return False
    context.note(f"Nothing was pruned: in int8 the model takes {latency:.3g} ms, within the {budget:g} ms budget.")
    return True


class ChannelPruner:
    """Ranks the channels of a graph once, and prunes it to any ratio, widths or latency."""

    def __init__(self, options: PruneChannels, graph: Graph, context: PassContext) -> None:
        options = options.resolve_importance(graph, context)
        self._options, self._context, self.graph = options, context, graph
        device_config, seed = context.trainer.device_config, context.seed + len(graph.history)
        with context.progress.open_bar("ranking channels"):
            count = _DENSE_PREDICTION_SAMPLE_COUNT if context.trainer.task.dense_prediction else IMPORTANCE_SAMPLE_COUNT
            batches = sample_inputs(graph, context.data.train, count, seed)
            self.statistics = ImportanceStatistics(
                graph, batches, device_config.bfloat16 and device_config.device.type == "cpu", context.trainer.task
            )
        self.groups = self.statistics.channels.prunable_groups
        if options.importance == "reconstruction":
            self.rankings = {group.name: self.statistics.rank_units(group) for group in self.groups}
        else:
            labelled = sample_batches(graph, context.data.train, IMPORTANCE_SAMPLE_COUNT, seed)
            scores = importance.score_all_groups(graph, options.importance, labelled, context.trainer.task)
            self.rankings = {name: _rank_by_score(values) for name, values in scores.items()}

    @cached_property
    def latency_model(self) -> WidthLatencyModel:
        return WidthLatencyModel(self.graph, self.statistics.channels, self._context)

    @cached_property
    def scope(self) -> PruningScope:
        return self._options.build_scope(self.graph, self._context)

    @cached_property
    def scores(self) -> dict[str, np.ndarray]:
        """Per-channel score of each group's units, in ranking order."""
        return {
            group.name: -np.diff(self.rankings[group.name].loss_increase) / group.unit_channels for group in self.groups
        }

    @cached_property
    def _suggested_ratios(self) -> dict[str, float]:
        evaluator = create_training_evaluator(self.graph, self._context)
        sensitivities = measure_sensitivities(
            self.graph, evaluator, self._context.trainer.device_config, self._context.progress
        )
        return {entry.group: entry.ratio for entry in sensitivities}

    def allocate_widths(self, ratio: float) -> dict[str, int]:
        multiple, group_weights = self._context.target.width_multiple, None
        if self._options.allocation == "global":
            group_weights = self.scope.compute_global_ratios(
                self.scores, self.scope.compute_open_ratio(ratio, multiple)
            )
        elif self._options.allocation == "sensitivity":
            group_weights = self._suggested_ratios
        elif "uniform" in (self._options.allocation, self._options.residual):
            group_weights = dict.fromkeys(self.rankings, 1.0)
        return self.scope.allocate_widths(ratio, multiple, group_weights)

    def prune_to_ratio(self, ratio: float) -> Graph:
        return self.prune_to_widths(self.allocate_widths(ratio))

    def list_backtrack_candidates(self, ratio: float) -> tuple[Callable[[], Graph], ...]:
        """Return factories of graphs pruned to decreasing ratios below `ratio`. The last one prunes nothing."""
        current_ratio = self.scope.compute_pruned_ratio({})
        ratios = [current_ratio + fraction * (ratio - current_ratio) for fraction in (*_BACKTRACK_FRACTIONS, 0.0)]
        return (
            tuple(partial(self.prune_to_ratio, lower_ratio) for lower_ratio in ratios) if ratio > current_ratio else ()
        )

    def find_ratio_for_budgets(self, include_latency: bool = True) -> float:
        """Bisect for the lowest ratio that meets every budget. Returns 1.0 if none does."""
        context = self._context
        is_timed = include_latency and context.constraints.latency_ms is not None
        context.profiler.select_implementations(self.graph)

        def meets_budgets(ratio: float) -> bool:
            candidate = prune_channels(
                self.graph, {name: range(width) for name, width in self.allocate_widths(ratio).items()}
            )
            if context.exceeds_size_budget(candidate):
                return False
            return not is_timed or context.latency(candidate) <= context.constraints.target_ms

        low, high = self.scope.compute_pruned_ratio({}), 1.0
        if meets_budgets(low):
            return low
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            low, high = (low, middle) if meets_budgets(middle) else (middle, high)
        return high

    def prune_to_selection(self, kept: Selection) -> Graph:
        # Refitting would overwrite the zeros of a sparse graph.
        refits = self._options.refit and not has_property(GraphProperty.SPARSE, self.graph)
        return self.statistics.prune_and_refit(kept) if refits else prune_channels(self.graph, kept)

    def prune_to_widths(self, widths: Widths) -> Graph:
        widths = {name: width for name, width in widths.items() if width < len(self.rankings[name].order)}
        if not widths:
            return self.graph
        kept = {name: self.rankings[name].order[:width] for name, width in widths.items()}
        step = PruneChannels(widths=widths, importance=self._options.importance, refit=self._options.refit)
        if callable(step.importance):  # a callable cannot be serialized, so record the selected indices
            step = PruneChannels(
                keep={name: tuple(sorted(map(int, indices))) for name, indices in kept.items()}, refit=step.refit
            )
        return append_history(self.prune_to_selection(kept), step)

    def prune_to_latency(
        self, target_ms: float, current_ms: float, min_fraction: float, verify_latency: bool = False
    ) -> Graph:
        """Prune with the lowest loss increase to an estimated latency of `target_ms`, or as far as possible.

        With `verify_latency`, candidates are timed to correct the estimate, and the widest within `target_ms` is
        returned.
        """
        latency_model, multiple = self.latency_model, self._context.target.width_multiple
        path = [
            latency_model.widths,
            *compute_pruning_order(self.groups, self.rankings, latency_model, multiple, min_fraction),
        ]

        def find_index(ms: float, reference_index: int, reference_ms: float) -> int:
            cost = ms / reference_ms * latency_model.estimate_total_ms(path[reference_index])
            return min(
                len(path) - 1, bisect_left(path, -cost, key=lambda widths: -latency_model.estimate_total_ms(widths))
            )

        index = find_index(target_ms, 0, current_ms)
        slow_index, fast_index = 0, len(path) - 1
        for _ in range(_MAX_LATENCY_CORRECTIONS if verify_latency else 0):
            candidate = prune_channels(self.graph, {name: range(width) for name, width in path[index].items()})
            ms = current_ms * self._context.measure_latency_ratio(candidate, self.graph)
            logger.debug("Pruning step %d of %d: %.3g ms, target %.3g ms", index, len(path) - 1, ms, target_ms)
            slow_index, fast_index = (slow_index, index) if ms <= target_ms else (index, fast_index)
            if fast_index - slow_index <= 1 or 0.97 * target_ms < ms <= target_ms:
                break
            index = min(max(find_index(0.99 * target_ms, index, ms), slow_index + 1), fast_index - 1)
        else:
            fast_index = min(
                fast_index, find_index(0.95 * target_ms, index, ms) if verify_latency and ms > target_ms else index
            )
        return self.prune_to_widths(path[fast_index])


def _rank_by_score(scores: np.ndarray) -> Ranking:
    return Ranking(np.argsort(-scores, kind="stable"), np.append(np.cumsum(np.sort(scores), dtype=float)[::-1], 0.0))
