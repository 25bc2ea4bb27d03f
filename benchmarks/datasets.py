"""The benchmark datasets, laid out as image directories for `--data`."""

import contextlib
import gzip
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image
from torchvision.datasets import ImageFolder

from benchmarks.images import Images

HALVES = (0, 1)


@dataclass(frozen=True)
class Dataset:
    root: Path
    """Holds train/ and val/."""
    size: int
    work: Path

    @cached_property
    def train(self) -> Images:
        return Images.load(self.root / "train", self.size)

    @cached_property
    def val(self) -> Images:
        return Images.load(self.root / "val", self.size)

    @property
    def class_count(self) -> int:
        return int(self.val.labels.max()) + 1

    def get_held_out_indices(self, half: int) -> np.ndarray:
        """Return the indices of the validation images that `prepare_directory(half)` omits."""
        return np.arange(1 - half, len(self.val), 2)

    def prepare_directory(self, half: int | None, copies: int = 1) -> Path:
        """Return a directory with the training images `copies` times, and every second validation image.

        With `half` None it has all validation images.
        """
        directory = self.work / (f"half{half}" if copies == 1 else f"half{half}-x{copies}")
        if not directory.exists():
            with _create_directory_atomically(directory) as partial:
                for copy in range(copies):
                    _link_files(_list_files(self.root / "train"), self.root, partial, prefix=f"{copy}-")
                _link_files(_list_files(self.root / "val")[half :: 1 if half is None else 2], self.root, partial)
        return directory

    def prepare_unlabelled_directory(self) -> Path:
        """Return a flat directory of the training images, with filenames that do not reveal the labels."""
        directory = self.work / "unlabelled"
        if not directory.exists():
            with _create_directory_atomically(directory) as partial:
                partial.mkdir(parents=True)
                for index, file in enumerate(_list_files(self.root / "train")):
                    (partial / f"{index:05}{file.suffix}").symlink_to(file)
        return directory


def unpack_fashion_mnist(source: Path, directory: Path) -> Path:
    """Write the four IDX files as RGB image directories, with the test set as val/."""
    if not directory.exists():
        with _create_directory_atomically(directory) as partial:
            for split, prefix in (("train", "train"), ("val", "t10k")):
                pixels = _read_idx(source / f"{prefix}-images-idx3-ubyte.gz", header=16).reshape(-1, 28, 28)
                labels = _read_idx(source / f"{prefix}-labels-idx1-ubyte.gz", header=8)
                for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
                    path = partial / split / str(label) / f"{index:05}.png"
                    path.parent.mkdir(parents=True, exist_ok=True)
                    Image.fromarray(image).convert("RGB").save(path)
    return directory


def _read_idx(path: Path, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)


def _list_files(split: Path) -> list[Path]:
    return [Path(path) for path, _ in ImageFolder(split).samples]


def _link_files(files: list[Path], root: Path, directory: Path, prefix: str = "") -> None:
    for file in files:
        link = directory / file.relative_to(root).with_name(prefix + file.name)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)


@contextlib.contextmanager
def _create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a staging directory and rename it to `directory` on success, so that no partial directory remains."""
    partial = directory.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    yield partial
    partial.rename(directory)
