"""Speedup at equal accuracy: a baseline's latency at slimc's accuracy, divided by slimc's latency.

The baseline's curve interpolates its Pareto front linearly in log latency. Beyond either end the nearest point's
latency is used, and the ratio is marked as a bound. A case's two runs are pooled: both accuracies are over the two
held-out halves, and slimc's latency is the geometric mean. The 95% interval is a paired bootstrap over those images,
with each latency resampled within its own interval.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

import numpy as np

from slimc.targets.latency.providers import Latency

RESAMPLES = 2000


@dataclass(frozen=True)
class ScoredFile:
    latency: Latency
    correct: np.ndarray
    """One flag for each validation image."""

    @property
    def accuracy(self) -> float:
        return float(100 * self.correct.mean())


@dataclass(frozen=True)
class Ratio:
    value: float
    resampled: np.ndarray
    bound: str = ""
    """`≥` if slimc is more accurate than all of the baseline's points, `≤` if less accurate than its fastest."""

    @property
    def interval(self) -> list[float]:
        return np.percentile(self.resampled, [2.5, 97.5]).tolist()

    def __str__(self) -> str:
        return "{}{:.2f}x ({:.2f} to {:.2f})".format(self.bound, self.value, *self.interval)

    def as_json(self) -> dict[str, object]:
        return {"value": self.value, "interval": self.interval, "bound": self.bound}


def compute_pareto_front(ms: np.ndarray, accuracy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(ms)
    ms, accuracy = ms[order], accuracy[order]
    improves = np.diff(np.maximum.accumulate(accuracy), prepend=-np.inf) > 0
    return ms[improves], accuracy[improves]


def interpolate_latency(accuracy: float, baseline_ms: np.ndarray, baseline_accuracy: np.ndarray) -> float:
    ms, accuracies = compute_pareto_front(baseline_ms, baseline_accuracy)
    return float(np.exp(np.interp(accuracy, accuracies, np.log(ms))))


def compute_speedup(
    runs: Sequence[ScoredFile], held_out: Sequence[np.ndarray], baseline: Sequence[ScoredFile]
) -> Ratio:
    """Return the speedup of `runs` over `baseline`. `held_out` has the evaluation image indices of each run."""
    slimc_correct = np.concatenate([run.correct[images] for run, images in zip(runs, held_out, strict=True)])
    baseline_correct = np.stack([point.correct[np.concatenate(held_out)] for point in baseline])
    latencies = [entry.latency for entry in (*runs, *baseline)]
    ms = np.array([latency.ms for latency in latencies])
    log_std = np.array([np.log(latency.high_ms / latency.low_ms) / (2 * 1.96) for latency in latencies])

    def compute_ratio(images: np.ndarray, ms: np.ndarray) -> float:
        baseline_ms = interpolate_latency(
            slimc_correct[images].mean(), ms[len(runs) :], baseline_correct[:, images].mean(1)
        )
        return baseline_ms / geometric_mean(ms[: len(runs)])

    # A fixed seed gives cases on the same data the same resamples, as a mean over cases needs.
    index_rng, latency_rng = np.random.default_rng(0), np.random.default_rng()
    resampled = [
        compute_ratio(
            index_rng.integers(len(slimc_correct), size=len(slimc_correct)), ms * latency_rng.lognormal(0, log_std)
        )
        for _ in range(RESAMPLES)
    ]
    _, curve = compute_pareto_front(ms[len(runs) :], baseline_correct.mean(1))
    bound = (
        ""
        if len(baseline) == 1
        else "≥"
        if slimc_correct.mean() > curve[-1]
        else "≤"
        if slimc_correct.mean() < curve[0]
        else ""
    )
    return Ratio(compute_ratio(np.arange(len(slimc_correct)), ms), np.array(resampled), bound)


def compute_mean_ratio(ratios: Sequence[Ratio]) -> Ratio:
    """Return the geometric mean of `ratios`, with their common `bound`, or `~` if the bounds differ."""
    bounds = {ratio.bound for ratio in ratios} - {""}
    resampled = np.exp(np.log([ratio.resampled for ratio in ratios]).mean(0))
    return Ratio(
        geometric_mean(ratio.value for ratio in ratios), resampled, "~" if len(bounds) > 1 else "".join(bounds)
    )
