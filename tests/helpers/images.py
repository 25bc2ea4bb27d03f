"""Image writers and sample readers shared by the data tests."""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from slimc.data import DataSplits, Preprocessing, Samples, open_data

RAW = Preprocessing(mean=(0,), std=(1,), scale=1)


def write_image(path: Path, size: tuple[int, int] = (8, 8), tag: int | None = None) -> Path:
    """Write a noise image seeded by `path`. `tag`, if given, fills the red channel and identifies the image."""
    path.parent.mkdir(parents=True, exist_ok=True)
    seed = zlib.crc32("/".join(path.parts[-4:]).encode())
    pixels = np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8)
    if tag is not None:
        pixels[..., 0] = tag
    Image.fromarray(pixels).save(path)
    return path


def write_directories(root: Path, counts: dict[str, int]) -> Path:
    """Write `counts[directory]` images to each directory, with consecutive tags from 0 across all directories."""
    names = [f"{directory}/{index}.png" for directory, count in counts.items() for index in range(count)]
    for tag, name in enumerate(names):
        write_image(root / name, tag=tag)
    return root


def open_raw_data(source, shape=(1, 3, 8, 8), **options) -> DataSplits:
    return open_data(source, input_shapes=[shape], **{"preprocessing": RAW} | options)


def read_all_samples(samples: Samples):
    return samples.read_batch(range(len(samples)))


def read_tags(samples: Samples) -> list[int]:
    return read_all_samples(samples).inputs[0][:, 0, 0, 0].int().tolist()


def read_labels_by_tag(data: DataSplits) -> dict[int, int]:
    return {
        tag: label
        for samples in (data.train, data.val)
        for tag, label in zip(read_tags(samples), read_all_samples(samples).labels.tolist(), strict=True)
    }
