"""The search policy: pure functions from past trials and the remaining time to the next trial."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slimc.passes.search.config import PolicyConfig
from slimc.passes.search.forecast import estimate_max_divergence, fit_divergence_model
from slimc.passes.search.trials import Trial, select_fastest_trial, select_most_accurate_trial

_GRID_SIZE = 64


@dataclass(frozen=True)
class Action:
    """Take the checkpoint of trial `parent` (None: the search's input) to `latency_ratio`, and train it."""

    parent: int | None
    latency_ratio: float
    seconds: float


def plan_first_trial(latency_ratio: float, seconds_left: float, overhead: float, config: PolicyConfig) -> Action:
    """`overhead` is the expected seconds of a trial outside training."""
    seconds, _ = _allocate_seconds(seconds_left, overhead, config.stage_weights, config)
    return Action(None, min(latency_ratio, config.min_step), max(seconds, config.stage_weights[0] * seconds_left))


def plan_descent(
    trials: Sequence[Trial], seconds_left: float, drop_limit: float, config: PolicyConfig
) -> Action | None:
    """Return the fastest candidate that is forecast to pass after the next stage, or None to stop."""
    weights = config.stage_weights[sum(not trial.is_restored for trial in trials) :]
    best, latest, overhead = select_fastest_trial(trials, drop_limit), trials[-1], _estimate_overhead(trials)
    if best is None:  # the search's input may be the result, and it has not been calibrated
        seconds_left -= overhead
    seconds, is_last = _allocate_seconds(seconds_left, overhead, weights, config)
    if seconds <= config.min_last_training_factor * overhead:
        return None
    step = config.min_step if is_last else config.exploration_step
    slowest = config.min_step if best is None else step * trials[best].latency_ratio
    fastest = config.max_step * min(trial.latency_ratio for trial in trials)
    max_divergence = estimate_max_divergence(trials, drop_limit)
    if not is_last and latest.latency_ratio <= slowest and _may_pass(trials, seconds_left, max_divergence, config):
        return Action(len(trials) - 1, latest.latency_ratio, seconds)
    margin = config.divergence_margins[0 if best is not None else 2 if is_last else 1]
    target = margin * max_divergence
    predict_divergence = fit_divergence_model(trials, config)

    # With a passing trial in hand, a failure costs only time, so the forecast counts on the next stage too.
    horizon = seconds if best is None or is_last else min(2 * seconds, seconds_left)

    options = []
    for grid_ratio in np.geomspace(min(fastest, slowest), slowest, _GRID_SIZE).tolist():
        parent, ratio, inherited_steps = _find_parent(trials, grid_ratio, slowest, config)
        new_steps = horizon * estimate_step_rate(latest, ratio)
        excess = max(1.0, predict_divergence(ratio, inherited_steps + new_steps) / target)
        options.append((excess, ratio, Action(parent, ratio, seconds)))
    return min(options, key=lambda option: option[:2])[2]


def plan_budgets(
    trials: Sequence[Trial], seconds_left: float, budgets: Sequence[tuple[float, float]], config: PolicyConfig
) -> Action | None:
    """Return the next trial of a chain through `budgets`, or None to stop.

    A budget is the latency ratio to prune to and the largest that fits. Each gets a trial even if no time is left.
    """
    budgets = sorted(budgets, reverse=True)
    stage = sum(not trial.is_restored for trial in trials)
    if stage > len(budgets):
        return None
    target_ratio, max_ratio = budgets[min(stage, len(budgets) - 1)]
    weights = [*[1.0] * (len(budgets) - 1), *config.budget_stage_weights][stage:]
    overhead = _estimate_overhead(trials)
    seconds = max(0.0, seconds_left - len(weights) * overhead) * weights[0] / sum(weights)
    if trials:
        best = select_most_accurate_trial(trials, max_ratio)
        fits = trials[best].latency_ratio <= max_ratio
        if stage == len(budgets) and fits and not seconds:
            return None
        if fits and (stage == len(budgets) or trials[best].latency_ratio >= config.min_step * target_ratio):
            return Action(best, trials[best].latency_ratio, seconds)
    slower = [index for index, trial in enumerate(trials) if trial.latency_ratio > target_ratio]
    parent = max(slower, key=lambda index: count_inherited_steps(trials[index], target_ratio, config), default=None)
    return Action(parent, target_ratio, seconds)


def count_inherited_steps(parent: Trial, latency_ratio: float, config: PolicyConfig) -> float:
    """Return how many of the parent's training steps still count at `latency_ratio`."""
    factor = latency_ratio / parent.latency_ratio
    return parent.step_count * (factor**2 if factor <= 1 else config.resolution_step_fraction)


def estimate_step_rate(trial: Trial, latency_ratio: float) -> float:
    """Return training steps a second at `latency_ratio`. Data and the teacher take a part that does not shrink."""
    return trial.steps_per_second * math.sqrt(trial.latency_ratio / latency_ratio)


def _may_pass(trials: Sequence[Trial], seconds_left: float, max_divergence: float, config: PolicyConfig) -> bool:
    """Whether the latest trial is new and could pass at best. More training then also measures what training gains."""
    *earlier, latest = trials
    if any(config.min_step < trial.latency_ratio / latest.latency_ratio < 1 / config.min_step for trial in earlier):
        return False
    growth = 1 + seconds_left * latest.steps_per_second / (latest.step_count + config.step_offset)
    return bool(latest.divergence / growth**config.optimistic_step_exponent <= max_divergence)


def _find_parent(
    trials: Sequence[Trial], ratio: float, slowest: float, config: PolicyConfig
) -> tuple[int | None, float, float]:
    """Return the parent that keeps the most training near `ratio`, the ratio to use, and the steps kept."""
    options: list[tuple[int | None, float, float]] = [(None, ratio, 0.0)]
    for index, trial in enumerate(trials):
        factor = ratio / trial.latency_ratio
        if config.min_step < factor < 1 / config.min_step and trial.latency_ratio <= slowest:
            options.append((index, trial.latency_ratio, trial.step_count))
        elif factor < 1 or (factor <= config.max_resolution_gain and ratio <= trial.max_latency_ratio):
            options.append((index, ratio, count_inherited_steps(trial, ratio, config)))
    return max(options, key=lambda option: option[2])


def _estimate_overhead(trials: Sequence[Trial]) -> float:
    return float(np.mean([trial.overhead_seconds for trial in trials[-2:]])) if trials else 0.0


def _allocate_seconds(
    seconds_left: float, overhead: float, weights: Sequence[float], config: PolicyConfig
) -> tuple[float, bool]:
    """Return the training seconds of the next of the stages with `weights`, and whether it is the last that fits."""
    while len(weights) > 1 and seconds_left < len(weights) * overhead * (1 + config.min_training_factor):
        weights = weights[:-1]
    if not weights:
        return 0.0, True
    return (seconds_left - len(weights) * overhead) * weights[0] / sum(weights), len(weights) == 1
