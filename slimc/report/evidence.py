"""Whether the measurements of a file support the claim that it is within the limits."""

import math
from typing import Any, Literal

from scipy.special import ndtri

from slimc.evaluation.evaluator import EvaluationResult
from slimc.evaluation.tasks.base import get_class_name
from slimc.report.export_result import ExportResult, MeasuredFile
from slimc.report.summary import format_milliseconds
from slimc.targets.latency.providers import Latency

CONFIDENCE = 0.9
_MIN_INDEPENDENT_SAMPLES = 8  # the bound relies on a variance estimate, which fewer samples cannot give
_MIN_RUNS, _MIN_TAIL_RUNS = 10, 3  # timed runs in all, and above the percentile
_FORECAST_FACTORS = (2, 4, 10)
_SEARCHED_FACTORS = (1.25, 1.5, 2, 3, 4, 6, 10, 20, 50, 100)


def get_status(violations: list[str], unverified_reasons: list[str]) -> Literal["met", "unverified", "missed"]:
    return "missed" if violations else "unverified" if unverified_reasons else "met"


def compute_required_runs(percentile: float) -> int:
    """Return the number of timed runs that a latency at `percentile` needs."""
    return max(_MIN_RUNS, round(100 * _MIN_TAIL_RUNS / (100 - percentile)))


def forecast_drop_bounds(score: EvaluationResult) -> list[dict[str, Any]]:
    """Return the bound that multiples of the independent samples would give, if the estimate stayed the same."""
    return [
        {"samples": factor * score.independent_count, "drop_bound": score.compute_drop_bound(CONFIDENCE, factor)}
        for factor in _FORECAST_FACTORS
    ]


def estimate_required_samples(score: EvaluationResult, max_drop: float) -> int | None:
    """Return about how many independent samples bring the bound within `max_drop`; None if 100 times as many do not."""
    for factor in (1, *_SEARCHED_FACTORS):
        count = math.ceil(factor * score.independent_count)
        if count >= _MIN_INDEPENDENT_SAMPLES and score.compute_drop_bound(CONFIDENCE, factor) <= max_drop:
            return count
    return None


def list_unverified_reasons(export: ExportResult, file: MeasuredFile, budget_ms: float | None) -> list[str]:
    """Return one message for each limit that `file` meets as measured, but on insufficient evidence."""
    reasons = (
        _check_accuracy_evidence(export, file.score),
        _check_class_evidence(export, file.score),
        _check_latency_evidence(file.latency, export.constraints.percentile, budget_ms),
    )
    return [reason for reason in reasons if reason]


def _check_accuracy_evidence(export: ExportResult, score: EvaluationResult) -> str | None:
    if export.is_data_free:
        return "Accuracy is unverified: it takes real images to measure it. Give --data, with or without labels."
    limit, count, bound = export.constraints.max_drop, score.independent_count, score.compute_drop_bound(CONFIDENCE)
    if score.drop > limit or (bound <= limit and count >= _MIN_INDEPENDENT_SAMPLES):
        return None
    required_count = estimate_required_samples(score, limit)
    remedy = (
        f"About {required_count:,} would confirm it, if the result holds on them."
        if required_count
        else "The result is too close to the limit for more samples to settle it."
    )
    conclusion = f"rule out a loss of {bound:.2f} points" if bound > limit else "estimate the loss"
    return (
        f"Accuracy is unverified: {count:,} independent validation sample(s) are too few to {conclusion}, "
        f"and the limit is {limit:g}. {remedy}"
    )


def _check_class_evidence(export: ExportResult, score: EvaluationResult) -> str | None:
    limit, drops, errors = export.constraints.max_class_drop, score.class_drops, score.class_standard_errors
    if limit is None or export.is_data_free:
        return None
    if drops is None or errors is None or score.class_counts is None or not drops.isfinite().any():
        return "--max-class-drop is unverified: it needs labels and a task with classes."
    bounds = (drops + float(ndtri(CONFIDENCE)) * errors).nan_to_num(-math.inf).masked_fill(drops > limit, -math.inf)
    if bounds[index := int(bounds.argmax())] <= limit:
        return None
    return (
        f"--max-class-drop is unverified: {int(score.class_counts[index]):,} validation sample(s) of class "
        f"{get_class_name(index, export.data.class_names)} are too few to rule out a loss of {bounds[index]:.1f} "
        f"points, and the limit is {limit:g}. Add samples of that class."
    )


def _check_latency_evidence(latency: Latency, percentile: float, budget_ms: float | None) -> str | None:
    if latency.source == "estimated":
        return "Latency is unverified: give --board, or run `slimc bench` on the target, to measure it."
    if latency.runs < (required_runs := compute_required_runs(percentile)):
        return (
            f"Latency is unverified: {latency.runs:,} runs were timed, and p{percentile:g} needs {required_runs:,}. "
            "Confirm it with `slimc bench`, or give a longer --time."
        )
    if budget_ms is not None and latency.ms <= budget_ms < latency.high_ms:
        return (
            f"Latency is unverified: its 95% interval reaches {format_milliseconds(latency.high_ms)}, "
            f"over the {budget_ms:g} ms budget. Confirm it with `slimc bench`."
        )
    return None
