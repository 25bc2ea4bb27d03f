"""Peak memory of one compile from 6,000 and from 60,000 image files."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import click
import torch
from torch import nn

from benchmarks import options
from benchmarks.compiles import PEAK_MEMORY_SCRIPT
from benchmarks.datasets import unpack_fashion_mnist
from benchmarks.output import format_markdown_table
from slimc.data import open_data
from slimc.data.image_transform import CACHE_BYTES as IMAGE_CACHE_BYTES
from slimc.train.teacher import CACHE_BYTES as TEACHER_CACHE_BYTES

SHAPE, LAST_FEATURE_SHAPE = (1, 3, 28, 28), (64, 4, 4)
MAX_GROWTH = 1.2


def link_every_tenth_image(images: Path, directory: Path) -> Path:
    for file in sorted(images.glob("*/*.png"))[::10]:
        (link := directory / file.relative_to(images)).parent.mkdir(parents=True, exist_ok=True)
        if not link.exists():
            link.symlink_to(file)
    return directory


def train_model(images: Path, file: Path) -> None:
    torch.manual_seed(0)
    samples, layers = open_data(images, input_shapes=[SHAPE]).train, []
    for inputs, outputs in ((3, 32), (32, 64), (64, LAST_FEATURE_SHAPE[0])):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(LAST_FEATURE_SHAPE[0], 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for indices in torch.randint(len(samples), (400, 32)):
        batch = samples.read_batch(indices.tolist())
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(*batch.inputs), batch.labels).backward()
        optimizer.step()
    torch.save(model.eval(), file)


def measure_peak_memory(images: Path, work: Path, seconds: float) -> dict[str, int]:
    """Return the image count, the peak RSS, and the maximum size of the image and teacher caches, in bytes."""
    arguments = "model.pt", "--data", str(images), "--time", str(seconds), "--fresh", "-o", "out"
    command = sys.executable, "-c", PEAK_MEMORY_SCRIPT, sys.executable, "-m", "slimc", "compile", *arguments
    process = subprocess.run(command, cwd=work, env=os.environ | {"SLIMC_CACHE": "cache"}, stdout=subprocess.PIPE)
    if process.returncode not in (0, 1):
        raise click.ClickException(f"slimc failed with status {process.returncode}.")
    report = json.loads((work / "out" / "report.json").read_text())
    image_count = report["data"]["train"] + report["data"]["val"]
    caches = min(IMAGE_CACHE_BYTES, image_count * math.prod(SHAPE))
    caches += min(TEACHER_CACHE_BYTES, report["data"]["train"] * 2 * math.prod(LAST_FEATURE_SHAPE))
    return {"images": image_count, "peak": int(process.stdout), "caches": caches}


@click.command(help=__doc__)
@click.option("--fashion-mnist", "source", type=options.DIRECTORY, required=True, help="Its four .gz files.")
@options.work
@click.option("--time", "seconds", type=options.Seconds(), default="30s", show_default=True, help="For each compile.")
def main(source: Path, work: Path, seconds: float) -> None:
    work.mkdir(parents=True, exist_ok=True)
    full_directory = unpack_fashion_mnist(source, work / "fashion-mnist" / "images") / "train"
    train_model(subset_directory := link_every_tenth_image(full_directory, work / "tenth"), work / "model.pt")
    small, large = runs = [measure_peak_memory(images, work, seconds) for images in (subset_directory, full_directory)]
    rows = [
        {
            "Images": f"{run['images']:,}",
            "Peak MiB": f"{run['peak'] >> 20}",
            "Caches, at most": f"{run['caches'] >> 20}",
        }
        for run in runs
    ]
    growth = large["peak"] / small["peak"]
    allowed = MAX_GROWTH + (large["caches"] - small["caches"]) / small["peak"]
    click.echo(format_markdown_table(rows))
    click.echo(f"The peak is {growth:.2f} times as high; with the caches full, {allowed:.2f} is allowed.")
    sys.exit(growth > allowed)


if __name__ == "__main__":
    main()
