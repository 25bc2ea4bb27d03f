"""Training a candidate, with options that follow from its size and from the steps that it will get."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from slimc.ir.graph import Graph
from slimc.ir.ops.layers import count_multiply_adds
from slimc.passes.context import PassContext
from slimc.passes.distillation.distill import Distill
from slimc.passes.search.candidates import Candidate
from slimc.passes.search.config import CONFIG

RECOVERY = Distill(rate=1e-3, most_rate=9e-3, optimizer="soap")
_CONFIG = CONFIG.recovery


class Recovery:
    def __init__(self, context: PassContext) -> None:
        self._context = context
        self._long_run_rate: float | None = None

    def train_graph(
        self, graph: Graph, seconds: float, inherited_steps: float, step_rate: float
    ) -> tuple[Graph, float]:
        """Return the trained graph and its steps. Steps and `step_rate` count batches of the task's default size."""
        if self._long_run_rate is None:
            trial_pass = replace(RECOVERY, batch_size=self._select_batch_size(graph))
            self._long_run_rate = trial_pass.find_learning_rate(graph, self._context)
        default_size = self._context.trainer.task.batch_size
        sample_count = seconds * step_rate * default_size
        batch_size = self._select_batch_size(graph, sample_count)
        step_count = sample_count / batch_size
        # A raised rate undoes earlier training, which pays off only if about as many steps are still to come.
        factor = (self._long_run_rate / RECOVERY.rate) ** min(1.0, step_count / max(1.0, inherited_steps))
        factor *= min(1.0, max(_CONFIG.min_rate_fraction, step_count / _CONFIG.full_rate_steps))
        is_short = step_count < _CONFIG.long_run_steps and self._long_run_rate == RECOVERY.rate
        result = _build_pass(batch_size, round(factor, 1), is_short).train(graph, self._context, seconds)
        return result.graph, result.steps * batch_size / default_size

    def race_candidates(self, candidates: Sequence[Candidate], seconds: float, max_ratio: float) -> tuple[Graph, int]:
        """Train each for the same few steps. Return the graph with the best loss for its latency, and its steps."""
        first, *others = candidates
        if not others:
            return first.graph, 0
        context, step = self._context, _build_pass(self._select_batch_size(first.graph), 1.0, True)
        results = [step.train(first.graph, context, seconds / len(candidates), _CONFIG.race_steps)]
        results += [replace(step, steps=results[0].steps).train(other.graph, context) for other in others]
        losses = [statistics.fmean([*run.initial_losses, *run.losses][2 * run.steps // 3 :]) for run in results]
        context.trainer.log.append({"stage": "race", "steps": results[0].steps, "offers": losses})
        ranks = [
            (candidate.latency_ratio > max_ratio, loss * candidate.latency_ratio)
            for candidate, loss in zip(candidates, losses, strict=True)
        ]
        winner = results[ranks.index(min(ranks))]
        return winner.graph, winner.steps

    def _select_batch_size(self, graph: Graph, sample_count: float = math.inf) -> int:
        """Halve the task's batch size for a heavy model, and while `sample_count` samples would make too few steps."""
        size = self._context.trainer.task.batch_size
        if count_multiply_adds(graph.nodes) > _CONFIG.heavy_multiply_adds:
            size = min(size, _CONFIG.heavy_batch_size)
        while size >= 2 * _CONFIG.min_batch_size and sample_count < _CONFIG.min_steps * size:
            size //= 2
        return size


def _build_pass(batch_size: int, rate_factor: float, is_short: bool) -> Distill:
    frozen = _CONFIG.frozen_fraction * is_short
    return replace(RECOVERY, rate=RECOVERY.rate * rate_factor, most_rate=None, batch_size=batch_size, frozen=frozen)
