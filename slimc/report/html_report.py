"""The HTML report and the page of changed predictions: self-contained, without scripts."""

import base64
from collections import defaultdict
from typing import Any

import jinja2

from slimc.report import charts, summary
from slimc.report.export_result import INT8_MODEL_FILE

_MIN_LOSS = 1e-6  # the axis is logarithmic
# Descriptions of the keys in the training log. A user's own loss is shown by its class name.
_LOSS_DESCRIPTIONS = {
    "LabelLoss": "Error against the labels",
    "UserLoss": "Your loss function",
    "SoftLoss": "Difference from the teacher's outputs",
    "HeadsLoss": "Difference from the teacher's outputs",
    "LastMapLoss": "Difference from the teacher's last features",
    "HeadMapsLoss": "Difference from the teacher's head features",
    "FeatureLoss": "Difference from the teacher's named features",
    "ScalePenalty": "Penalty on BatchNorm scales",
}
_STAGE_DESCRIPTIONS = {"distill": "distillation from the teacher", "qat": "quantization-aware training"}


def _load_template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("slimc.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["ms"] = summary.format_milliseconds
    environment.globals["charts"] = charts
    return environment.get_template(name)


def render_html(report: dict[str, Any]) -> str:
    """Return report.html, which holds no pixels or predictions of the user's samples."""
    return _load_template("report.html").render(
        report=report,
        rows=summary.build_comparison_rows(report),
        file_headings=summary.FILE_HEADINGS,
        file_rows=summary.build_file_rows(report),
        status_reasons=summary.list_status_reasons(report),
        evidence=summary.list_evidence(report),
        remarks=summary.list_remarks(report),
        curve=_build_tradeoff_chart(report),
        training=_build_training_charts(report["training"]),
        times=_group_layer_times(report["latency"]["layers"]),
        loss_descriptions=_LOSS_DESCRIPTIONS,
        stage_descriptions=_STAGE_DESCRIPTIONS,
    )


def render_changed_predictions(report: dict[str, Any], thumbnails: dict[int, bytes]) -> str:
    """Return the page of changed predictions. `thumbnails` holds JPEG files by validation sample index."""
    encoded = {sample: base64.b64encode(jpeg).decode() for sample, jpeg in thumbnails.items()}
    return _load_template("changed_predictions.html").render(report=report, thumbnails=encoded)


def _build_tradeoff_chart(report: dict[str, Any]) -> dict[str, Any] | None:
    latency, accuracy = report["latency"], report["accuracy"]
    if accuracy["drop"] is None:
        return None
    labelled = accuracy["original"] is not None
    original_score = accuracy["original"] if labelled else 100.0
    points = [
        *(("candidate", "candidate", point["ms"], original_score - point["drop"]) for point in report["curve"]),
        *(("pareto", file["file"], file["ms"], original_score - file["drop"]) for file in report.get("pareto", [])),
        ("original", "original", latency["original_ms"], original_score),
        ("compiled", INT8_MODEL_FILE, latency["ms"], original_score - accuracy["drop"]),
    ]
    floor = max(0.0, original_score - accuracy["limit"])
    budgets = [entry["latency_ms"] for entry in report.get("budgets", [])]
    times = [ms for *_, ms, _ in points] + budgets
    y_title = f"{'Accuracy' if labelled else 'Agreement'} ({accuracy['metric']})"
    return {
        "x": charts.create_x_axis(f"Latency in ms ({latency['source']})", times, logarithmic=True),
        "y": charts.create_y_axis(y_title, [floor, *(score for *_, score in points)]),
        "points": points,
        "floor": floor,
        "budgets": budgets,
    }


def _build_training_charts(log: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return one chart per stage, with one line per loss term and training run."""
    stages = defaultdict(list)
    for entry in log:
        if "losses" in entry:
            stages[entry["stage"]].append(entry)
    stage_charts = []
    for stage, entries in stages.items():
        terms: dict[str, list[list[tuple[int, float]]]] = defaultdict(list)
        for epoch, entry in enumerate(entries, start=1):
            new_run = epoch == 1 or entry["step"] <= entries[epoch - 2]["step"]
            for term, loss in entry["losses"].items():
                if new_run or not terms[term]:
                    terms[term].append([])
                terms[term][-1].append((epoch, max(loss, _MIN_LOSS)))
        losses = (loss for lines in terms.values() for line in lines for _, loss in line)
        x = charts.create_x_axis("Cumulative epochs; a dot ends each run", [0, len(entries)], integer=True)
        y = charts.create_y_axis("Loss", losses, logarithmic=True)
        stage_charts.append({"stage": stage, "epochs": len(entries), "x": x, "y": y, "terms": terms})
    return stage_charts


def _group_layer_times(kernels: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Sum the kernel times by layer, in execution order."""
    by_layer = defaultdict(list)
    for kernel in kernels:
        by_layer[kernel["layer"]].append(kernel)
    return [
        {
            "layer": name,
            "ops": list(dict.fromkeys(k["op"] for k in layer_kernels)),
            "ms": sum(k["ms"] for k in layer_kernels),
        }
        for name, layer_kernels in by_layer.items()
    ]
