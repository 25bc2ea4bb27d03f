"""Measurement of a list of cases on one machine."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from slimc.bench.baseline import Baseline, BaselineEntry, compute_digest, save_baseline
from slimc.bench.gate import CaseOutcome, StoredTimings, measure_case, measure_layer_times
from slimc.bench.shapes import ShapedModel, format_shapes
from slimc.bench.suite import Case, read_model
from slimc.errors import InputError
from slimc.targets.latency.providers import (
    InputShapes,
    MeasuredLatencyProvider,
    ModelExecutionError,
    open_latency_provider,
)
from slimc.targets.spec import resolve_target


@dataclass(frozen=True)
class CaseResult:
    name: str
    model: Path
    reference: str | None
    outcome: CaseOutcome
    input_shapes: InputShapes


def open_measured_provider(target: str | None, threads: int | None, board: str | None) -> MeasuredLatencyProvider:
    """Return a measuring provider, or raise `InputError` if `target` could only be estimated.

    If `target` is None, any machine with a core for each thread is accepted.
    """
    if target is None:
        host_provider = MeasuredLatencyProvider(resolve_target("host", threads), board)
        host_provider.require_enough_cores()
        return host_provider
    provider = open_latency_provider(resolve_target(target, threads), board)
    if not isinstance(provider, MeasuredLatencyProvider):
        raise InputError(
            f"This machine does not match target {provider.target.name}, and bench does not estimate. "
            "Give --board, or leave out --target to time this machine."
        )
    return provider


def _load_model(path: Path, case: Case) -> ShapedModel:
    return ShapedModel.resolve(read_model(path), case.input_shapes, str(path))


def run_cases(
    provider: MeasuredLatencyProvider, cases: list[Case], baseline: Baseline | None, seconds: float
) -> Iterator[CaseResult]:
    for case in cases:
        model = _load_model(case.model, case)
        reference: ShapedModel | StoredTimings | None = None
        label = None
        if case.against:
            reference, label = _load_model(case.against, case), str(case.against)
        elif baseline:
            reference = baseline.get_reference(case, model.shapes, provider.measured_on)
            kinds = {ShapedModel: "the baseline, timed again", StoredTimings: "the baseline's stored timings"}
            label = kinds.get(type(reference), "nothing: the baseline has no such case")
        if isinstance(reference, ShapedModel) and not model.has_same_shapes(reference):
            raise InputError(
                f"{case.model} has inputs {format_shapes(model.shapes)}, but {case.against or 'the baseline'} has "
                f"{format_shapes(reference.shapes)}. Compare models at the same shapes with --input-shape, "
                "or check each against --latency-ms."
            )
        try:
            outcome = measure_case(provider, model, reference, case, seconds)
        except ModelExecutionError as error:
            raise InputError(f"{case.model}{f' against {label}' if reference else ''}: {error}") from error
        yield CaseResult(case.name, case.model, label, outcome, model.shapes)


def record_baseline(provider: MeasuredLatencyProvider, results: list[CaseResult], directory: Path) -> None:
    entries = {}
    for result in results:
        model = ShapedModel.resolve(read_model(result.model), list(result.input_shapes.values()), str(result.model))
        outcome = result.outcome
        layers = measure_layer_times(provider, model)
        entry = BaselineEntry(
            sha256=compute_digest(model.content),
            percentile=outcome.percentile,
            rounds=outcome.rounds,
            layers=layers,
            input_shapes=model.shapes,
        )
        entries[result.name] = entry, model.content
    save_baseline(directory, provider.measured_on, entries)
