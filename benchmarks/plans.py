"""The named plans and `auto` at equal time, and a commonly reported result about pruning with distillation.

The table gives each plan three minutes: on Fashion-MNIST with ResNet-20 at 30% and 60% of the channels removed, and on
flowers with ResNet-18 at 50%. `auto` also gets the fastest named plan's latency as a budget, in place of the ratio.

The claim is half the channels, 4x fewer parameters, a third of the float latency and a tenth of the file, for at most
0.8 points, from an original that scores at least 93. `auto` gets those as budgets, with --keep-resolution.

slimc is given every second validation image and scored on the others. The files of a setting are timed in alternation.
Compiles are cached in the work directory. Run it on an idle machine, as training is bounded by the clock.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import click

from benchmarks import options
from benchmarks.cases import CASES, OriginalModel
from benchmarks.comparison import prepare_float_file
from benchmarks.compiles import CompileResult, Conditions, run_slimc
from benchmarks.onnx_files import compute_correct_mask, load_or_compute_logits
from benchmarks.output import configure_logging, format_markdown_table, write_results
from benchmarks.timing import describe_machine, time_files
from slimc.passes.plan_file import list_plan_names

PLANS = [name for name in list_plan_names() if name != "quantize"]
RATIOS = {"fashion-resnet20": (0.3, 0.6), "flowers-resnet18": (0.5,)}
CLAIM_CASE = "fashion-resnet20"
PARAMETER_REDUCTION, SPEEDUP, SIZE_REDUCTION = 4, 3, 10
_HALF = 0


@dataclass(frozen=True)
class Row:
    plan: str
    accuracy: float
    channels_removed: float
    parameters: int
    file_bytes: int
    ms: float
    seconds: float | None

    def format_cells(self) -> dict[str, str]:
        return {
            "Plan": self.plan,
            "Accuracy": f"{self.accuracy:.1f}",
            "Removed": f"{self.channels_removed:.0%}",
            "Parameters": f"{self.parameters:,}",
            "File, kB": f"{self.file_bytes / 1e3:,.0f}",
            "Latency, ms": f"{self.ms:.3g}",
            "Compile, s": "" if self.seconds is None else f"{self.seconds:.0f}",
        }


def compare_plans(original: OriginalModel, conditions: Conditions, plans: Sequence[str], ratio: float) -> list[Row]:
    run, data = partial(run_slimc, original, conditions), original.data.prepare_directory(_HALF)
    compiles = {plan: run(f"{plan}-{ratio:g}", data, ["--plan", plan, "--prune", str(ratio)]) for plan in plans}
    if "auto" in plans and len(plans) > 1:
        ms = min(result.report["latency"]["ms"] for plan, result in compiles.items() if plan != "auto")
        compiles["auto, by latency"] = run(f"auto-{ratio:g}-by-latency", data, ["--latency-ms", str(ms)])
    return measure_compiles(original, conditions, compiles)


def compile_with_claim_budgets(original: OriginalModel, conditions: Conditions) -> list[Row]:
    (before,) = measure_compiles(original, conditions, {})
    budgets = [
        "--max-parameters",
        str(before.parameters // PARAMETER_REDUCTION),
        "--latency-ms",
        str(before.ms / SPEEDUP),
    ]
    budgets += ["--max-size", str(before.file_bytes // SIZE_REDUCTION), "--keep-resolution"]
    result = run_slimc(original, conditions, "claim", original.data.prepare_directory(_HALF), budgets)
    return measure_compiles(original, conditions, {"auto": result})


def measure_compiles(
    original: OriginalModel, conditions: Conditions, compiles: Mapping[str, CompileResult]
) -> list[Row]:
    """Return a row for the float original, then one for each of `compiles`."""
    data = original.data
    files = {"float": prepare_float_file(original)} | {plan: result.file for plan, result in compiles.items()}
    latencies = time_files(files, conditions.timing_seconds, conditions.threads)

    def build_row(name: str, removed: float, parameters: int, seconds: float | None) -> Row:
        accuracy = float(
            100
            * compute_correct_mask(load_or_compute_logits(files[name], data.val), data.val)[
                data.get_held_out_indices(_HALF)
            ].mean()
        )
        return Row(name, accuracy, removed, parameters, files[name].stat().st_size, latencies[name].ms, seconds)

    return [
        build_row("float", 0.0, sum(tensor.numel() for tensor in original.load_model().parameters()), None),
        *(
            build_row(plan, result.report["channels_removed"], result.report["parameters"]["compiled"], result.seconds)
            for plan, result in compiles.items()
        ),
    ]


def format_claim_rows(before: Row, after: Row) -> list[dict[str, str]]:
    minimums = (
        ("The original's accuracy", before.accuracy, 93),
        ("Channels removed, %", 100 * after.channels_removed, 50),
        ("Times fewer parameters", before.parameters / after.parameters, PARAMETER_REDUCTION),
        ("Times faster than float", before.ms / after.ms, SPEEDUP),
        ("Times smaller as a file", before.file_bytes / after.file_bytes, SIZE_REDUCTION),
        ("Change in accuracy, points", after.accuracy - before.accuracy, -0.8),
    )
    return [
        {
            "Claim": claim,
            "At least": f"{minimum:g}",
            "Measured": f"{value:.2f}",
            "Held": "yes" if value >= minimum else "no",
        }
        for claim, value, minimum in minimums
    ]


@click.command(help=__doc__, epilog=options.SOURCES, context_settings={"show_default": True})
@options.add_path_options
@options.create_selection_option("--cases", RATIOS, "The cases of the table.")
@options.create_selection_option("--plans", PLANS, "The plans of the table.")
@click.option("--claim/--no-claim", default=True, help="Whether to check the claim.")
@click.option("--time", "seconds", type=options.Seconds(), default="3m", help="For each plan in the table.")
@click.option("--claim-time", type=options.Seconds(), default="12m", help="For the claim's compile.")
@options.timing
@options.recompile
def main(
    paths: options.BenchmarkPaths,
    cases: list[str],
    plans: list[str],
    claim: bool,
    claim_time: float,
    **condition_options: Any,
) -> None:
    configure_logging()
    conditions = Conditions(threads=1, slimc_options="", **condition_options)
    chosen = [CASES[name] for name in dict.fromkeys([*cases, *[CLAIM_CASE] * claim])]
    get_original = paths.create_original_loader({case.dataset for case in chosen})
    originals = {case.name: get_original(case) for case in chosen}

    sections, results = [], {"machine": describe_machine(), "conditions": asdict(conditions)}
    for name, ratio in [(case, fraction) for case in cases for fraction in RATIOS[case]]:
        rows, title = compare_plans(originals[name], conditions, plans, ratio), f"{name}, --prune {ratio:g}"
        sections += [title, format_markdown_table([row.format_cells() for row in rows])]
        results[title] = [asdict(row) for row in rows]
    if claim:
        rows = compile_with_claim_budgets(originals[CLAIM_CASE], replace(conditions, seconds=claim_time))
        sections += [f"The claim, in {claim_time:g} s", format_markdown_table(format_claim_rows(*rows))]
        results["claim"] = [asdict(row) for row in rows]
    write_results(paths.work / "results" / f"plans-{conditions.resource_tag}", sections, results)


if __name__ == "__main__":
    main()
