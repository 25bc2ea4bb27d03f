"""Measurement of one case in rounds, until the verdict is conclusive or the time limit is reached."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slimc.bench.intervals import MIN_ROUNDS, Interval, Verdict, compute_interval
from slimc.bench.shapes import ShapedModel
from slimc.bench.suite import Limits
from slimc.targets.latency.providers import Latency, LayerTime, MeasuredLatencyProvider, select_timings, summarize_runs
from slimc.targets.runtime.sessions import TemporaryStorageError

logger = logging.getLogger(__name__)

ROUND_SECONDS = 0.25
STORED_DRIFT = 0.03  # relative drift in machine speed between runs, which the variance within a run does not capture
PROFILE_REPEATS = 3
MAX_REPORTED_LAYERS = 8
# A layer is reported if its time grew by this fraction of the model's total, and by this ratio.
MIN_LAYER_GROWTH_FRACTION, MIN_LAYER_GROWTH_RATIO = (
    0.005,
    1.1,
)


@dataclass(frozen=True)
class StoredTimings:
    """Timings from an earlier run on this machine."""

    rounds: Sequence[float]
    layers: Sequence[LayerTime]


@dataclass(frozen=True)
class Check:
    """The result for one limit. It is in ms if `kind` is "budget", and a ratio to the reference if "regression"."""

    kind: str
    limit: float
    measured: Interval
    verdict: Verdict


@dataclass(frozen=True)
class LayerChange:
    name: str
    op: str
    ms: float
    reference_ms: float | None


@dataclass(frozen=True)
class CaseOutcome:
    """`verdict` is None if there is no limit to check. `layers` is empty unless it is "fail" or "inconclusive"."""

    verdict: Verdict | None
    percentile: float
    latency: Latency
    reference_ms: float | None
    checks: list[Check]
    layers: list[LayerChange]
    rounds: list[float]
    seconds: float


def measure_case(
    provider: MeasuredLatencyProvider,
    model: ShapedModel,
    reference: ShapedModel | StoredTimings | None,
    limits: Limits,
    seconds: float,
) -> CaseOutcome:
    """Measure `model` for up to about `seconds`, and check it against `limits` and `reference`.

    Every round opens new sessions, because memory layout can change a session's latency by a few percent.
    """
    start = time.monotonic()
    models = [model, reference] if isinstance(reference, ShapedModel) else [model]
    min_run_count = math.ceil(1.5 * 100 / (100 - limits.percentile))
    round_seconds = ROUND_SECONDS
    rounds: list[list[np.ndarray]] = []
    while True:
        round_start = time.monotonic()
        step = -1 if len(rounds) % 2 else 1  # alternate the load order
        contents, shapes = [entry.content for entry in models[::step]], [entry.shapes for entry in models[::step]]
        runs = provider.benchmark_interleaved(contents, round_seconds, shapes=shapes)[::step]
        elapsed = time.monotonic() - round_start
        if (run_count := min(map(len, runs))) >= min_run_count:
            rounds.append(runs)
        else:  # too few runs to estimate this percentile
            growth = 1.3 * min_run_count / run_count
            round_seconds, elapsed = max(round_seconds, 0.5 * elapsed) * growth, elapsed * growth
        checks = _evaluate_checks(rounds or [runs], reference, limits)
        verdict = _combine_verdicts(checks)
        logger.debug("After %d rounds (last: %d runs): %s", len(rounds), run_count, checks)
        is_conclusive = len(rounds) >= MIN_ROUNDS and verdict != "inconclusive"
        if is_conclusive or time.monotonic() + elapsed - start > seconds:
            break

    rounds = rounds or [runs]
    reference_ms = None
    if isinstance(reference, ShapedModel):
        reference_ms = summarize_runs(_concatenate_rounds(rounds, 1), limits.percentile).ms
    elif reference:
        reference_ms = compute_interval(reference.rounds).value
    return CaseOutcome(
        verdict=verdict,
        percentile=limits.percentile,
        latency=summarize_runs(_concatenate_rounds(rounds, 0), limits.percentile),
        reference_ms=reference_ms,
        checks=checks,
        layers=_find_regressed_layers(provider, model, reference) if verdict in ("fail", "inconclusive") else [],
        rounds=[_compute_percentile(runs[0], limits.percentile) for runs in rounds],
        seconds=time.monotonic() - start,
    )


def _compute_percentile(runs: np.ndarray, percentile: float) -> float:
    # Weibull's method does not understate a tail taken from few runs.
    return float(np.percentile(select_timings(runs, percentile), percentile, method="weibull"))


def _compute_latency_ratio(runs: np.ndarray, reference: np.ndarray, percentile: float) -> float:
    if percentile != 50:
        return _compute_percentile(runs, percentile) / _compute_percentile(reference, percentile)
    # Adjacent turns have the same system load and clock speed, so paired ratios have lower variance.
    pairs = ((runs[runs[:, 0] == turn], reference[reference[:, 0] == turn]) for turn in np.unique(runs[:, 0]))
    return float(
        np.median(
            [
                _compute_percentile(model_runs, 50) / _compute_percentile(reference_runs, 50)
                for model_runs, reference_runs in pairs
            ]
        )
    )


def _evaluate_checks(
    rounds: list[list[np.ndarray]], reference: ShapedModel | StoredTimings | None, limits: Limits
) -> list[Check]:
    round_latencies = [_compute_percentile(runs[0], limits.percentile) for runs in rounds]
    allowed_ratio = 1 + limits.max_regression / 100
    measured = []
    if limits.latency_ms is not None:
        measured.append(("budget", limits.latency_ms, compute_interval(round_latencies)))
    if isinstance(reference, ShapedModel):
        ratios = [
            _compute_latency_ratio(model_runs, reference_runs, limits.percentile)
            for model_runs, reference_runs in rounds
        ]
        measured.append(("regression", allowed_ratio, compute_interval(ratios)))
    elif reference:
        measured.append(
            ("regression", allowed_ratio, compute_interval(round_latencies, reference.rounds, STORED_DRIFT))
        )
    return [Check(kind, limit, estimate, estimate.compare_to_limit(limit)) for kind, limit, estimate in measured]


def _combine_verdicts(checks: list[Check]) -> Verdict | None:
    worst_first: list[Verdict] = ["fail", "inconclusive", "pass"]
    return min((check.verdict for check in checks), key=worst_first.index, default=None)


def _concatenate_rounds(rounds: list[list[np.ndarray]], index: int) -> np.ndarray:
    """Return the runs of the model at `index` from all `rounds`, with consecutive turn numbers."""
    parts = [runs[index] for runs in rounds]
    offsets = np.cumsum([0, *(part[-1, 0] + 1 for part in parts[:-1])])
    return np.concatenate([np.add(part, (offset, 0, 0)) for part, offset in zip(parts, offsets, strict=True)])


def measure_layer_times(provider: MeasuredLatencyProvider, model: ShapedModel) -> list[LayerTime]:
    """Return the total time for each node name, as the minimum over `PROFILE_REPEATS` profiles.

    Return no layers if the profile cannot be written, since no verdict depends on them.
    """
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0] * PROFILE_REPEATS)
    ops = {}
    for repeat in range(PROFILE_REPEATS):
        try:
            layers = provider.profile_layers(model.content, shapes=model.shapes)
        except TemporaryStorageError as error:
            logger.warning("Layer times are omitted. %s", error)
            return []
        for layer in layers:
            totals[layer.name][repeat] += layer.ms
            ops[layer.name] = layer.op
    return [LayerTime(name, ops[name], min(times)) for name, times in totals.items()]


def _find_regressed_layers(
    provider: MeasuredLatencyProvider, model: ShapedModel, reference: ShapedModel | StoredTimings | None
) -> list[LayerChange]:
    """Return the layers with the largest slowdown, or the slowest layers if `reference` is None."""
    layers = measure_layer_times(provider, model)
    if reference is None:
        changes = [LayerChange(layer.name, layer.op, layer.ms, None) for layer in layers]
    else:
        reference_layers = (
            measure_layer_times(provider, reference) if isinstance(reference, ShapedModel) else reference.layers
        )
        reference_ms_by_name = defaultdict(float, {layer.name: layer.ms for layer in reference_layers})
        min_growth_ms = MIN_LAYER_GROWTH_FRACTION * sum(reference_ms_by_name.values())
        changes = [
            LayerChange(layer.name, layer.op, layer.ms, reference_ms_by_name[layer.name])
            for layer in layers
            if layer.ms
            > max(
                reference_ms_by_name[layer.name] * MIN_LAYER_GROWTH_RATIO,
                reference_ms_by_name[layer.name] + min_growth_ms,
            )
        ]
    return sorted(changes, key=lambda change: (change.reference_ms or 0) - change.ms)[:MAX_REPORTED_LAYERS]
