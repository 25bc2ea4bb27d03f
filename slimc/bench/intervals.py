"""Confidence intervals for sequential testing: they remain valid when tested after every round."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from scipy.special import stdtrit

type Verdict = Literal["pass", "fail", "inconclusive"]
ERROR_RATE = 0.02  # one-sided, summed over all tests, when the true value equals the limit
MIN_ROUNDS = 4


@dataclass(frozen=True)
class Interval:
    """An estimate of a positive quantity. `low` and `high` are None with fewer than two rounds."""

    value: float
    low: float | None
    high: float | None

    def compare_to_limit(self, limit: float) -> Verdict:
        if self.high is not None and self.high <= limit:
            return "pass"
        return "fail" if self.low is not None and self.low > limit else "inconclusive"


def compute_interval(
    rounds: Sequence[float], reference_rounds: Sequence[float] = (), drift_margin: float = 0.0
) -> Interval:
    """Return Student's t interval for the geometric mean of `rounds`, divided by that of any `reference_rounds`.

    The nth test spends 1/n - 1/(n+1) of `ERROR_RATE`, so the sum over any number of tests stays within it.
    `drift_margin` is the fraction by which to widen the interval for drift between runs.
    """
    groups = [[math.log(value) for value in group] for group in (rounds, reference_rounds) if group]
    center = statistics.fmean(groups[0]) - (statistics.fmean(groups[1]) if reference_rounds else 0)
    sample_count = min(map(len, groups))
    if sample_count < 2:
        return Interval(math.exp(center), None, None)
    test_number = max(1, len(rounds) - MIN_ROUNDS + 1)
    standard_error = math.sqrt(sum(statistics.variance(group) / len(group) for group in groups))
    half_width = standard_error * float(
        stdtrit(sample_count - 1, 1 - ERROR_RATE / (test_number * (test_number + 1)))
    ) + math.log1p(drift_margin)
    half_width = min(half_width, math.log(1e6))
    return Interval(math.exp(center), math.exp(center - half_width), math.exp(center + half_width))
