"""The text summary that compares the original and the compiled model."""

from io import StringIO
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from slimc.report.export_result import INT8_MODEL_FILE

FILE_HEADINGS = "File", "Latency", "Points lost", "Upper bound", "Best for budget"
_MAX_LISTED_CLASSES = 5


def format_milliseconds(ms: float) -> str:
    return f"{ms:.3g} ms" if ms < 100 else f"{ms:,.0f} ms"


def _format_size(byte_count: int) -> str:
    return f"{byte_count / 1e6:.2f} MB" if byte_count >= 1e5 else f"{byte_count / 1e3:.1f} kB"


def _format_change(before: float, after: float, better: str, worse: str) -> str:
    if before == after:
        return "same"
    factor = max(before, after) / min(before, after)
    return f"{factor:.{1 if factor >= 2 else 2}f}x {better if after < before else worse}"


def format_table(table: Table) -> str:
    """Render `table` as plain text, without interpreting markup in layer or class names."""
    console = Console(file=StringIO(), width=120, markup=False, highlight=False, emoji=False, color_system=None)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def create_table(*headings: str) -> Table:
    return Table(*headings, box=box.MARKDOWN, show_edge=False)


def format_summary(report: dict[str, Any]) -> str:
    table = create_table("", "Original", "Compiled", "Change")
    for row in build_comparison_rows(report):
        table.add_row(*row)
    lines = [format_table(table), ""]
    if file_rows := build_file_rows(report):
        files = create_table(*FILE_HEADINGS)
        for row in file_rows:
            files.add_row(*row)
        lines += [format_table(files), ""]
    lines += [*list_evidence(report), *list_remarks(report), *list_status_reasons(report)]
    return "\n".join([*lines, f"Status: {report['status']}"])


def build_file_rows(report: dict[str, Any]) -> list[tuple[str, ...]]:
    """Return a row under `FILE_HEADINGS` for the main file and each Pareto file, or none if there is only one file."""
    accuracy, budgets = report["accuracy"], report.get("budgets", [])
    files = report.get("pareto", [])
    if all(file["is_main"] for file in files) and len(budgets) < 2:
        return []
    main = accuracy | {"file": INT8_MODEL_FILE, "ms": report["latency"]["ms"], "is_main": False}
    return [
        (
            file["file"] + " (copy of the first)" * file["is_main"],
            format_milliseconds(file["ms"]),
            *("unknown" if file[key] is None else f"{file[key]:z.1f}" for key in ("drop", "drop_bound")),
            ", ".join(f"{b['latency_ms']:g} ms: {b['status']}" for b in budgets if b["file"] == file["file"]),
        )
        for file in (main, *files)
    ]


def list_status_reasons(report: dict[str, Any]) -> list[str]:
    """Return the messages that are shown beside the status."""
    classes, lines = report["accuracy"].get("significant_classes", []), []
    if classes:
        entries = [
            f"{entry['name']} by {entry['drop']:.1f} points on {entry['samples']:,} samples"
            for entry in classes[:_MAX_LISTED_CLASSES]
        ]
        others = f", and {len(classes) - len(entries)} more" * (len(classes) > len(entries))
        hint = " --max-class-drop limits this." * (report["accuracy"]["class_limit"] is None)
        lines.append(f"Classes that got significantly worse: {', '.join(entries)}{others}.{hint}")
    return [*report.get("training_warnings", []), *report["obstacles"], *lines, *report.get("unverified_reasons", [])]


def list_evidence(report: dict[str, Any]) -> list[str]:
    """Return what the accuracy figures rest on: the samples, the confidence bound and the preprocessing."""
    accuracy, lines = report["accuracy"], list(report.get("evidence", []))
    if accuracy.get("drop_bound") is not None:
        forecast = ", ".join(
            f"{entry['drop_bound']:z.1f} with {entry['samples']:,}" for entry in accuracy["bound_forecast"]
        )
        lines.append(
            f"With {accuracy['confidence']:.0%} confidence, the loss on new data of the same kind is at most "
            f"{accuracy['drop_bound']:z.1f} points, from {accuracy['independent_samples']:,} independent samples. "
            f"More samples would tighten that to about {forecast}."
        )
    if len(drops := accuracy.get("output_drops") or ()) > 1:
        lines.append(f"Points lost by each output: {', '.join(f'{drop:z.1f}' for drop in drops)}.")
    return [*lines, _describe_preprocessing(report["preprocessing"], report.get("preprocessing_source"))]


def _describe_preprocessing(preprocessing: dict[str, Any] | None, source: str | None) -> str:
    if preprocessing is None:
        return "Preprocessing: none by slimc; the model receives the data's tensors unchanged."

    def format_value(value: Any) -> str:
        if isinstance(value, list):
            return ",".join(map(format_value, value))
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    settings = "; ".join(f"{key.replace('_', ' ')} {format_value(value)}" for key, value in preprocessing.items())
    return f"Preprocessing: {settings}. Source: {(source or 'not recorded').removesuffix('.')}."


def build_comparison_rows(report: dict[str, Any]) -> list[tuple[str, ...]]:
    latency, accuracy, parameters, size = (report[key] for key in ("latency", "accuracy", "parameters", "size"))
    statistic = "median" if latency["percentile"] == 50 else f"p{latency['percentile']:g}"
    test = accuracy.get("test")
    times = latency["original_ms"], latency["ms"]
    sizes, counts = (size["original_bytes"], size["bytes"]), (parameters["original"], parameters["compiled"])
    return [
        (
            f"Latency ({statistic}, {latency['source']})",
            *map(format_milliseconds, times),
            _format_change(*times, "faster", "slower"),
        ),
        _build_accuracy_row(accuracy),
        *([_build_accuracy_row(test | {"metric": f"{test['samples']:,} test samples"})] if test else []),
        ("File size", *map(_format_size, sizes), _format_change(*sizes, "smaller", "larger")),
        ("Parameters", *(f"{count:,}" for count in counts), _format_change(*counts, "fewer", "more")),
    ]


def _build_accuracy_row(accuracy: dict[str, Any]) -> tuple[str, ...]:
    if accuracy["agreement"] is None:
        return "Accuracy", "unknown", "unknown", "no data"
    if accuracy["compiled"] is None:
        return f"Agreement ({accuracy['metric']})", "100.0", f"{accuracy['agreement']:.1f}", "no labels"
    low, high = accuracy["drop_interval"]
    change = f"{-accuracy['drop']:+z.1f} (95%: {-high:+z.1f} to {-low:+z.1f})"
    return f"Accuracy ({accuracy['metric']})", f"{accuracy['original']:.1f}", f"{accuracy['compiled']:.1f}", change


def list_remarks(report: dict[str, Any]) -> list[str]:
    latency, resolution, worst = report["latency"], report["resolution"], report["accuracy"]["worst_class"]
    machine = f"{latency['machine']['cpu']}, {latency['machine']['threads']} thread(s), batch 1"
    if latency["source"] == "measured":
        lines = [
            f"Timed on {machine}: median {format_milliseconds(latency['median_ms'])}, "
            f"p99 {format_milliseconds(latency['p99_ms'])}, {latency['runs']} runs."
        ]
    else:
        low, high = format_milliseconds(latency["low_ms"]), format_milliseconds(latency["high_ms"])
        lines = [f"Latency is estimated for {machine}: {low} to {high}."]
    if resolution["inside"] != resolution["input"]:
        outer, inner = ("x".join(map(str, resolution[key])) for key in ("input", "inside"))
        lines.append(f"Resolution lowered inside the file from {outer} to {inner}; --keep-resolution forbids this.")
    if report["channels_removed"]:
        lines.append(f"Removed {report['channels_removed']:.0%} of the unlocked channels.")
    if sparsity := report["sparsity"]:
        lines.append(
            f"{sparsity['zeros']:.0%} of the int8 weights are zero. Gzipped, the file takes "
            f"{_format_size(sparsity['gzip_bytes'])}, "
            f"against {_format_size(sparsity['dense_gzip_bytes'])} before they were zeroed. "
            "Zeros do not shrink the file itself, and onnxruntime runs no faster for them."
        )
    if worst:
        lines.append(f"The class that lost most is {worst['name']}, by {worst['drop']:.1f} points.")
    if layers := [entry["layer"] for entry in report["float_ops"] if entry["op"] in ("conv", "linear")]:
        lines.append(f"Layers left in float: {', '.join(layers)}.")
    shown = {*list_status_reasons(report), *report.get("evidence", [])}
    return [*lines, *(note for note in report["notes"] if note not in shown)]
