"""The contents of report.json. docs/outputs.md describes each key."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from slimc.evaluation.evaluator import EvaluationResult
from slimc.ir.groups import find_groups
from slimc.ir.subgraph import get_internal_resolution
from slimc.plan import Plan
from slimc.report import changed_predictions, constraints, evidence, layers
from slimc.report.export_result import INT8_MODEL_FILE, ExportResult
from slimc.report.redaction import redact_paths
from slimc.report.sparsity import measure_sparsity

FORMAT = 1


def build_report(
    export: ExportResult, plan: Plan, shape_origin: str, seconds: float, input_files: Sequence[Path] = ()
) -> dict[str, Any]:
    original, student, latency, score = (
        export.original,
        export.student,
        export.latency,
        export.score,
    )
    data_free, signature = export.is_data_free, original.signature
    before, after = find_groups(original), find_groups(student)
    removed_count = sum(g.channels for g in before.groups) - sum(g.channels for g in after.groups)
    removed_fraction = removed_count / max(1, sum(group.channels for group in before.prunable_groups))
    kept_channels = {group.name: group.channels for group in after.groups}
    times = layers.list_layer_times(export.quantized, export.layers)
    violations = constraints.list_violations(export, times, removed_fraction)
    unverified_reasons = evidence.list_unverified_reasons(export, export.main_file, export.constraints.latency_ms)
    status = evidence.get_status(violations, unverified_reasons)
    training_warnings = constraints.list_training_warnings(export)
    report = {
        "format": FORMAT,
        "slimc": version("slimc"),
        "status": status,
        "strict": plan.strict,
        "obstacles": violations,
        "unverified_reasons": unverified_reasons,
        "training_warnings": training_warnings,
        "evidence": export.data.evidence,
        "latency": asdict(latency)
        | {
            "original_ms": export.original_latency.ms,
            "budget_ms": export.constraints.latency_ms,
            "percentile": plan.percentile,
            "batch_size": 1,
            "machine": export.machine,
            "layers": times,
        },
        "accuracy": {
            "original": export.evaluator.original.accuracy,
            "compiled": score.accuracy,
            "metric": export.evaluator.metric,
            "agreement": None if data_free else score.agreement,
            "drop": None if data_free else score.drop,
            "drop_interval": None if data_free else _compute_drop_interval(score),
            "limit": None if data_free else export.constraints.max_drop,
            "samples": 0 if data_free else len(score.sample_deltas),
            "worst_class": changed_predictions.find_worst_class(score, export.data),
            "changed": changed_predictions.find_changed_predictions(score, export.evaluator, export.data),
            "significant_classes": changed_predictions.list_significant_classes(score, export.data),
            "class_limit": export.constraints.max_class_drop,
            "test": _describe_test_scores(export),
        }
        | _describe_confidence(export),
        "pareto": [
            {
                "file": name,
                "ms": file.latency.ms,
                "drop": file.score.drop,
                "drop_bound": file.score.compute_drop_bound(evidence.CONFIDENCE),
                "is_main": file.content == export.int8_file,
            }
            for name, file in export.pareto_front.items()
        ],
        "budgets": _list_budgets(export, status),
        "parameters": {"original": original.parameter_count, "compiled": student.parameter_count},
        "size": {"original_bytes": export.original_bytes, "bytes": len(export.int8_file)},
        "size_budgets": {"bytes": export.constraints.max_bytes, "parameters": export.constraints.max_parameters},
        "sparsity": measure_sparsity(export),
        "channels_removed": removed_fraction,
        "resolution": {
            "input": list(get_internal_resolution(original)),
            "inside": list(get_internal_resolution(student)),
        },
        "widths": [
            {"layer": g.name, "original": g.channels, "compiled": kept_channels.get(g.name, 0)}
            for g in before.prunable_groups
        ],
        "batch_norm_scales": layers.compute_batch_norm_histograms(original, student),
        "locked_groups": layers.list_locked_groups(before),
        "float_ops": layers.list_float_ops(export.quantized, export.unfused),
        "checks": {"float_error": export.float_error, "simulation": asdict(export.simulation)},
        "board": export.board,
        "board_lost": export.board_lost,
        "target": export.target_name,
        "inputs": {name: list(size) for name, size in zip(signature.input_names, signature.input_shapes, strict=True)},
        "input_shape_origin": shape_origin,
        "outputs": list(signature.output_names),
        "dynamic_batch": plan.dynamic_batch,
        "uint8_input": plan.uint8_input,
        "task": export.task_name,
        "data": {"kind": export.data.kind, "train": len(export.data.train), "val": len(export.data.val)},
        "class_names": export.data.class_names,
        "preprocessing": export.data.preprocessing and export.data.preprocessing.as_dict(),
        "preprocessing_source": export.data.preprocessing_source,
        "plan": list(export.quantized.history),
        "curve": export.curve,
        "training": export.training_log,
        "training_seconds": export.training_seconds,
        "seed": plan.seed,
        "seconds": seconds,
        "notes": [
            *export.data.notes,
            *export.notes,
            *training_warnings,
            *unverified_reasons,
            *constraints.list_warnings(export, seconds),
        ],
    }
    # Replace NaN and infinity, which a diverged training run can log, with null.
    report = json.loads(json.dumps(report, default=str), parse_constant=lambda _: None)
    sources = plan.data if isinstance(plan.data, tuple | list) else [plan.data]
    paths = (path for path in (*input_files, *sources, plan.target) if isinstance(path, str | Path))
    return redact_paths(report, (path for path in paths if Path(path).expanduser().exists()))


def _describe_confidence(export: ExportResult) -> dict[str, Any]:
    score, limit = export.score, export.constraints.max_drop
    fields = {
        "drop_bound": score.compute_drop_bound(evidence.CONFIDENCE),
        "confidence": evidence.CONFIDENCE,
        "independent_samples": score.independent_count,
        "required_samples": evidence.estimate_required_samples(score, limit),
        "bound_forecast": evidence.forecast_drop_bounds(score),
        "output_drops": score.output_drops,
    }
    return dict.fromkeys(fields) if export.is_data_free else fields


def _describe_test_scores(export: ExportResult) -> dict[str, Any] | None:
    if export.test_scores is None:
        return None
    original, score = export.test_scores
    return {
        "original": original.accuracy,
        "compiled": score.accuracy,
        "agreement": score.agreement,
        "drop": score.drop,
        "drop_interval": _compute_drop_interval(score),
        "drop_bound": score.compute_drop_bound(evidence.CONFIDENCE),
        "samples": len(score.sample_deltas),
    }


def _list_budgets(export: ExportResult, main_status: str) -> list[dict[str, Any]]:
    """Return the main file for the first budget. Each other gets the most accurate file within it, or the fastest."""
    main = INT8_MODEL_FILE, export.main_file
    front, entries = list(export.pareto_front.items()) or [main], []
    for index, budget_ms in enumerate(export.constraints.latency_budgets):
        (name, file), status = main, main_status
        if index:
            name, file = next((entry for entry in reversed(front) if entry[1].latency.ms <= budget_ms), front[0])
            status = evidence.get_status(
                constraints.list_file_violations(export, file, budget_ms),
                evidence.list_unverified_reasons(export, file, budget_ms),
            )
        drop = None if export.is_data_free else file.score.drop
        entries.append({"latency_ms": budget_ms, "file": name, "ms": file.latency.ms, "drop": drop, "status": status})
    return entries


def _compute_drop_interval(score: EvaluationResult) -> list[float]:
    """Return the paired 95% interval of the drop.

    For 0/1 metrics, one sample is added to the error, so that the interval has positive width when nothing changed.
    """
    error = math.hypot(score.standard_error, 0 if score.predictions is None else 100 / score.independent_count)
    lower_bound = 0.0 if score.accuracy is None else -100.0
    upper_bound = max(score.drop + 1.96 * error, score.compute_drop_bound(0.975))  # never inside the reported bound
    return [max(lower_bound, score.drop - 1.96 * error), min(100.0, upper_bound)]
