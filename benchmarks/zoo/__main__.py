"""python -m benchmarks.zoo"""

import logging
import sys
import time
from pathlib import Path

import click

from benchmarks.options import Seconds
from benchmarks.output import configure_logging, format_markdown_table
from benchmarks.zoo import checks, models
from benchmarks.zoo.baseline import run_torch_pruning

logger = logging.getLogger("benchmarks.zoo")


def _evaluate_architecture(name: str, keep: Path | None, baseline_timeout: float | None) -> dict[str, str]:
    model, images = models.build_model(name, models.get_input_size(name))
    row, start = {"Architecture": name}, time.process_time()
    try:
        result = checks.check_model(model, images)
    except Exception as error:  # one model's crash is a result, and the others still run
        logger.exception(name)
        row["Result"] = f"fails: {type(error).__name__}"
    else:
        if keep is not None:
            keep.mkdir(parents=True, exist_ok=True)
            (keep / f"{name.partition(':')[2]}.int8.onnx").write_bytes(result.int8_file)
        row |= {
            "Result": "; ".join(result.failures) or "passes",
            "Multiply-adds saved": f"{result.saving:.0%}",
            "Input's effect": f"{result.dependence:.1e}",
            "Pruning error": f"{result.pruning_error:.1e}",
            "Float error": f"{result.float_error:.1e}",
            "int8 error / allowed": f"{result.int8_error:.4f} / {result.int8_tolerance:.4f}",
            "Unknown operators": ", ".join(result.unknown_operators),
            "CPU s": f"{time.process_time() - start:.0f}",
        }
    if baseline_timeout is not None:
        row["Torch-Pruning"] = run_torch_pruning(model, images[:1], baseline_timeout)
    logger.info(" | ".join(row.values()))
    return row


@click.command()
@click.argument("names", nargs=-1)
@click.option("--draw", type=click.IntRange(1), help="Run the Nth ten of a seeded draw from timm's other families.")
@click.option("--keep", type=click.Path(file_okay=False, path_type=Path), help="Save the int8 files here.")
@click.option("--peer/--no-peer", default=True, help="Also run Torch-Pruning.")
@click.option("--peer-time", type=Seconds(), default="10s", help="Torch-Pruning's CPU time limit per model.")
def main(names: tuple[str, ...], draw: int | None, keep: Path | None, peer: bool, peer_time: float) -> None:
    """Prune 30% of the channels of random models (NAMES such as timm:dla34; default: the zoo), checking each step."""
    configure_logging()
    chosen = [*names, *(models.sample_architectures(draw) if draw else ())] or models.ZOO
    rows = [_evaluate_architecture(name, keep, peer_time if peer else None) for name in chosen]
    passed = sum(row["Result"] == "passes" for row in rows)
    click.echo(f"{format_markdown_table(rows)}\n\n{passed} of {len(rows)} pass.")
    sys.exit(passed < len(rows))


if __name__ == "__main__":
    main()
