"""The effect of labels: the same training images and latency budget, with and without class directories.

slimc gets only the flowers training images, and both models are evaluated on all of `val`. The budget is a fraction of
the tuned quantizer's latency. Compiles are cached in the work directory.
"""

from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks import options
from benchmarks.cases import CASES, prepare_original
from benchmarks.comparison import prepare_float_file
from benchmarks.compiles import Conditions, run_slimc
from benchmarks.limits import load_or_measure_budgets
from benchmarks.onnx_files import compute_correct_mask, load_or_compute_logits
from benchmarks.output import configure_logging, format_markdown_table, write_results
from benchmarks.timing import describe_machine, time_files

FLOWERS = [name for name, case in CASES.items() if case.dataset == "flowers"]


def format_paired_difference(correct_mask: np.ndarray, reference_mask: np.ndarray) -> str:
    gains = 100 * (correct_mask.astype(float) - reference_mask)
    half_width = 1.96 * gains.std() / len(gains) ** 0.5
    return f"{gains.mean():+.1f} ({gains.mean() - half_width:+.1f} to {gains.mean() + half_width:+.1f})"


@click.command(help=__doc__, epilog=options.FLOWERS_SOURCE, context_settings={"show_default": True})
@options.flowers(required=True)
@options.models
@options.work
@click.option("--case", "name", type=click.Choice(FLOWERS), default=FLOWERS[0])
@click.option("--time", "seconds", type=options.Seconds(), default="5m", help="For each compile.")
@options.timing
@options.recompile
def main(flowers: Path, models: Path | None, work: Path, name: str, **condition_options: Any) -> None:
    configure_logging()
    conditions = Conditions(threads=1, slimc_options="", **condition_options)
    data = options.open_datasets({"flowers": flowers}, {"flowers"}, work / "data")("flowers")
    original = prepare_original(CASES[name], data, models, work, None)
    files = {"Float": prepare_float_file(original)}
    ms = min(load_or_measure_budgets(original, conditions))
    compiles = {
        kind: run_slimc(original, conditions, f"{kind.lower()}-{ms}ms", directory, ["--latency-ms", str(ms)])
        for kind, directory in (("Labelled", flowers / "train"), ("Unlabelled", data.prepare_unlabelled_directory()))
    }
    files |= {kind: result.file for kind, result in compiles.items()}
    latencies = time_files(files, conditions.timing_seconds, 1)
    correct_masks = {
        kind: compute_correct_mask(load_or_compute_logits(file, data.val), data.val) for kind, file in files.items()
    }
    rows = [
        {
            "File": kind,
            "ms": f"{latencies[kind].ms:.3g}",
            "Status": compiles[kind].report["status"] if kind in compiles else "",
            "Accuracy": f"{100 * correct_masks[kind].mean():.1f}",
            "Against labelled (95%)": format_paired_difference(correct_masks[kind], correct_masks["Labelled"]),
        }
        for kind in files
    ]
    results = {"machine": describe_machine(), "budget_ms": ms, "rows": rows}
    write_results(
        work / "results" / f"labels-{conditions.resource_tag}-{name}",
        [f"Budget: {ms} ms", format_markdown_table(rows)],
        results,
    )


if __name__ == "__main__":
    main()
