"""Train the originals that `python -m benchmarks.tasks` compiles, and keep them in the work directory."""

import logging
from collections.abc import Iterator
from pathlib import Path

import click
import torch

from benchmarks import options
from benchmarks.output import configure_logging
from benchmarks.tasks.case import Case
from benchmarks.tasks.plates import PlateRecognition
from benchmarks.tasks.rendering import render_plates
from benchmarks.tasks.segmenter import Segmentation
from benchmarks.tasks.ssdlite import Ssdlite
from benchmarks.tasks.yolo import Yolo

logger = logging.getLogger("benchmarks.tasks")

CASES: dict[str, type[Case]] = {"yolo": Yolo, "segmenter": Segmentation, "plates": PlateRecognition, "ssdlite": Ssdlite}
SOURCES = (
    "BCCD is the BCCD directory of https://github.com/Shenggan/BCCD_Dataset. CamVid is the SegNet tutorial's 11-class "
    "version at 256x192, as train/ and val/ with images/ and masks/. The plates are rendered into the work directory. "
    "The detectors need the ultralytics package, which is under the AGPL."
)

bccd = click.option("--bccd", type=options.DIRECTORY, help="BCCD, in Pascal VOC layout.")
camvid = click.option("--camvid", type=options.DIRECTORY, help="CamVid, with train/ and val/.")
cases = options.create_selection_option("--cases", CASES, "The cases to run.")


def prepare_cases(names: list[str], sources: dict[str, Path | None], work: Path) -> Iterator[tuple[str, Case]]:
    """Yield the name and case for each of `names`, training its original first if the weights are missing."""
    if missing := sorted({CASES[name].dataset for name in names} & {key for key in sources if not sources[key]}):
        raise click.UsageError(f"These cases need --{' and --'.join(missing)}.\n\n{SOURCES}")
    for name in names:
        case_class = CASES[name]
        case = case_class(
            sources.get(case_class.dataset) or render_plates(work / "data" / case_class.dataset), work / name
        )
        if not case.weights.exists():
            logger.info("Training %s", name)
            case.directory.mkdir(parents=True, exist_ok=True)
            torch.manual_seed(0)
            case.train_model()
        yield name, case


@click.command(help=__doc__, epilog=SOURCES, context_settings={"show_default": True})
@bccd
@camvid
@options.work
@cases
def main(work: Path, cases: list[str], **sources: Path | None) -> None:
    configure_logging()
    for _, case in prepare_cases(cases, sources, work):
        click.echo(case.weights)


if __name__ == "__main__":
    main()
