"""The `slimc` command. Command modules import torch only once they run, so that `--help` and `bench` start fast."""

import importlib
import logging
import sys
import traceback
from functools import partial

import click

from slimc.errors import InputError, PeerError

EXIT_MISSED, EXIT_BAD_INPUT, EXIT_INTERNAL_ERROR, EXIT_INTERRUPTED = 1, 2, 3, 130
COMMANDS = ("compile", "inspect", "bench", "plans", "targets", "calibrate")


def _enable_debug_logging(context: click.Context, _option: click.Parameter, verbose: bool) -> None:
    """Send the `slimc` logger's debug messages to standard error until the command ends."""
    if not verbose or context.meta.get("slimc.verbose"):
        return
    context.meta["slimc.verbose"] = True  # the option may be given both before and after the command's name
    logger, handler = logging.getLogger("slimc"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(name)s: %(message)s"))
    context.call_on_close(partial(logger.setLevel, logger.level))
    context.call_on_close(partial(logger.removeHandler, handler))
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)


add_verbose_option = click.option(
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=_enable_debug_logging,
    help="Print debug messages on standard error.",
)


class _LazyGroup(click.Group):
    """Imports each subcommand on demand, as `command` from the module of the same name."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"{__name__}.{cmd_name}").command if cmd_name in COMMANDS else None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="slimc")
@add_verbose_option
def cli() -> None:
    """Compile a trained PyTorch model into a fast, measured int8 ONNX file."""


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit with its status, mapping exceptions to exit statuses."""
    try:
        status = cli.main(arguments, prog_name="slimc", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        status = EXIT_BAD_INPUT
    except InputError as error:
        click.echo(f"Error: {error}", err=True)
        status = EXIT_BAD_INPUT
    except PeerError as error:
        click.echo(f"Error: {error}", err=True)
        status = EXIT_INTERNAL_ERROR
    except click.Abort:
        click.echo("Interrupted.", err=True)
        status = EXIT_INTERRUPTED
    except Exception:
        traceback.print_exc()
        click.echo("This is an internal error in slimc. Please report it with the traceback above.", err=True)
        status = EXIT_INTERNAL_ERROR
    sys.exit(status or 0)
