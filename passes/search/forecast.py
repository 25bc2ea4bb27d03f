"""Predicting a candidate's divergence from its latency and its training, and the divergence at which it fails."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from slimc.passes.search.config import PolicyConfig
from slimc.passes.search.trials import Trial

_MIN_DIVERGENCE = 1e-9


def fit_divergence_model(trials: Sequence[Trial], config: PolicyConfig) -> Callable[[float, float], float]:
    """Return divergence as a function of latency ratio and step count: a power law, fitted by ridge regression."""

    def compute_features(latency_ratio: float, step_count: float) -> list[float]:
        depth = max(0.0, -math.log(latency_ratio))
        return [1.0, math.log(depth + config.depth_offset), -math.log(step_count + config.step_offset)]

    rows = [compute_features(trial.latency_ratio, trial.step_count) for trial in trials]
    values = [math.log(max(trial.divergence, _MIN_DIVERGENCE)) for trial in trials]
    deviations = [config.log_divergence_noise * 2**age for age in reversed(range(len(trials)))]
    priors = config.depth_exponent, config.step_exponent
    rows += [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    values += [mean for mean, _ in priors]
    weights = 1 / np.array([*deviations, *(deviation for _, deviation in priors)])
    coefficients = np.linalg.lstsq(np.array(rows) * weights[:, None], values * weights)[0]
    return lambda latency_ratio, step_count: math.exp(coefficients @ compute_features(latency_ratio, step_count))


def estimate_max_divergence(trials: Sequence[Trial], drop_limit: float) -> float:
    """Return the divergence at which the drop's bound is expected to reach `drop_limit`.

    The drop grows in proportion to the divergence, and the bound's margin with its square root.
    """
    estimates = []
    for trial in trials:
        drop = max(0.0, _compute_pooled_drop(trials, trial.divergence))
        margin = max(trial.drop_bound - trial.estimated_drop, 1e-3 * drop_limit, _MIN_DIVERGENCE)
        root = 2 * drop_limit / (margin + math.sqrt(margin**2 + 4 * drop * drop_limit))
        estimate = max(trial.divergence * root**2, _MIN_DIVERGENCE)
        estimates.append((math.log(estimate), _compute_similarity([trial], estimate)[0]))
    log_estimates, weights = zip(*estimates, strict=True)
    max_divergence = math.exp(np.average(log_estimates, weights=weights))
    # A trial can also fail on a limit that the bound does not cover, such as a class's.
    failures = [trial.divergence for trial in trials if trial.drop_bound <= drop_limit and not trial.is_within_limits]
    return min([max_divergence, *failures])


def _compute_similarity(trials: Sequence[Trial], divergence: float) -> np.ndarray:
    """Return a weight for each trial that falls with its log distance from `divergence`."""
    distances = np.log([max(trial.divergence, _MIN_DIVERGENCE) / max(divergence, _MIN_DIVERGENCE) for trial in trials])
    return 1 / (1 + distances**2) ** 2


def _compute_pooled_drop(trials: Sequence[Trial], divergence: float) -> float:
    """Return the drop that `divergence` predicts, in proportion to the drops of similar trials."""
    weights = _compute_similarity(trials, divergence)
    drops, divergences = weights @ [(trial.estimated_drop, trial.divergence) for trial in trials]
    return float(drops * divergence / max(divergences, _MIN_DIVERGENCE))
