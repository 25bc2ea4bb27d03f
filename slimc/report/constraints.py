"""Constraint violations and warnings for the report."""

from collections import defaultdict
from typing import Any

from slimc.evaluation.tasks.base import get_class_name
from slimc.passes.pruning.allocation import RATIO_TOLERANCE
from slimc.report.advice import diagnose_accuracy_miss, is_reduced, is_training_harmful
from slimc.report.export_result import ExportResult, MeasuredFile
from slimc.report.summary import format_milliseconds

_OVERRUN_RATIO = 1.1  # warn if the compile takes more than this multiple of the time limit
_NEEDS_DATA_HINT = "Pruning needs --data; a directory of unlabelled images is enough."


def list_file_violations(
    export: ExportResult, file: MeasuredFile, budget_ms: float | None, layers: list[dict[str, Any]] | None = None
) -> list[str]:
    """Return one message per limit that `file` violates as measured. `layers` holds its kernel times."""
    latency, score, constraints = file.latency, file.score, export.constraints
    data_free, messages = export.is_data_free, []
    if budget_ms is not None and latency.ms > budget_ms:
        sentences = (
            f"The best latency reached is {format_milliseconds(latency.ms)} ({latency.source}), "
            f"over the {budget_ms:g} ms budget.",
            _describe_bottlenecks(layers) if layers else "",
            _NEEDS_DATA_HINT if data_free else "",
        )
        messages.append(" ".join(filter(None, sentences)))
    for actual, budget, unit in (
        (len(file.content), constraints.max_bytes, "bytes"),
        (file.parameter_count, constraints.max_parameters, "parameters"),
    ):
        if budget is not None and actual > budget:
            remedy = _NEEDS_DATA_HINT if data_free else "Raise it, or use a plan that prunes down to it."
            messages.append(f"The file has {actual:,} {unit}, over the budget of {budget:,}. {remedy}")
    if score.drop > constraints.max_drop and data_free:
        messages.append(
            f"On generated images, the int8 outputs are off by {score.drop:.0f}% of their deviation, too much to trust "
            "unchecked. Give --data; a directory of unlabelled images is enough."
        )
    elif score.drop > constraints.max_drop:
        metric_name = "accuracy" if score.accuracy is not None else "agreement with the original"
        messages.append(
            f"The file loses {score.drop:.2f} points of {metric_name}, over the limit of {constraints.max_drop:g}. "
            f"{diagnose_accuracy_miss(export)}"
        )
    if constraints.max_class_drop is not None and score.class_drops is not None and score.class_counts is not None:
        drops = score.class_drops.nan_to_num(0.0)
        if class_count := score.count_classes_over(constraints.max_class_drop):
            index, others = int(drops.argmax()), f", as are {class_count - 1} more" * (class_count > 1)
            messages.append(
                f"Class {get_class_name(index, export.data.class_names)} loses {drops[index]:.1f} points on "
                f"{int(score.class_counts[index]):,} sample(s), which is over the limit of "
                f"{constraints.max_class_drop:g} for a class{others}. Add samples of it, or compress less."
            )
    return messages


def list_violations(export: ExportResult, layers: list[dict[str, Any]], removed_fraction: float) -> list[str]:
    """Return the violations of the main file. `removed_fraction` is the fraction of unlocked channels pruned."""
    constraints = export.constraints
    messages = list_file_violations(export, export.main_file, constraints.latency_ms, layers)
    if export.test_scores and (test_drop := export.test_scores[1].drop) > constraints.max_drop >= export.score.drop:
        messages.append(
            f"On the test set the file loses {test_drop:.2f} points, over the limit of {constraints.max_drop:g}, "
            f"against {export.score.drop:z.2f} on the validation set. Give validation data that resembles the test "
            "set, or a smaller --max-drop as a margin."
        )
    if constraints.prune is not None and abs(removed_fraction - constraints.prune) > RATIO_TOLERANCE:
        messages.append(
            f"The plan removed {removed_fraction:.0%} of the unlocked channels, "
            f"not the {constraints.prune:.0%} that --prune asks for. Give the amount in only one of the two."
        )
    if export.board and not export.board["outputs_match"]:
        messages.append("The file's outputs on the board differ from those here. Check the --target against the board.")
    return messages


def _describe_bottlenecks(layers: list[dict[str, Any]]) -> str:
    by_op: dict[str, float] = defaultdict(float)
    for entry in layers:
        by_op[entry["op"]] += entry["ms"]
    total = sum(by_op.values())
    if not total:
        return "All of it is onnxruntime's per-call overhead."
    breakdown = ", ".join(f"{op} {by_op[op] / total:.0%}" for op in sorted(by_op, key=lambda op: -by_op[op])[:3])
    return f"What dominates: {breakdown}; the slowest layer is {max(layers, key=lambda entry: entry['ms'])['layer']}."


def list_training_warnings(export: ExportResult) -> list[str]:
    """Return a message if training produced nothing usable."""
    limit = export.constraints.max_drop
    if is_training_harmful(export):
        before, after = min(export.training_outcomes, key=lambda outcome: outcome[1])
        return [
            f"Training made every candidate worse: the best one lost {before:z.1f} points before training "
            f"and {after:.1f} after. Check the labels, the preprocessing and the learning rate."
        ]
    drops = [point["drop"] for point in export.curve if point["parameters"] < export.original.parameter_count]
    if drops and min(drops) > limit and not is_reduced(export):
        return [
            f"Every pruned candidate exceeded the limit of {limit:g} points (the best lost {min(drops):.1f}), "
            "so the file is the unpruned model in int8."
        ]
    return []


def list_warnings(export: ExportResult, seconds: float) -> list[str]:
    messages = []
    if export.is_data_free and is_reduced(export):
        messages.append(
            "The model was reduced as requested, but without real images even mild pruning can cost many points."
        )
    if export.latency.ms >= export.original_latency.ms:
        messages.append("The int8 file is no faster than the float original; deploy model.onnx if only speed matters.")
    if export.board and export.board["throttles"]:
        messages.append(f"The board throttles: under sustained load it became {export.board['slowdown']:.2f}x slower.")
    if seconds > _OVERRUN_RATIO * export.time_limit:
        messages.append(
            f"The compile took {seconds:.1f} s, over the {export.time_limit:g} s limit. Loading, calibration, "
            "checks, fixed step counts and a search step under way are not cut short."
        )
    return messages
