"""`slimc bench`: the latency gate."""

from pathlib import Path
from typing import Any

import click

from slimc.cli import EXIT_MISSED, add_verbose_option
from slimc.cli.parameter_types import NumberList
from slimc.errors import InputError

FILE_PATH = click.Path(dir_okay=False, path_type=Path)


@click.command("bench")
@click.argument("path", metavar="MODEL.onnx|SUITE.toml", type=FILE_PATH)
@click.option("--against", type=FILE_PATH, help="An ONNX file to compare with.")
@click.option("--baseline", type=click.Path(path_type=Path), help="A stored baseline to compare with.")
@click.option(
    "--save-baseline", type=click.Path(file_okay=False, path_type=Path), help="Save a baseline in this directory."
)
@click.option("--max-regression", type=float, help="Maximum slowdown, in percent.  [default: 5]")
@click.option("--latency-ms", type=float, help="The latency budget.")
@click.option("--percentile", type=float, help="The percentile that limits apply to.  [default: 50]")
@click.option(
    "--input-shape",
    "input_shapes",
    type=NumberList(int, "1,3,224,224"),
    multiple=True,
    help="Once per input. Required if a size other than the batch is symbolic.",
)
@click.option("--threads", type=int, help="Default: the target's, or 1.")
@click.option("--target", help="Refuse to time on a machine that is not this target.")
@click.option("--board", metavar="ssh://USER@HOST[:PORT]", help="Where to measure. Default: this machine.")
@click.option(
    "--max-seconds", type=click.FloatRange(0, 86400), default=10, show_default=True, help="Time limit per case."
)
@click.option("--strict", is_flag=True, help="Exit 1 on an inconclusive verdict too.")
@click.option("--json", "json_path", type=FILE_PATH, help="Write the results as JSON.")
@click.option("--junit", "junit_path", type=FILE_PATH, help="Write the results as JUnit XML.")
@click.option("--markdown", "markdown_path", type=FILE_PATH, help="Write the results as Markdown.")
@add_verbose_option
def command(
    path: Path,
    against: Path | None,
    baseline: Path | None,
    save_baseline: Path | None,
    threads: int | None,
    target: str | None,
    board: str | None,
    max_seconds: float,
    strict: bool,
    json_path: Path | None,
    junit_path: Path | None,
    markdown_path: Path | None,
    **limits: Any,
) -> int:
    """Time ONNX files against a budget, another file or a stored baseline. Exits 1 on a regression."""
    from slimc.bench import reports
    from slimc.bench.baseline import Baseline, get_index_file
    from slimc.bench.run import open_measured_provider, record_baseline, run_cases
    from slimc.bench.suite import load_cases
    from slimc.utils.files import OutputFile

    cases = load_cases(path, against, {name: value for name, value in limits.items() if value not in (None, ())})
    if against and baseline:
        raise InputError("Give --against or --baseline, not both.")
    if limits["max_regression"] is not None and not baseline and not any(case.against for case in cases):
        raise InputError("--max-regression needs something to compare with. Add --against or --baseline.")
    stored_baseline = Baseline(baseline, cases) if baseline else None
    report_files = [
        (OutputFile(file, description, is_own_content), render)
        for file, description, is_own_content, render in (
            (json_path, "JSON report", reports.is_json_report, reports.as_json),
            (junit_path, "JUnit report", reports.is_junit_report, reports.as_junit),
            (markdown_path, "Markdown report", reports.is_markdown_report, reports.as_markdown),
        )
        if file
    ]
    output_files = [file for file, _ in report_files] + ([get_index_file(save_baseline)] if save_baseline else [])
    for file in output_files:
        file.check()
    if len({file.path.resolve() for file in output_files}) < len(output_files):
        raise InputError("Two outputs have the same path. Give --json, --junit, --markdown and the baseline their own.")

    results = []
    with open_measured_provider(target, threads, board) as latency_provider:
        click.echo(f"Measuring on {latency_provider.measured_on}")
        for result in run_cases(latency_provider, cases, stored_baseline, max_seconds):
            click.echo(reports.as_text(result))
            results.append(result)
        for file, render in report_files:
            file.write(render(results, latency_provider.measured_on, strict))
        failed = reports.select_failures(results, strict)
        if save_baseline and failed:
            click.echo("The baseline was not saved, because a case failed.")
        elif save_baseline:
            record_baseline(latency_provider, results, save_baseline)
            click.echo(f"Saved the baseline in {save_baseline}")
    return EXIT_MISSED if failed else 0
