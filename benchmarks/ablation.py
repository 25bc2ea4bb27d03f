"""Ablation of the default plan: one case at one latency budget, with one technique disabled at a time.

The budget is a quarter of the tuned quantizer's latency. slimc gets every second validation image. At a fixed budget
these only decide whether QAT is kept, so the files are evaluated on all of them. The logit error has far less variance
than the accuracy. Compiles are cached in the work directory.
"""

from pathlib import Path
from typing import Any

import click
import tomli_w

from benchmarks import options
from benchmarks.cases import CASES
from benchmarks.comparison import prepare_float_file
from benchmarks.compiles import Conditions, run_slimc
from benchmarks.limits import load_or_measure_budgets
from benchmarks.onnx_files import compute_correct_mask, compute_logit_error, load_or_compute_logits
from benchmarks.output import configure_logging, format_markdown_table, write_results
from benchmarks.timing import describe_machine, time_files
from slimc.passes.search.candidates import LEVERS
from slimc.targets.spec import resolve_target

ABLATIONS = ("nothing", "rewrites", *LEVERS, "refit", "cached-teacher", "qat")


def write_ablation_options(ablation: str, directory: Path) -> list[str]:
    """Write plan and target files to `directory` for `auto` without `ablation`, and return slimc's options."""
    search = {
        "name": "search",
        "levers": [dimension for dimension in LEVERS if dimension != ablation],
        "refit": ablation != "refit",
    }
    passes = [search, *({"name": name} for name in ("calibrate", "qat", "rescue") if name != ablation)]
    if ablation == "cached-teacher":
        passes.insert(0, {"name": "assistant", "cache": False})
    plan, target = directory / f"without-{ablation}.toml", directory / "plain-implementations.toml"
    plan.write_text(tomli_w.dumps({"format": 1, "passes": passes}))
    if ablation != "rewrites":
        return ["--plan", str(plan)]
    implementations = {"stem": "plain", "widths": "plain", "silu": "table", "hardswish": "table"}
    target.write_text(resolve_target("host").model_copy(update={"forms": implementations}).to_toml())
    return ["--plan", str(plan), "--target", str(target)]


@click.command(help=__doc__, epilog=options.SOURCES, context_settings={"show_default": True})
@options.add_path_options
@click.option("--case", "name", type=click.Choice(list(CASES)), default=next(iter(CASES)))
@options.create_selection_option("--off", ABLATIONS, "The techniques to disable in turn.")
@click.option("--time", "seconds", type=options.Seconds(), default="5m", help="For each compile.")
@options.timing
@options.recompile
def main(paths: options.BenchmarkPaths, name: str, off: list[str], **condition_options: Any) -> None:
    configure_logging()
    conditions = Conditions(threads=1, slimc_options="", **condition_options)
    original = paths.create_original_loader({CASES[name].dataset})(CASES[name])
    data, source = original.data, prepare_float_file(original)
    ms = min(load_or_measure_budgets(original, conditions))
    compiles = {
        ablation: run_slimc(
            original,
            conditions,
            f"without-{ablation}-{ms}ms",
            data.prepare_directory(0),
            ["--latency-ms", str(ms), *write_ablation_options(ablation, original.directory)],
        )
        for ablation in off
    }
    files = {ablation: result.file for ablation, result in compiles.items()}
    latencies, reference = time_files(files, conditions.timing_seconds, 1), load_or_compute_logits(source, data.val)
    logits = {ablation: load_or_compute_logits(file, data.val) for ablation, file in files.items()}
    drops = {
        ablation: compute_correct_mask(reference, data.val).mean() - compute_correct_mask(model_logits, data.val).mean()
        for ablation, model_logits in logits.items()
    }
    rows = [
        {
            "Off": ablation,
            "ms": f"{latencies[ablation].ms:.3g}",
            "Points lost": f"{100 * drops[ablation]:.1f}",
            "Logit error": f"{compute_logit_error(logits[ablation], reference):.1%}",
        }
        for ablation in off
    ]
    results = {"machine": describe_machine(), "budget_ms": ms, "rows": rows}
    stem = paths.work / "results" / f"ablation-{conditions.resource_tag}-{name}"
    write_results(stem, [f"Budget: {ms} ms", format_markdown_table(rows)], results)


if __name__ == "__main__":
    main()
