"""Random access to iterable-only data, through a temporary file that holds its first samples."""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from slimc.data.items import ItemConverter
from slimc.data.samples import Batch, check_finite_values
from slimc.errors import InputError

MAX_STREAM_BYTES = 4 * 2**30
MAX_STREAM_SAMPLES = 50_000


class StreamReader:
    """Stores a stream's samples as fixed-size records in a temporary file that is deleted with the reader.

    Reading stops at `MAX_STREAM_SAMPLES` or `MAX_STREAM_BYTES`.
    """

    repeatable = True

    def __init__(self, stream: Iterable[Any], converter: ItemConverter, source_name: str, notes: list[str]) -> None:
        self.sample_count = 0
        self.labelled = True
        self._converter = converter
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the reader
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()  # guards the file position
        self._record_dtype: np.dtype | None = None
        for element in stream:
            batched = converter.is_batch(element)
            batch = converter.convert_batch(element) if batched else converter.convert_items([element])
            check_finite_values(batch, range(self.sample_count, self.sample_count + len(batch.inputs[0])), source_name)
            if not self._append_batch(batch):
                notes.append(
                    f"Used the first {self.sample_count:,} samples of a stream, the limit for iterable-only data."
                )
                break

    def _append_batch(self, batch: Batch) -> bool:
        """Write `batch` to the file, and return whether any capacity remains."""
        columns = {f"input{index}": values.numpy() for index, values in enumerate(batch.inputs)}
        if batch.labels is not None:
            columns["label"] = batch.labels.numpy()
        record_dtype = np.dtype([(name, values.dtype, values.shape[1:]) for name, values in columns.items()])
        if self._record_dtype is None:
            self._record_dtype = record_dtype
        elif record_dtype != self._record_dtype:
            self._converter.dropped_labels = "tensors whose shape varies"
        self.labelled = self.labelled and batch.labels is not None and record_dtype == self._record_dtype

        capacity = max(2, min(MAX_STREAM_SAMPLES, MAX_STREAM_BYTES // self._record_dtype.itemsize))
        records = np.zeros(min(len(batch.inputs[0]), capacity - self.sample_count), self._record_dtype)
        for name, values in columns.items():
            if name != "label" or self.labelled:
                records[name] = values[: len(records)]
        try:
            self._file.write(records.view(np.uint8).data)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot copy the data stream to {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a directory with more free space, or pass a map-style dataset."
            ) from None
        self.sample_count += len(records)
        return self.sample_count < capacity

    def read_batch(self, positions: Sequence[int]) -> Batch:
        assert self._record_dtype is not None
        size = self._record_dtype.itemsize
        stored = bytearray()
        with self._lock:
            for position in positions:
                self._file.seek(position * size)
                stored += self._file.read(size)
        records = np.frombuffer(stored, self._record_dtype)
        inputs = tuple(records[f"input{index}"] for index in range(len(self._converter.shapes)))
        labels = torch.from_numpy(records["label"].copy()) if self.labelled else None
        return Batch(self._converter.convert_batch(inputs).inputs, labels)
