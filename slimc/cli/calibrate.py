"""`slimc calibrate`: measure a machine once and save it as a target file."""

from pathlib import Path

import click

from slimc.cli import add_verbose_option


@click.command("calibrate")
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="File to write.")
@click.option("--board", metavar="ssh://USER@HOST[:PORT]", help="Machine to measure. Default: this one.")
@click.option("--target", help="Target to start from. Default: the general one for the machine's architecture.")
@click.option("--threads", type=int, help="Threads that the model will run on. Default: the target's.")
@click.option("--seconds", type=click.FloatRange(0, 3600), default=30, show_default=True, help="Time to measure for.")
@add_verbose_option
def command(output: Path, board: str | None, target: str | None, threads: int | None, seconds: float) -> int:
    """Time onnxruntime's kernels on a machine and save a target file, to compile for it without it."""
    from slimc.targets.calibration import calibrate_target, has_valid_checksum, serialize_with_checksum
    from slimc.utils.files import OutputFile

    output_file = OutputFile(output, "calibrated target", has_valid_checksum)
    output_file.check()
    calibrated = calibrate_target(output.stem, target, threads, board, seconds)
    output_file.write(serialize_with_checksum(calibrated))
    click.echo(f"{calibrated.description}.\nCompile for it with: --target {output}")
    return 0
