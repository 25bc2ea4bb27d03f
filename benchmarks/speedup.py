"""Latency at equal accuracy and equal compile time: slimc against the best of existing tools.

The cases are flowers with ResNet-18, MobileNetV2, ResNet-50 and EfficientNet-B0, and Fashion-MNIST with ResNet-20.
slimc and the baselines start from the same weights and data, train on the same cores in the same precision, and write
files with the same input. slimc gets `--max-drop 2 --time 5m` and nothing else. It is given every second validation
image and scored on the others; then the halves swap. All of a case's files are timed afresh on every run of this
command, in alternation, at batch 1.

Everything else is cached in the work directory, so an interrupted run resumes where it stopped. The whole
benchmark takes about six hours. Run it on an idle machine, as training is bounded by the clock.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from benchmarks import figures, limits, options, quantization
from benchmarks.cases import CASES
from benchmarks.comparison import BASELINES, VARIANTS, compare_case
from benchmarks.compiles import Conditions
from benchmarks.datasets import HALVES
from benchmarks.output import configure_logging, format_markdown_table, write_results
from benchmarks.timing import describe_machine

CHECKS = ("budgets", "scaling", "quantization")


@click.command(help=__doc__, epilog=options.SOURCES, context_settings={"show_default": True})
@options.add_path_options
@options.create_selection_option("--cases", CASES, "The cases to run.")
@options.create_selection_option("--halves", [str(half) for half in HALVES], "The halves of val that slimc is given.")
@options.create_selection_option("--variants", VARIANTS, "slimc's runs.")
@options.create_selection_option("--peers", BASELINES, "The baselines besides float and the tuned quantizer.")
@options.create_selection_option(
    "--checks", CHECKS, "Latency budgets; ResNet-50's memory and front end; int8 without pruning."
)
@click.option(
    "--time", "seconds", type=options.Seconds(), default="5m", help="For slimc and each of a baseline's finalists."
)
@click.option("--threads", type=click.IntRange(min=1), default=1, help="The threads that the files run on.")
@click.option("--slimc-options", default="", help="Added to slimc's command, for ablations. Results are kept apart.")
@options.timing
@options.recompile
def main(
    paths: options.BenchmarkPaths,
    cases: list[str],
    halves: list[str],
    variants: list[str],
    peers: list[str],
    checks: list[str],
    **condition_options: Any,
) -> None:
    configure_logging()
    conditions = Conditions(**condition_options)
    dataset_names = {CASES[name].dataset for name in cases} | ({"flowers"} if "quantization" in checks else set())
    get_original, work = paths.create_original_loader(dataset_names), paths.work

    comparisons, budgets, scaling = [], [], None
    for case in (CASES[name] for name in cases):
        original = get_original(case)
        comparisons.append(compare_case(original, conditions, peers, variants, [int(half) for half in halves]))
        if "budgets" in checks and case.reference:
            budgets += limits.check_budgets(original, conditions)
        if "scaling" in checks and case.name == limits.SCALING_CASE:
            scaling = limits.check_scaling(original, conditions)

    ratios = {comparison.original.case.name: comparison.compute_ratios() for comparison in comparisons}
    measures = figures.summarize_runs(comparisons, conditions.seconds) | figures.summarize_budgets(budgets)
    tables = [figures.format_file_table(comparison) for comparison in comparisons]
    results = {
        "machine": describe_machine(conditions.threads),
        "conditions": asdict(conditions),
        "ratios": {
            case: {measure: ratio.as_json() for measure, ratio in row.items()}
            for case, row in (ratios | {"geometric mean": figures.compute_mean_ratios(ratios)}).items()
        },
        "cases": {comparison.original.case.name: comparison.as_json() for comparison in comparisons},
        "budgets": [asdict(budget) for budget in budgets],
    }
    if scaling:
        measures |= figures.summarize_scaling(scaling)
        results["scaling"] = asdict(scaling)
    if "quantization" in checks:
        seconds = min(conditions.seconds, quantization.COMPILE_SECONDS)
        unpruned = quantization.run_benchmark(
            paths.flowers, work, list(quantization.MODELS), seconds, conditions.timing_seconds, conditions.recompile
        )
        measures["With no pruning"] = quantization.format_summary(unpruned)
        tables.append(quantization.format_table(unpruned))
        results["quantization"] = quantization.as_json(unpruned)

    if measures:
        tables.insert(0, format_markdown_table([{"Measure": key, "Result": value} for key, value in measures.items()]))
    if any(ratios.values()):
        tables.insert(0, figures.format_ratio_table(ratios))
    stem = work / "results" / f"speedup-{conditions.resource_tag}{conditions.option_suffix}"
    write_results(stem, tables, results)
    if comparisons:
        figures.plot_comparisons(comparisons, Path(f"{stem}.png"))


if __name__ == "__main__":
    main()
