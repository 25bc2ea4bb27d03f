"""The final timing of the exported files, and their order by latency and accuracy."""

import logging
from collections.abc import Sequence

from slimc.passes.constraints import Constraints
from slimc.passes.context import PassContext
from slimc.report.evidence import CONFIDENCE, compute_required_runs
from slimc.report.export_result import PARETO_FILE_PATTERN, MeasuredFile
from slimc.targets.latency.providers import InputFeed, Latency

logger = logging.getLogger(__name__)

_DRIFT_RATIO = 1.05  # a short timing's interval does not cover drift in the machine's speed
_RETIMING_FACTOR = 4
_MAX_TIME_FRACTION = 0.05  # of the time limit, for a retiming that needs more runs


def measure_final_latencies(models: Sequence[bytes], inputs: InputFeed | None, context: PassContext) -> list[Latency]:
    """Time the float original, `models[0]`, and the int8 files in alternation. Repeat once if that is inconclusive."""
    percentile, budgets = context.constraints.percentile, context.constraints.latency_budgets

    def measure_latencies(seconds: float) -> list[Latency]:
        return context.profiler.query_provider(
            lambda provider: provider.get_latencies(models, seconds, percentile, inputs)
        )

    # A tail percentile needs many more runs than the median.
    seconds = context.profiler.timing_seconds * (len(models) + (4 if percentile == 50 else 18))
    latencies = measure_latencies(seconds)
    max_factor = max(_RETIMING_FACTOR, _MAX_TIME_FRACTION * context.time_limit / seconds)
    if factor := compute_retiming_factor(latencies[1:], budgets, percentile, max_factor):
        logger.debug("The timing is inconclusive; measuring again for %.1f s", factor * seconds)
        return measure_latencies(factor * seconds)
    return latencies


def compute_retiming_factor(
    latencies: Sequence[Latency], budgets: Sequence[float], percentile: float, max_factor: float
) -> float | None:
    """Return how many times longer to time again, or None if `latencies` are conclusive.

    The rule is symmetric about each budget, since retiming only the misses would favour `met`.
    """
    if latencies[0].source == "estimated":
        return None
    run_deficit = compute_required_runs(percentile) / min(latency.runs for latency in latencies)
    is_near_budget = any(
        latency.low_ms / _DRIFT_RATIO <= budget <= latency.high_ms * _DRIFT_RATIO
        for latency in latencies
        for budget in budgets
    )
    return min(max_factor, max(_RETIMING_FACTOR, 2 * run_deficit)) if is_near_budget or run_deficit > 1 else None


def find_pareto_front(files: Sequence[MeasuredFile]) -> dict[str, MeasuredFile]:
    """Return the files that are more accurate than every faster one, fastest first, by output path."""
    front: list[MeasuredFile] = []
    for file in sorted(files, key=lambda file: (file.latency.ms, file.score.drop)):
        if not front or file.score.drop < front[-1].score.drop:
            front.append(file)
    return {PARETO_FILE_PATTERN.format(f"{number:02}"): file for number, file in enumerate(front, start=1)}


def meets_limits(file: MeasuredFile, constraints: Constraints) -> bool:
    """Whether `file` is within the accuracy limits and the size budgets."""
    pairs = (
        (file.score.compute_drop_bound(CONFIDENCE), constraints.max_drop),
        (file.score.count_classes_over(constraints.max_class_drop), 0),
        (len(file.content), constraints.max_bytes),
        (file.parameter_count, constraints.max_parameters),
    )
    return all(limit is None or value <= limit for value, limit in pairs)


def rank_candidates(files: Sequence[MeasuredFile], constraints: Constraints) -> list[int]:
    """Return the indices of `files`, best first.

    Files that meet the other limits come first. Among them, the best is the most accurate within the latency budget,
    or else the fastest. The rest are ordered by drop.
    """

    def compute_sort_key(index: int) -> tuple[float, ...]:
        ms, drop = files[index].latency.ms, files[index].score.drop
        if not meets_limits(files[index], constraints):
            return 2, drop, ms
        return (0, drop, ms) if constraints.latency_ms is not None and ms <= constraints.latency_ms else (1, ms, drop)

    return sorted(range(len(files)), key=compute_sort_key)
