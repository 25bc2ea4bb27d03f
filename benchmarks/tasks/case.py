"""The interface that a benchmark case implements for its model and data."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.onnx_files import open_session


@dataclass(frozen=True)
class Case(ABC):
    data: Path
    directory: Path  # for cached files

    dataset: ClassVar[str]
    weights_name: ClassVar[str]
    metric_name: ClassVar[str]
    scored_split: ClassVar[str] = "test"  # held out from slimc
    options: ClassVar[tuple[str, ...]] = ()  # extra options for `slimc compile`

    @property
    def weights(self) -> Path:
        return self.directory / self.weights_name

    @abstractmethod
    def train_model(self) -> None:
        """Train the original and write its `weights`."""

    @abstractmethod
    def export_onnx(self, path: Path) -> None:
        """Write the float file, without slimc."""

    @abstractmethod
    def prepare_data_directory(self) -> Path:
        """Return the directory for slimc's `--data`."""

    @abstractmethod
    def load_inputs(self, split: str) -> Sequence[Tensor]: ...

    @abstractmethod
    def compute_records(self, file: Path, split: str) -> list[Any]:
        """Run `file` on `split` and return one record per image for `compute_metric`."""

    @abstractmethod
    def compute_metric(self, records: Sequence[Any]) -> float:
        """Return the metric over `records`, in percentage points."""


def run_file(file: Path, inputs: Sequence[Tensor]) -> Iterator[list[np.ndarray]]:
    session = open_session(file)
    return (session.run(None, {session.get_inputs()[0].name: image[None].numpy()}) for image in inputs)


def export_module(model: nn.Module, image: Tensor, path: Path) -> None:
    program = torch.onnx.export(model.eval(), (image[None],), input_names=["image"], opset_version=20, verbose=False)
    program.save(path, external_data=False)


def link_files(directory: Path, sources: Sequence[Path]) -> Path:
    """Create a symbolic link in `directory` to each of `sources`, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for source in sources:
        (directory / source.name).unlink(missing_ok=True)
        (directory / source.name).symlink_to(source)
    return directory
