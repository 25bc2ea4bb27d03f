"""Tables and plot for `benchmarks.speedup`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.comparison import CURVES, RATIOS, VARIANTS, Comparison
from benchmarks.compiles import MAX_DROP
from benchmarks.limits import DATA_GROWTH, Budget, Scaling
from benchmarks.output import format_markdown_table
from benchmarks.ratios import Ratio, ScoredFile, compute_mean_ratio, compute_pareto_front

CaseRatios = Mapping[str, Mapping[str, Ratio]]
"""By case, then by measure."""

MAX_PLOTTED_DROP = 12
BASELINE_MARKERS = {
    "float": ("s", "black"),
    "defaults": ("x", "gray"),
    "nncf": ("+", "gray"),
    "tuned": ("D", "gray"),
    "pruning": ("o", "tab:blue"),
    "resized": ("^", "tab:green"),
}
VARIANT_COLOURS = dict(zip(VARIANTS, ("tab:red", "tab:orange"), strict=True))


def compute_mean_ratios(ratios: CaseRatios) -> dict[str, Ratio]:
    parts = {measure: [case[measure] for case in ratios.values() if measure in case] for measure in RATIOS}
    return {measure: compute_mean_ratio(found) for measure, found in parts.items() if found}


def format_ratio_table(ratios: CaseRatios) -> str:
    rows = {**ratios, "Geometric mean": compute_mean_ratios(ratios)}
    table = format_markdown_table(
        [{"Case": case} | {key: str(r) for key, r in row.items()} for case, row in rows.items()]
    )
    return (
        f"{table}\n\n95% intervals in brackets. ≥: slimc is more accurate than any of the baseline's files. "
        "≤: slimc is less accurate than the baseline's fastest file. ~: a mean of both kinds."
    )


def summarize_runs(comparisons: Sequence[Comparison], seconds: float) -> dict[str, str]:
    drops = [comparison.compute_drop(run) for comparison in comparisons for run in comparison.runs]
    time_fractions = [run.compile.seconds / seconds for comparison in comparisons for run in comparison.runs]
    if not drops:
        return {}
    return {
        f"Accuracy lost on unseen images, with --max-drop {MAX_DROP:g}": (
            f"mean {mean(drops):.2f} points over {len(drops)} runs, most {max(drops):.2f}"
        ),
        "Whole compile against --time": f"{min(time_fractions):.0%} to {max(time_fractions):.0%}",
    }


def summarize_budgets(budgets: Sequence[Budget]) -> dict[str, str]:
    claimed = [budget for budget in budgets if budget.reported_met]
    if not budgets:
        return {}
    met_summary = f"{sum(budget.is_met for budget in claimed)} of {len(claimed)} ({len(budgets)} budgets set)"
    return {
        "Latency budgets met when reported met": met_summary,
        "Budget left unused": ", ".join(f"{budget.unused_fraction:.0%}" for budget in claimed) or "none was met",
    }


def summarize_scaling(scaling: Scaling) -> dict[str, str]:
    return {
        "Capture, groups and lowering, ResNet-50": f"{scaling.front_end_seconds:.1f} s",
        "Peak memory, ResNet-50": (
            f"{scaling.peak_gb:.2f} GB; {scaling.grown_peak_gb:.2f} GB with {DATA_GROWTH} times the data"
        ),
    }


def format_file_table(comparison: Comparison) -> str:
    def format_row(name: str, scored: ScoredFile, accuracy: float, drop: float) -> dict[str, str]:
        return {
            comparison.original.case.name: name,
            "ms": f"{scored.latency.ms:.3f}",
            "Accuracy": f"{accuracy:.1f}",
            "Points lost": f"{drop:.1f}",
        }

    original = comparison.baselines["float"].accuracy
    rows = [
        format_row(name, baseline, baseline.accuracy, original - baseline.accuracy)
        for name, baseline in comparison.baselines.items()
    ]
    for run in comparison.runs:
        name = f"slimc {run.variant}, given half {run.half}"
        run_cells = {"Status": run.compile.report["status"], "Compile": f"{run.compile.seconds:.0f} s"}
        rows.append(
            format_row(name, run.scored, run.compute_accuracy(run.scored), comparison.compute_drop(run)) | run_cells
        )
    return format_markdown_table(rows)


def plot_comparisons(comparisons: Sequence[Comparison], path: Path) -> None:
    columns = min(len(comparisons), 3)
    rows = -(-len(comparisons) // columns)
    figure = Figure(figsize=(4.5 * columns, 3.6 * rows + 0.6), layout="constrained")
    legend = {}
    for index, comparison in enumerate(comparisons, start=1):
        axes = figure.add_subplot(rows, columns, index)
        _plot_case(axes, comparison)
        legend |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3 * columns, frameon=False)
    figure.savefig(path, dpi=130)


def _plot_case(axes: Axes, comparison: Comparison) -> None:
    """Plot accuracy drop rather than accuracy, because slimc's runs are evaluated on different halves."""
    original = comparison.baselines["float"].accuracy

    def get_coordinates(points: Sequence[ScoredFile]) -> np.ndarray:
        return np.array([(point.latency.ms, point.accuracy - original) for point in points]).T

    for baseline, (marker, colour) in BASELINE_MARKERS.items():
        if comparison.get_points([baseline]):
            axes.plot(*get_coordinates(comparison.get_points([baseline])), marker, color=colour, label=baseline)
            if baseline in CURVES:
                axes.plot(
                    *compute_pareto_front(*get_coordinates(comparison.get_curve(baseline))), color=colour, linewidth=1
                )
    for run in comparison.runs:
        style = {"color": VARIANT_COLOURS[run.variant], "label": f"slimc, {run.variant}", "markersize": 12}
        axes.plot(run.scored.latency.ms, -comparison.compute_drop(run), "*", **style)
    axes.axhline(-MAX_DROP, color="gray", linestyle=":")
    axes.set(title=comparison.original.case.name, xscale="log", xlabel="Latency, ms", ylabel="Accuracy change, points")
    axes.set_ylim(bottom=max(axes.get_ylim()[0], -MAX_PLOTTED_DROP))
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=NullFormatter())
