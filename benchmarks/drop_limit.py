"""Replay the search's selection rule over resampled validation sets, on the recorded logits of its checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from slimc.evaluation.drop_bound import (
    compute_drop_bound,
    compute_expected_deltas,
    estimate_drop,
    fit_probabilities,
    summarize_deltas,
)
from slimc.passes.search.trials import Trial, select_fastest_trial

_TEMPERATURE = 2.0  # of the evaluator's distillation loss


@dataclass(frozen=True)
class Checkpoint:
    ms: float
    logits: np.ndarray


@dataclass(frozen=True)
class ReplayResult:
    sample_count: int
    remaining_exceedance: float  # the fraction of draws whose drop on the images not drawn is over the limit
    pool_exceedance: float  # the same for the drop on all images
    latency_cost: float  # geometric mean, over the latency of the fastest checkpoint whose drop on all is within it


def replay_selection(
    reference: np.ndarray,
    labels: np.ndarray,
    checkpoints: Sequence[Checkpoint],
    fallback: Checkpoint,
    max_drop: float,
    sample_count: int,
    draw_count: int = 1000,
) -> ReplayResult:
    """`fallback` is delivered if no checkpoint passes. Draws use replacement only if the pool is too small without."""
    checkpoints = [*sorted(checkpoints, key=lambda checkpoint: -checkpoint.ms), fallback]
    predictions = np.stack([checkpoint.logits.argmax(1) for checkpoint in checkpoints])
    deltas = (predictions == labels).astype(float) - (reference.argmax(1) == labels)
    teacher = log_softmax(reference / _TEMPERATURE, 1)
    students = (log_softmax(checkpoint.logits / _TEMPERATURE, 1) for checkpoint in checkpoints)
    divergences = np.stack([(np.exp(teacher) * (teacher - student)).sum(1) for student in students])
    pool_drops = -100 * deltas.mean(1)
    best_ms = min([fallback.ms, *(c.ms for c, drop in zip(checkpoints, pool_drops, strict=True) if drop <= max_drop)])

    rng, outcomes = np.random.default_rng(0), []
    for _ in range(draw_count):
        drawn = rng.choice(len(labels), sample_count, replace=sample_count >= len(labels))
        probabilities, trials = fit_probabilities(reference[drawn], labels[drawn]), []
        for index, checkpoint in enumerate(checkpoints[:-1]):
            expected_deltas = compute_expected_deltas(probabilities, predictions[index, drawn])
            statistics = summarize_deltas(deltas[index, drawn], expected_deltas)
            drops = estimate_drop(statistics), compute_drop_bound(statistics)
            trials.append(Trial(checkpoint.ms, divergences[index, drawn].mean(), *drops, statistics.drop <= max_drop))
        selected = -1 if (index := select_fastest_trial(trials, max_drop)) is None else index
        remaining_drop = -100 * np.delete(deltas[selected], drawn).mean()
        log_cost = np.log(checkpoints[selected].ms / best_ms)
        outcomes.append((remaining_drop > max_drop, pool_drops[selected] > max_drop, log_cost))
    remaining, pool, log_cost = np.mean(outcomes, 0)
    return ReplayResult(sample_count, float(remaining), float(pool), float(np.exp(log_cost)))
