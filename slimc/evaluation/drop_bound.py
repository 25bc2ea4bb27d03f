"""The estimate and the one-sided confidence bound of a drop on unseen data, as pure functions of per-sample values.

Drops and standard errors are in percentage points. Per-sample deltas are fractions: the model's score minus the
original's.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq, minimize_scalar
from scipy.special import log_softmax, ndtri, softmax, stdtrit

_RELATIVE_BIAS = 0.35  # prior standard deviation of the expected drop's bias, as a fraction of that drop
_CONTINUOUS_PRIOR_CHANGE = 0.1  # assumed size of a score change that no sample of a continuous metric has shown
_LOG_SHARPNESS_RANGE = (-5.0, 12.0)  # of the inverse temperature, for logits of unit standard deviation


@dataclass(frozen=True)
class DropStatistics:
    """The sufficient statistics of one output's drop.

    A `change_size` is the size of a typical change of one sample's score: 1 for a right-or-wrong metric.
    """

    drop: float
    standard_error: float
    independent_count: int
    change_size: float = 1.0
    expected_drop: float | None = None  # the label-free estimate
    expected_standard_error: float = 0.0
    expected_change_size: float = 1.0


def compute_clustered_error(values: np.ndarray, groups: np.ndarray | None = None) -> float:
    """Return the standard error of the mean of `values`, where values with equal `groups` may be correlated."""
    residuals = values - values.mean()
    if groups is not None:
        residuals = np.bincount(np.unique(groups, return_inverse=True)[1], residuals)
    return math.sqrt(np.square(residuals).sum()) / len(values)


def compute_change_size(deltas: np.ndarray, prior_change: float = _CONTINUOUS_PRIOR_CHANGE) -> float:
    """Return the size-weighted mean of the absolute `deltas` and of one more change of size `prior_change`."""
    return float((np.square(deltas).sum() + prior_change**2) / (np.abs(deltas).sum() + prior_change))


def summarize_deltas(
    deltas: np.ndarray, expected_deltas: np.ndarray | None = None, groups: np.ndarray | None = None
) -> DropStatistics:
    """Return the statistics of a right-or-wrong metric. `expected_deltas` come from `compute_expected_deltas`."""
    count = len(deltas if groups is None else np.unique(groups))
    drop, error = -100 * float(deltas.mean()), 100 * compute_clustered_error(deltas, groups)
    if expected_deltas is None:
        return DropStatistics(drop, error, count)
    return DropStatistics(
        drop,
        error,
        count,
        expected_drop=-100 * float(expected_deltas.mean()),
        expected_standard_error=100 * compute_clustered_error(expected_deltas, groups),
        expected_change_size=compute_change_size(expected_deltas, 1.0),
    )


def fit_probabilities(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the softmax of `logits` (samples, classes) at one temperature that is fitted on `labels`.

    A higher temperature lowers the expected drop, and a few confident errors raise the maximum-likelihood temperature.
    So it is capped where the mean confidence equals the accuracy. For a perfect or memorized original the
    probabilities are then one-hot, and every changed prediction counts as an error.
    """
    logits = np.nan_to_num(logits.astype(np.float64), neginf=-1e4, posinf=1e4)
    logits = (logits - logits.max(1, keepdims=True)) / max(float(logits.std(1).mean()), 1e-12)
    accuracy, (low, high) = float((logits.argmax(1) == labels).mean()), _LOG_SHARPNESS_RANGE

    def compute_log_loss(log_sharpness: float) -> float:
        return -float(log_softmax(math.exp(log_sharpness) * logits, 1)[np.arange(len(labels)), labels].mean())

    def compute_overconfidence(log_sharpness: float) -> float:
        return float((1 / np.exp(math.exp(log_sharpness) * logits).sum(1)).mean()) - accuracy

    fitted = minimize_scalar(compute_log_loss, bounds=(low, high), method="bounded", options={"xatol": 0.01}).x
    if compute_overconfidence(high) <= 0:
        fitted = high
    elif compute_overconfidence(fitted) < 0:
        fitted = brentq(compute_overconfidence, fitted, high, xtol=0.01)
    return softmax(math.exp(fitted) * logits, 1)


def compute_expected_deltas(probabilities: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Return each sample's expected delta, if its label were drawn from the original's `probabilities`."""
    return probabilities[np.arange(len(predictions)), predictions] - probabilities.max(1)


def _compute_label_terms(statistics: DropStatistics, expected_drop: float) -> tuple[float, float]:
    """Return the variance of the label noise, and the prior variance of the bias of `expected_drop`."""
    min_variance = (50 / statistics.independent_count) ** 2  # that of one change between equally likely classes
    noise = max(statistics.standard_error**2 - statistics.expected_standard_error**2, min_variance)
    return noise, max((_RELATIVE_BIAS * expected_drop) ** 2, (statistics.drop - expected_drop) ** 2 - noise)


def estimate_drop(statistics: DropStatistics) -> float:
    """Return the posterior mean of the drop: the label-free estimate, corrected toward the labelled drop."""
    if (expected := statistics.expected_drop) is None:
        return statistics.drop
    noise, bias = _compute_label_terms(statistics, expected)
    return expected + bias / (bias + noise) * (statistics.drop - expected)


def compute_drop_bound(statistics: DropStatistics, confidence: float = 0.9, sample_factor: float = 1.0) -> float:
    """Return the one-sided upper bound of the drop, which is never below `statistics.drop`.

    As in Wilson's interval, the variance is taken at the bound, so a few unchanged samples give a wide bound.
    `sample_factor` forecasts the bound for that multiple of the samples, at the same estimate.
    """
    if not (0.5 <= confidence < 1 and sample_factor > 0):
        raise ValueError(f"Expected 0.5 <= confidence < 1 and sample_factor > 0, got {confidence} and {sample_factor}")
    count = statistics.independent_count * sample_factor
    if count < 2:
        return max(100.0, statistics.drop)
    variance, change_size = statistics.standard_error**2 / sample_factor, statistics.change_size
    if statistics.expected_drop is not None:
        noise, bias = _compute_label_terms(statistics, statistics.expected_drop)
        weight = bias / (bias + noise / sample_factor)
        variance = (statistics.expected_standard_error**2 + weight * noise) / sample_factor
        change_size = weight * change_size + (1 - weight) * statistics.expected_change_size
    unit = 100 * change_size / count  # the variance that each further point of drop adds
    # With this floor, the bound after no change matches the exact binomial one: 2.3 / count at 90%.
    variance = max(variance, unit**2)
    quantile = float(stdtrit(count - 1, confidence))
    # The positive root of margin**2 = quantile**2 * (variance + margin * unit)
    margin = quantile * (quantile * unit / 2 + math.sqrt((quantile * unit / 2) ** 2 + variance))
    return max(min(estimate_drop(statistics) + margin, 100.0), statistics.drop)


def find_significant_drops(
    drops: np.ndarray, standard_errors: np.ndarray, counts: np.ndarray, min_drop: float = 0.0, confidence: float = 0.95
) -> list[int]:
    """Return the indices of the `drops` that exceed `min_drop` at `confidence`, largest first.

    This is a one-sided score test (McNemar's, for right-or-wrong metrics) with Bonferroni's correction.
    """
    tested = np.flatnonzero(np.isfinite(drops) & (counts > 0))
    excess = drops[tested] - min_drop
    null_errors = np.sqrt(np.square(standard_errors[tested]) + np.square(excess) / counts[tested])
    significant = tested[excess > ndtri(1 - (1 - confidence) / max(1, len(tested))) * null_errors]
    return significant[np.argsort(-drops[significant], kind="stable")].tolist()
