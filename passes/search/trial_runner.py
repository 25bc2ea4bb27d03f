"""Carrying out the policy's actions: derive a candidate, train it, and measure it in int8."""

import math
from dataclasses import replace

from slimc.ir.graph import Graph
from slimc.ir.subgraph import get_internal_resolution
from slimc.passes.context import PassContext
from slimc.passes.pruning.channels import PruneChannels
from slimc.passes.quantization.calibrate import Calibrate
from slimc.passes.search.candidates import (
    CandidateGenerator,
    CandidateRequest,
    estimate_resolution_factor,
    increase_resolution,
)
from slimc.passes.search.checkpoint_store import CheckpointStore
from slimc.passes.search.config import CONFIG
from slimc.passes.search.policy import Action, count_inherited_steps, estimate_step_rate
from slimc.passes.search.recovery import Recovery
from slimc.passes.search.timing import RatioTimer
from slimc.passes.search.trials import Trial

_MAX_DIVERGENCE = 1e9


class TrialRunner:
    """`checkpoints[i]` is the float graph of `trials[i]`."""

    def __init__(self, graph: Graph, context: PassContext, levers: tuple[str, ...], pruning: PruneChannels) -> None:
        self._input, self._context, self._levers, self._pruning = graph, context, levers, pruning
        self._total_seconds, self._recovery = context.seconds_left, Recovery(context)
        self._store = CheckpointStore(context.journal, graph, levers, pruning)
        self._input_generator: CandidateGenerator | None = None
        self.timer = RatioTimer(graph, context.profiler)
        self._untrained: list[tuple[Graph, Graph]] = []  # each with its checkpoint
        self.trials: list[Trial] = []
        self.checkpoints: list[Graph] = []

    def restore_checkpoints(self) -> None:
        """Measure the checkpoints of earlier runs, those nearest to this run's limits first."""
        context = self._context
        budget_ratios = [ms / self.timer.reference_ms for ms in context.constraints.latency_budgets]

        def get_distance(item: tuple[str, Trial]) -> float:
            distances = (abs(math.log(item[1].latency_ratio / ratio)) for ratio in budget_ratios)
            return min(distances, default=abs(item[1].drop_bound - context.drop_limit))

        for key, trial in sorted(self._store.earlier_trials.items(), key=get_distance):
            if self.trials and context.seconds_left < (1 - CONFIG.restore_time_fraction) * self._total_seconds:
                break
            if (graph := self._store.load_checkpoint(key, self._input)) is not None:
                self._append_trial(
                    graph, replace(self._measure_checkpoint(graph, trial, "Stored checkpoint"), is_restored=True)
                )

    def find_first_ratio(self) -> float:
        context = self._context
        points_per_drop = 1 if context.evaluator.labels is None else context.trainer.task.disagreement_per_point
        self._input_generator = self._create_generator(self._input)
        step_count = context.seconds_left * self._estimate_step_rate(CONFIG.candidates.first_probe_ratio)
        recovery = min(1.0, step_count / CONFIG.candidates.recovery_steps) ** CONFIG.policy.step_exponent[0]
        return self._input_generator.find_first_ratio(recovery * points_per_drop * context.drop_limit)

    def run_trial(self, action: Action, max_ratio: float = math.inf) -> None:
        """`max_ratio` is the latency budget of this trial, if it has one."""
        context, started = self._context, self._context.seconds_left
        graph, step_count = self._derive_candidate(action, max_ratio)
        training_started = context.seconds_left
        seconds, step_rate = min(action.seconds, training_started), self._estimate_step_rate(action.latency_ratio)
        trained, new_steps = self._recovery.train_graph(graph, seconds, step_count, step_rate)
        training_seconds = training_started - context.seconds_left
        step_rate = new_steps / training_seconds if new_steps and training_seconds else step_rate
        trial = Trial(0, 0, 0, 0, step_count=step_count + new_steps, steps_per_second=step_rate)
        trial = self._measure_checkpoint(trained, trial, f"Trial {len(self.trials) + 1}")
        if action.parent is not None and graph is self.checkpoints[action.parent] and max_ratio == math.inf:
            trial = replace(trial, latency_ratio=action.latency_ratio)  # timing noise must not look like a gain
        trial = replace(trial, overhead_seconds=started - context.seconds_left - training_seconds)
        self._append_trial(trained, trial)
        self._store.save_checkpoint(trained, trial)
        self._untrained.append((graph, trained))

    def record_training_outcomes(self) -> None:
        """Compare checkpoints with their untrained graphs until one is better, for the report of a failed search."""
        for pair in self._untrained:
            before, after = (self._context.score(graph).drop for graph in pair)
            self._context.training_outcomes.append((before, after))
            if after <= before:
                break

    def _append_trial(self, graph: Graph, trial: Trial) -> None:
        self.checkpoints.append(graph)
        self.trials.append(trial)

    def _estimate_step_rate(self, ratio: float) -> float:
        """Return training steps a second at `ratio`: from the latest trial, or else from the latency."""
        if self.trials:
            return estimate_step_rate(self.trials[-1], ratio)
        if self._context.trainer.device_config.device.type != "cpu":
            return CONFIG.recovery.accelerator_step_rate
        sample_ms = CONFIG.recovery.step_cost * ratio * self.timer.reference_ms
        return 1000 / (sample_ms * self._context.trainer.task.batch_size)

    def _create_generator(self, parent: Graph) -> CandidateGenerator:
        return CandidateGenerator(parent, self._context, self._levers, self._pruning, self.timer)

    def _derive_candidate(self, action: Action, max_ratio: float) -> tuple[Graph, float]:
        """Return the untrained candidate, and the training steps that it inherits."""
        graph, step_count, ratio = self._input, 0.0, action.latency_ratio
        if action.parent is not None:
            graph, parent = self.checkpoints[action.parent], self.trials[action.parent]
            step_count = count_inherited_steps(parent, ratio, CONFIG.policy)
            if ratio == parent.latency_ratio:
                return graph, step_count
            if ratio > parent.latency_ratio:
                return increase_resolution(graph, self._input, ratio / parent.latency_ratio), step_count
        generator, self._input_generator = self._input_generator or self._create_generator(graph), None
        is_first, config = not self.trials, CONFIG.candidates
        seconds = self._total_seconds * (config.first_time_fraction if is_first else config.time_fraction)
        candidates = generator.generate_candidates(
            CandidateRequest(
                ratio,
                seconds,
                self._context.seconds_left * self._estimate_step_rate(ratio),
                is_first,
                is_pruned=graph.parameter_count < self._input.parameter_count,
                is_budget=max_ratio < math.inf,
            )
        )
        race_seconds = CONFIG.recovery.race_time_fraction * self._total_seconds
        graph, race_steps = self._recovery.race_candidates(candidates, race_seconds, max_ratio)
        return graph, step_count + race_steps

    def _measure_checkpoint(self, graph: Graph, trial: Trial, description: str) -> Trial:
        """Return `trial` with the latency and the accuracy of `graph` in int8."""
        context = self._context
        score = context.score(Calibrate().run(graph, context))
        ratio = self.timer.measure_ratio(graph, duration_multiplier=2)
        context.add_to_curve(graph, ratio * self.timer.reference_ms, description, score)
        sizes = get_internal_resolution(graph), get_internal_resolution(self._input)
        return replace(
            trial,
            latency_ratio=ratio,
            max_latency_ratio=ratio * estimate_resolution_factor(*sizes),
            divergence=score.loss if score.loss < _MAX_DIVERGENCE else _MAX_DIVERGENCE,  # NaN too
            estimated_drop=score.estimated_drop,
            drop_bound=score.compute_drop_bound(),
            is_within_limits=context.is_within_limits(score),
        )
