"""The confidence bound of the drop, on simulated classifiers whose true drop is known."""

import numpy as np
import pytest
from scipy.special import softmax

from slimc.evaluation.drop_bound import (
    DropStatistics,
    compute_drop_bound,
    compute_expected_deltas,
    estimate_drop,
    find_significant_drops,
    fit_probabilities,
    summarize_deltas,
)


def simulate_population(noise, count=20_000):
    """Return an overconfident original's logits, the labels, and the predictions of a student with logit `noise`."""
    generator = np.random.default_rng(0)
    logits = 6 * generator.normal(size=(count, 10))
    labels = (softmax(logits, 1).cumsum(1) < generator.random((count, 1))).sum(1)
    return 2 * logits, labels, (logits + noise * generator.normal(size=logits.shape)).argmax(1)


@pytest.mark.parametrize("count", [100, 350, 1000])
@pytest.mark.parametrize("noise", [0.3, 0.8, 2.0])
def test_drop_bound_on_resampled_sets_covers_true_drop(noise, count):
    logits, labels, predictions = simulate_population(noise)
    deltas = (predictions == labels).astype(float) - (logits.argmax(1) == labels)
    combined, labelled = [], []
    for rows in np.random.default_rng(1).integers(len(labels), size=(100, count)):
        expected_deltas = compute_expected_deltas(fit_probabilities(logits[rows], labels[rows]), predictions[rows])
        combined.append(compute_drop_bound(summarize_deltas(deltas[rows], expected_deltas)))
        labelled.append(compute_drop_bound(summarize_deltas(deltas[rows])))
    # 15 misses in 100 is the 96th percentile at a rate of 10%.
    assert max(np.sum(np.array(bounds) < -100 * deltas.mean()) for bounds in (combined, labelled)) <= 15
    assert np.mean(combined) < np.mean(labelled) + 0.05 * -100 * deltas.mean()
    assert noise > 1 or np.mean(combined) < 0.95 * np.mean(labelled)


@pytest.mark.parametrize("count", [4, 100, 1000])
def test_drop_bound_without_changes_matches_exact_binomial_bound(count):
    unchanged = np.zeros(count)
    bound, exact = compute_drop_bound(summarize_deltas(unchanged, unchanged)), 100 * (1 - 0.1 ** (1 / count))
    assert exact <= bound <= (2 if count == 4 else 1.05) * exact


def test_drop_bound_with_duplicates_equals_bound_of_distinct_samples():
    deltas = -(np.arange(50) % 10 == 0).astype(float)
    duplicated = summarize_deltas(deltas.repeat(20), groups=np.arange(50).repeat(20))
    assert compute_drop_bound(duplicated) == pytest.approx(compute_drop_bound(summarize_deltas(deltas)))


def test_drop_bound_with_more_samples_shrinks_but_stays_above_labelled_drop():
    statistics = DropStatistics(2.0, 1.2, 350, expected_drop=0.5, expected_standard_error=0.2, expected_change_size=0.3)
    assert 0.5 < estimate_drop(statistics) < 2
    assert compute_drop_bound(statistics) > compute_drop_bound(statistics, sample_factor=4) >= 2
    assert compute_drop_bound(statistics, sample_factor=1000) == 2


@pytest.mark.parametrize("error_count", [0, 3])
def test_fit_probabilities_on_memorized_labels_is_as_confident_as_accurate(error_count):
    logits = simulate_population(0, 300)[0]
    labels = logits.argmax(1)
    labels[:error_count] = logits[:error_count].argmin(1)
    assert fit_probabilities(logits, labels).max(1).mean() >= 1 - error_count / 300 - 1e-3


def test_significant_drops_depend_on_sample_and_class_counts():
    drops, errors, counts = np.array([100, 20, 30, np.nan]), np.array([0, 7.3, 8.4, np.nan]), np.array([2, 30, 30, 0])
    assert find_significant_drops(drops, errors, counts) == [2, 1]
    padded = np.pad(drops, (0, 10)), np.pad(errors, (0, 10)), np.pad(counts, (0, 10), constant_values=30)
    assert find_significant_drops(*padded) == [2]
