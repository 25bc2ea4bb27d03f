"""Persists the teacher's cache entries between runs."""

from itertools import islice
from typing import Any

import torch
from torch import Tensor

from slimc.cache.journal import Journal
from slimc.train.teacher import Teacher


class TeacherCacheStore:
    """Loads and saves `Teacher.cache_entries` in numbered shards, so that each entry is written once."""

    def __init__(self, teacher: Teacher, journal: Journal, device: torch.device) -> None:
        self.teacher, self._journal, self._shard_count = teacher, journal, 0
        self.key = journal.compute_key("teacher", teacher.graph)
        while self.key and (shard := journal.load_entry(f"{self.key}-{self._shard_count}")):
            keys = (tuple(key) if isinstance(key, list) else key for key in shard["keys"])
            rows = zip(*(_unpack_tensors(device, **column) for column in shard["columns"]), strict=True)
            teacher.cache_entries.update(zip(keys, map(list, rows), strict=True))
            self._shard_count += 1
        self._saved_count = len(teacher.cache_entries)

    def save_new_entries(self) -> None:
        if self.key and (new_entries := dict(islice(self.teacher.cache_entries.items(), self._saved_count, None))):
            columns = list(map(_pack_tensors, zip(*new_entries.values(), strict=True)))
            self._journal.store_entry(
                f"{self.key}-{self._shard_count}", {"keys": list(new_entries), "columns": columns}
            )
            self._shard_count, self._saved_count = self._shard_count + 1, self._saved_count + len(new_entries)


def _pack_tensors(tensors: tuple[Tensor, ...]) -> dict[str, Any]:
    """Stack dense tensors of equal layout. The strides are stored, since they determine the order of later sums."""
    rows = torch.stack([tensor.as_strided([tensor.numel()], [1]) for tensor in tensors])
    return {"rows": rows, "size": tensors[0].shape, "stride": tensors[0].stride()}


def _unpack_tensors(device: torch.device, rows: Tensor, size: list[int], stride: list[int]) -> list[Tensor]:
    return [row.as_strided(size, stride) for row in rows.to(device)]
