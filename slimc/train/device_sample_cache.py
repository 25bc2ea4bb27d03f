"""Keeps training samples in GPU memory, so that a step neither normalizes nor transfers its inputs again."""

from collections.abc import Sequence

import torch
from torch import Tensor

from slimc.data import Batch, Samples
from slimc.utils.device import DeviceConfig


class DeviceSampleCache:
    """Reads batches whose inputs are on the device and whose labels are on the CPU.

    The first `capacity_bytes` of inputs are cached, unless `samples` has random transforms.
    """

    def __init__(self, samples: Samples, device_config: DeviceConfig, capacity_bytes: int) -> None:
        self._samples, self._device_config = samples, device_config
        self._free_bytes = capacity_bytes if samples.repeatable else 0
        self._entries: dict[int, tuple[Tensor, ...]] = {}  # sample index -> its inputs, then its label if any
        self._input_count = 0

    def read_batch(self, indices: Sequence[int]) -> Batch:
        if not self._entries and not self._free_bytes:
            return self._read_uncached(indices)
        rows = {index: self._entries[index] for index in indices if index in self._entries}
        if missing := [index for index in dict.fromkeys(indices) if index not in rows]:
            batch = self._read_uncached(missing)
            self._input_count = len(batch.inputs)
            columns = batch.inputs if batch.labels is None else (*batch.inputs, batch.labels)
            new_rows = dict(zip(missing, zip(*columns, strict=True), strict=True))
            if (size := sum(column.nbytes for column in columns)) <= self._free_bytes:
                self._entries |= new_rows
                self._free_bytes -= size
            rows |= new_rows
        if len({row[-1].shape for row in rows.values()}) > 1:  # a collate function pads the labels of each batch
            return self._read_uncached(indices)
        stacked = [torch.stack(column) for column in zip(*(rows[index] for index in indices), strict=True)]
        labels = stacked[-1] if len(stacked) > self._input_count else None
        return Batch(self._device_config.move_tensors(stacked[: self._input_count]), labels)

    def _read_uncached(self, indices: Sequence[int]) -> Batch:
        batch = self._samples.read_batch(indices)
        return Batch(self._device_config.move_tensors(batch.inputs), batch.labels)
