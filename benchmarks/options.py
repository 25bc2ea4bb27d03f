"""Command-line options that the benchmarks share."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import click

import slimc
from benchmarks.cases import Case, OriginalModel, prepare_original
from benchmarks.datasets import Dataset, unpack_fashion_mnist

DIRECTORY = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
FLOWERS_SOURCE = (
    "Flowers is TensorFlow's flower_photos (https://www.tensorflow.org/datasets/catalog/tf_flowers), split into "
    "train/CLASS/ and val/CLASS/ directories; the published figures use 2,207 and 694 of its images. "
    "timm downloads ImageNet weights from the Hugging Face hub. Install the tools with: pip install '.[benchmarks]'"
)
SOURCES = (
    f"{FLOWERS_SOURCE}\n\nFashion-MNIST is the four .gz files from "
    "https://github.com/zalandoresearch/fashion-mnist, or Debian's dataset-fashion-mnist, which puts them in "
    "/usr/share/datasets/fashion-mnist."
)


class Seconds(click.ParamType):
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return slimc.Plan(time=value).seconds
        except slimc.InputError:
            self.fail(f"{value!r} is not a positive duration, such as 90s or 5m.", param, ctx)


def create_selection_option(flag: str, choices: Collection[str], description: str) -> Callable[..., Any]:
    """Create an option that takes a comma-separated subset of `choices` and defaults to all of them."""

    def parse_selection(ctx: click.Context, param: click.Parameter, value: str) -> list[str]:
        names = dict.fromkeys(value.split(",")) if value != "none" else ()
        return [click.Choice(list(choices)).convert(name, param, ctx) for name in names]

    return click.option(flag, default=",".join(choices), callback=parse_selection, metavar="A,B|none", help=description)


flowers = partial(click.option, "--flowers", type=DIRECTORY, help="The flowers data, with train/ and val/.")
work = click.option(
    "--work",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    required=True,
    help="The cache of files and results. Use one directory for each machine and set of inputs.",
)
timing = click.option("--timing", "timing_seconds", type=Seconds(), default="3s", help="How long to time each file.")
recompile = click.option("--recompile", is_flag=True, help="Run slimc again even if its results are cached.")
fashion_mnist = click.option("--fashion-mnist", type=DIRECTORY, help="The directory with Fashion-MNIST's IDX files.")
models = click.option(
    "--models",
    type=DIRECTORY,
    help="Trained originals as state dicts, such as resnet18.safetensors. Missing ones are trained and cached.",
)
epochs = click.option(
    "--epochs", type=click.FloatRange(min=0, min_open=True), help="Training epochs of an original, for trial runs."
)


def open_datasets(sources: dict[str, Path | None], dataset_names: set[str], work: Path) -> Callable[[str], Dataset]:
    """Check that `sources` has each of `dataset_names`, and return a loader that opens a dataset on first use."""
    if missing := sorted(name for name in dataset_names if sources[name] is None):
        raise click.UsageError(f"These cases and checks need --{' and --'.join(missing)}.\n\n{SOURCES}")

    @cache
    def load_dataset(name: str) -> Dataset:
        if name == "flowers":
            return Dataset(sources[name], 224, work / name)
        return Dataset(unpack_fashion_mnist(sources[name], work / name / "images"), 28, work / name)

    return load_dataset


@dataclass(frozen=True)
class BenchmarkPaths:
    """The paths of the datasets, the original models and the work directory."""

    flowers: Path | None
    fashion_mnist: Path | None
    models: Path | None
    work: Path
    epochs: float | None

    def create_original_loader(self, dataset_names: set[str]) -> Callable[[Case], OriginalModel]:
        sources = {"flowers": self.flowers, "fashion-mnist": self.fashion_mnist}
        load_dataset = open_datasets(sources, dataset_names, self.work / "data")
        return lambda case: prepare_original(case, load_dataset(case.dataset), self.models, self.work, self.epochs)


def add_path_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options of `BenchmarkPaths` to `command`, which receives them as `paths`."""

    @wraps(command)
    def run_with_paths(**arguments: Any) -> None:
        paths = BenchmarkPaths(**{field.name: arguments.pop(field.name) for field in fields(BenchmarkPaths)})
        command(paths=paths, **arguments)

    return flowers()(fashion_mnist(models(work(epochs(run_with_paths)))))
