"""What the search policy knows about a trial, and which trials hold the accuracy limit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Trial:
    """One checkpoint, measured in int8. Drops are in points."""

    latency_ratio: float
    divergence: float  # distillation loss against the original on the validation data; it needs no labels
    estimated_drop: float
    drop_bound: float  # one-sided upper confidence bound
    is_within_limits: bool = True  # as observed, for each class too
    max_latency_ratio: float = 0.0  # of the same weights at the highest resolution
    step_count: float = 0.0  # training steps, discounted for the pruning since
    steps_per_second: float = 0.0
    overhead_seconds: float = 0.0  # pruning, calibration, scoring and timing
    is_restored: bool = False  # an earlier run trained it


def list_passing_trials(trials: Sequence[Trial], drop_limit: float) -> list[int]:
    """Return the indices of the trials whose bound is within `drop_limit`.

    Selecting the fastest would favor a lucky score, so this is a fixed-sequence test in the order of divergence: a
    trial does not pass if one with less divergence has failed. Only earlier trials count, so no pass is revoked.
    """
    passing, min_failed_divergence = [], math.inf
    for index, trial in enumerate(trials):
        if trial.drop_bound > drop_limit:
            min_failed_divergence = min(min_failed_divergence, trial.divergence)
        elif trial.is_within_limits and trial.divergence < min_failed_divergence:
            passing.append(index)
    return passing


def select_fastest_trial(trials: Sequence[Trial], drop_limit: float) -> int | None:
    """Return the index of the fastest passing trial, or None."""
    return min(list_passing_trials(trials, drop_limit), key=lambda index: trials[index].latency_ratio, default=None)


def select_most_accurate_trial(trials: Sequence[Trial], max_latency_ratio: float) -> int:
    """Return the index of the most accurate trial within `max_latency_ratio`, or of the fastest if there is none."""

    def get_rank(index: int) -> tuple[float, float, float]:
        trial = trials[index]
        return max(trial.latency_ratio, max_latency_ratio), trial.estimated_drop, trial.divergence

    return min(range(len(trials)), key=get_rank)
