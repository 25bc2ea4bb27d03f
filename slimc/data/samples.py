"""The interface of the data package: indexed samples that are read in batches."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

import numpy as np
from torch import Tensor

from slimc.data.preprocessing import Preprocessing
from slimc.errors import InputError

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class Batch:
    """One float32 tensor per model input, and the labels. The caller may modify the tensors in place."""

    inputs: tuple[Tensor, ...]
    labels: Tensor | None


@dataclass(frozen=True)
class LabelSpec:
    """The label type to read, for tasks whose label is not one class index or scalar per image."""

    kind: Literal["boxes", "masks", "text"]
    classes: range = range(0)  # the model's class indices


class UnreadableSampleError(Exception):
    """The sample at `position` cannot be read. The reader has recorded the reason in `DataSplits.notes`."""

    def __init__(self, position: int) -> None:
        super().__init__(position)
        self.position = position


class SampleReader(Protocol):
    """Random access to samples by position."""

    @property
    def labelled(self) -> bool: ...

    @property
    def repeatable(self) -> bool: ...

    def read_batch(self, positions: Sequence[int]) -> Batch: ...


class Samples:
    """A subset of a reader's samples, indexed from 0. Near-duplicates have the same integer in `groups`."""

    def __init__(
        self,
        reader: SampleReader,
        positions: Sequence[int] | np.ndarray,
        *,
        use_labels: bool = True,
        groups: np.ndarray | None = None,
    ) -> None:
        self._reader = reader
        self._positions = np.array(positions, dtype=np.int64)
        self.groups: np.ndarray = np.arange(len(self._positions)) if groups is None else groups
        self.labelled = reader.labelled and use_labels
        self.repeatable = reader.repeatable

    def __len__(self) -> int:
        return len(self._positions)

    def read_batch(self, indices: Sequence[int]) -> Batch:
        """Read the samples at `indices`. An unreadable sample and its label are replaced by the next in this subset."""
        batch_indices = np.array(indices, dtype=np.int64)
        unreadable: set[int] = set()
        while True:
            positions = self._positions[batch_indices]
            try:
                batch = self._reader.read_batch(positions.tolist())
            except UnreadableSampleError as error:
                failed = positions == error.position
                unreadable.update((batch_indices[failed] % len(self)).tolist())
                if len(unreadable) == len(self):
                    raise InputError(f"No usable image is left: {error.__cause__}. Restore the files.") from None
                batch_indices[failed] = (batch_indices[failed] + 1) % len(self)
            else:
                return batch if self.labelled else Batch(batch.inputs, None)

    def select_subset(self, indices: Sequence[int] | np.ndarray) -> Samples:
        selected = np.array(indices, dtype=np.int64)
        return Samples(self._reader, self._positions[selected], use_labels=self.labelled, groups=self.groups[selected])

    def assign_groups(self, groups: np.ndarray) -> Samples:
        return Samples(self._reader, self._positions, use_labels=self.labelled, groups=groups)

    def drop_labels(self) -> Samples:
        return Samples(self._reader, self._positions, use_labels=False, groups=self.groups)


@dataclass(frozen=True)
class DataSplits:
    """Disjoint training and validation samples.

    `kind` describes `val`; `train` may lack labels that `val` has. `preprocessing` is what slimc applies, and is None
    for float tensors, which are not preprocessed. A note is appended to `notes` if a file fails during the run.
    """

    train: Samples
    val: Samples
    kind: Literal["labelled", "unlabelled", "synthetic"]
    class_names: list[str] | None = None
    preprocessing: Preprocessing | None = None
    notes: list[str] = field(default_factory=list)
    # Inputs to the data fingerprint: the files that samples are read from, and the labels loaded in advance.
    files: Sequence[str] = ()
    file_labels: Sequence[Tensor | None] = ()
    test: Samples | None = None  # not read before the final export
    evidence: list[str] = field(default_factory=list)  # sentences for the summary on what the score rests on
    preprocessing_source: str | None = None
    label_error: str | None = None  # why labels that the source has cannot be used, and the fix

    def drop_labels(self) -> DataSplits:
        """Return the same splits without labels, for use when the labels do not match the model's outputs."""
        kind = "unlabelled" if self.kind == "labelled" else self.kind
        test = None if self.test is None else self.test.drop_labels()
        return replace(
            self, train=self.train.drop_labels(), val=self.val.drop_labels(), test=test, kind=kind, class_names=None
        )


def check_finite_values(batch: Batch, positions: Sequence[int], source_name: str) -> None:
    """Raise InputError if a sample has a NaN or infinite input or regression target."""
    columns = [("an input", values) for values in batch.inputs]
    if batch.labels is not None and batch.labels.dim() <= 2:  # in a map, such values may mark pixels to ignore
        columns.append(("a label", batch.labels))
    for description, values in columns:
        if values.sum().isfinite():  # faster than the elementwise test, but the sum can overflow
            continue
        if invalid := (~values.isfinite()).reshape(len(values), -1).any(dim=1).nonzero().tolist():
            raise InputError(
                f"The sample at index {positions[invalid[0][0]]} of the {source_name} has {description} value that is "
                "NaN or infinite. Correct or remove the sample, and check the normalisation."
            )
