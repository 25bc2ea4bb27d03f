"""Repeatable validation batches, with a bounded cache of those that are expensive to read."""

import time
from collections.abc import Iterator

from torch import Tensor

from slimc.data import Batch, Samples
from slimc.utils.torch_state import fork_seeded_rng

_MAX_BYTES = 2**28
_MIN_SECONDS_PER_BYTE = 2e-9  # of CPU time; a reader that is faster has a cache of its own


class BatchCache:
    """Iterates over `samples` in order, and keeps up to `max_bytes` of the batches.

    The first iteration stores nothing, since it also fills the reader's own cache of uint8 pixels, if there is one.
    """

    def __init__(self, samples: Samples, batch_size: int, max_bytes: int = _MAX_BYTES) -> None:
        self._samples, self._batch_size, self._free_bytes = samples, batch_size, max_bytes
        self._batches: dict[int, Batch] = {}
        self._is_warm = False

    def __iter__(self) -> Iterator[Batch]:
        for start in range(0, len(self._samples), self._batch_size):
            batch = self._batches.get(start) or self._read_batch(start)
            # The caller may modify the inputs in place.
            yield Batch(tuple(map(Tensor.clone, batch.inputs)), batch.labels) if start in self._batches else batch
        self._is_warm = True

    def _read_batch(self, start: int) -> Batch:
        started_at = time.process_time()
        with fork_seeded_rng(start):  # in case the user's validation transform is random
            batch = self._samples.read_batch(range(start, min(start + self._batch_size, len(self._samples))))
        size = sum(x.nbytes for x in (*batch.inputs, batch.labels) if x is not None)
        is_expensive = time.process_time() - started_at > _MIN_SECONDS_PER_BYTE * size
        if self._is_warm and is_expensive and size <= self._free_bytes:
            self._batches[start], self._free_bytes = batch, self._free_bytes - size
        return batch
