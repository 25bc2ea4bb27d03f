"""An anytime search over width, depth, resolution and activations, with recovery between its steps."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from slimc.ir.graph import Graph
from slimc.passes.base import Pass
from slimc.passes.context import PassContext, PassInterrupted
from slimc.passes.pruning.channels import PruneChannels, is_within_latency_budget
from slimc.passes.quantization.calibrate import Calibrate
from slimc.passes.search import policy
from slimc.passes.search.candidates import LEVERS
from slimc.passes.search.config import CONFIG
from slimc.passes.search.trial_runner import TrialRunner
from slimc.passes.search.trials import select_fastest_trial, select_most_accurate_trial
from slimc.passes.transforms.batchnorm_reestimation import RestateNorms


@dataclass(frozen=True)
class Search(Pass):
    """With a latency budget, find the most accurate model within it. Without, the fastest within the accuracy limit."""

    name: ClassVar[str] = "search"
    time_share: ClassVar[float] = 36.0
    levers: tuple[str, ...] = LEVERS
    refit: bool = True

    def __post_init__(self) -> None:
        self.require(set(self.levers) <= set(LEVERS), f"levers must be among {', '.join(LEVERS)}")

    def run(self, graph: Graph, context: PassContext) -> Graph:
        constraints = context.constraints
        if len(constraints.latency_budgets) == 1 and is_within_latency_budget(graph, context):
            return graph
        context.profiler.select_implementations(graph)
        levers = tuple(lever for lever in self.levers if lever != "resolution" or not constraints.keep_resolution)
        # After earlier pruning, the norms' statistics are already those of the training data.
        start = context.apply(RestateNorms(), graph) if graph.module is context.original.module else graph
        runner = TrialRunner(start, context, levers, PruneChannels(refit=self.refit))
        try:
            runner.restore_checkpoints()
            (_search_within_budgets if constraints.latency_budgets else _search_within_drop)(runner, context)
        except KeyboardInterrupt:
            if (index := _select_trial(runner, context)) is None:
                raise
            ms, drop = runner.trials[index].latency_ratio * runner.timer.reference_ms, runner.trials[index].drop_bound
            description = f"{ms:.3g} ms, for at most {drop:.1f} points"
            raise PassInterrupted(_build_result(graph, runner, context), description) from None
        except Exception as error:
            if not runner.trials:
                raise
            context.note_failure("A trial of the search", error)
        if runner.trials and min(trial.estimated_drop for trial in runner.trials) > 2 * context.drop_limit:
            runner.record_training_outcomes()
        return _build_result(graph, runner, context)


def _search_within_drop(runner: TrialRunner, context: PassContext) -> None:
    if not runner.trials and (started := context.seconds_left):
        ratio, seconds_left = runner.find_first_ratio(), context.seconds_left
        overhead = CONFIG.policy.first_overhead_factor * (started - seconds_left)
        runner.run_trial(policy.plan_first_trial(ratio, seconds_left, overhead, CONFIG.policy))
    while runner.trials and (
        action := policy.plan_descent(runner.trials, context.seconds_left, context.drop_limit, CONFIG.policy)
    ):
        runner.run_trial(action)


def _search_within_budgets(runner: TrialRunner, context: PassContext) -> None:
    # The budgets that need pruning are fixed here; their ratios follow the reference's latest median.
    budgets = [ms for ms in context.constraints.latency_budgets if _convert_budget(ms, runner, context)[1] < 1]
    while budgets:
        ratios = [_convert_budget(ms, runner, context) for ms in budgets]
        if (action := policy.plan_budgets(runner.trials, context.seconds_left, ratios, CONFIG.policy)) is None:
            break
        runner.run_trial(action, min((high for _, high in ratios if high >= action.latency_ratio), default=math.inf))


def _convert_budget(budget_ms: float, runner: TrialRunner, context: PassContext) -> tuple[float, float]:
    """Return the latency ratio to prune to, and the largest that fits `budget_ms`."""
    constraints, reference_ms = replace(context.constraints, latency_ms=budget_ms), runner.timer.reference_ms
    return constraints.target_ms / reference_ms, constraints.max_planned_ms / reference_ms


def _select_trial(runner: TrialRunner, context: PassContext) -> int | None:
    """Return the index of the best trial, or None if the search's input is better."""
    if (budget_ms := context.constraints.latency_ms) is None:
        index = select_fastest_trial(runner.trials, context.drop_limit)
        is_slower = index is not None and runner.trials[index].latency_ratio >= 1 and not context.has_external_teacher
        return None if is_slower else index
    _, max_ratio = _convert_budget(budget_ms, runner, context)
    return select_most_accurate_trial(runner.trials, max_ratio) if runner.trials and max_ratio < 1 else None


def _build_result(graph: Graph, runner: TrialRunner, context: PassContext) -> Graph:
    """Return the selected checkpoint, with all of them as its fallbacks."""
    if any(_convert_budget(ms, runner, context)[1] >= 1 for ms in context.constraints.latency_budgets):
        Calibrate().run(graph, context)  # so that the unpruned model is among the exported files
    order = sorted(range(len(runner.trials)), key=lambda index: -runner.trials[index].latency_ratio)
    fallbacks = (*graph.provenance.fallbacks, graph, *(runner.checkpoints[index] for index in order))
    index = _select_trial(runner, context)
    return (graph if index is None else runner.checkpoints[index]).with_provenance(fallbacks=fallbacks)
