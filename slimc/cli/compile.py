"""`slimc compile`."""

import json
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from slimc.cli import EXIT_BAD_INPUT, EXIT_MISSED, add_verbose_option
from slimc.cli.options import add_data_options, add_model_options, build_plan


def _parse_budgets(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"'{text}' is not a number of milliseconds, such as 2.5, or a list such as 5,10,25.") from None


@click.command()
@add_model_options
@add_data_options
@click.option(
    "--latency-ms",
    type=_parse_budgets,
    metavar="MS[,MS...]",
    help="Stay under this batch-1 latency, as accurately as possible. Several, as in 5,10,25, get a file each.",
)
@click.option(
    "--percentile", type=float, default=50, help="The latency percentile that the budget applies to. Default: 50."
)
@click.option("--max-size", help="Keep the int8 file under this size, such as 500kB or 2MB.")
@click.option("--max-parameters", help="Keep at most this many parameters, such as 250000 or 1.5M.")
@click.option("--max-drop", type=float, default=2.0, show_default=True, help="Points of accuracy that may be lost.")
@click.option("--max-class-drop", type=float, help="Points that any one class may lose. Default: no limit.")
@click.option("--min-agreement", type=float, help="The limit without labels, in percent. Default: from --max-drop.")
@click.option("--prune", type=float, help="Remove this fraction of the unlocked channels instead of searching.")
@click.option("--time", default="10m", show_default=True, help="Limit for the whole compile, such as 90s.")
@click.option("--plan", "passes", default="auto", show_default=True, help="A named plan or a TOML file of passes.")
@click.option("--teacher", help="Distil from this model, in any format that MODEL accepts. Default: MODEL itself.")
@click.option("--teacher-arch", help="As --arch, for the teacher.")
@click.option("--keep-resolution", is_flag=True, help="Never compute at a lower resolution than the input's.")
@click.option("--dynamic-batch", is_flag=True, help="Let the files take any batch size.")
@click.option("--uint8-input", is_flag=True, help="Let the files take uint8 NHWC frames and normalize them.")
@click.option("--strict", is_flag=True, help="Exit 1 if the result is unverified.")
@click.option("--device", help="Where to train. Default: CUDA if present, or else the CPU.")
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--fresh", is_flag=True, help="Start over, where the same command would resume or reuse earlier work.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON in place of the summary.")
@click.option("-o", "--output", type=Path, default="slimc-out", show_default=True, help="The output directory.")
@add_verbose_option
def command(model: str, output: Path, as_json: bool, fresh: bool, **options: Any) -> int:
    """Prune, distil and quantize MODEL, and write a measured int8 ONNX file.

    MODEL is a saved module, an exported program, weights with --arch, or timm:NAME or torchvision:NAME.
    """
    started = time.monotonic()
    is_interrupted = False

    def confirm_early_result(description: str) -> bool:
        """Without a terminal to ask on, write the result unless it would replace an earlier one."""
        nonlocal is_interrupted
        is_interrupted = True
        click.echo(f"Interrupted. The best result so far: {description}.", err=True)
        if sys.stdin.isatty():
            return click.confirm("Write it?", default=True, err=True)
        return not (output.expanduser() / INT8_MODEL_FILE).exists()

    plan = build_plan(**options, on_interrupt=confirm_early_result)

    from slimc.api import HTML_REPORT_FILE, INT8_MODEL_FILE, check_output_files, compile_in_process_group
    from slimc.distributed.process_group import init_process_group
    from slimc.driver.compile import list_input_files

    # The model's own code may print, and standard output is reserved for the result.
    with init_process_group() as process_group, redirect_stdout(sys.stderr):
        if process_group.is_leader:
            check_output_files(output.expanduser(), list_input_files(model, plan))
        result = compile_in_process_group(process_group, model, plan, started, fresh)
    if not process_group.is_leader:
        return 0
    output_directory = result.save(output)
    if as_json:
        click.echo(json.dumps(result.report, indent=2))
    else:
        click.echo(result.summary())
        click.echo(f"Wrote {output_directory / INT8_MODEL_FILE} and {output_directory / HTML_REPORT_FILE}")
    if is_interrupted:
        click.echo("The same command, without --fresh, resumes the search.", err=True)
        raise KeyboardInterrupt
    if board_error := result.report["board_lost"]:
        click.echo(f"Error: {board_error} The result was saved, with an estimated latency.", err=True)
        return EXIT_BAD_INPUT
    return 0 if result.passed else EXIT_MISSED
