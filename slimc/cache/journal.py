"""Record and replay: a run resumes by rerunning its passes with the recorded results.

Passes are deterministic except for clock reads and latency measurements, so those are recorded in order. Slow
deterministic work, such as training and evaluation, is cached under a fingerprint of its inputs. Replay stops at the
first key that differs from the recorded one, so a stale journal costs time but cannot give a wrong result.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from slimc.cache.fingerprint import FingerprintError, compute_fingerprint
from slimc.cache.store import Cache
from slimc.utils.progress import Progress

logger = logging.getLogger(__name__)

_MAX_BYTES_PER_COMPUTE_SECOND = 2**21  # a slow disk writes this in 0.5% of the compute time


@dataclass
class Journal:
    """The record of one run. If `cache` is None, every result is computed and none is stored."""

    progress: Progress  # replay advances `progress.elapsed`
    cache: Cache | None = None
    input_fingerprint: str = ""  # covers every input except the passes and the budgets
    run_key: str = ""  # covers the passes and the budgets too
    fresh: bool = False  # read nothing from the cache
    _entries: list[tuple[str, Any, float]] = field(default_factory=list)  # (key, result, elapsed seconds)
    _results: dict[str | None, Any] = field(default_factory=dict)  # computed in this run; used even if `fresh`
    _position: int = 0
    _recording_suspended: bool = False
    _unsaved_seconds: float = 0.0  # compute time that a resumed run would repeat
    _saved_at: float = field(default_factory=time.monotonic)

    def __enter__(self) -> Self:
        self._entries = self.load_entry(self.run_key) or []
        if self._entries:
            self.progress.log_message("Resuming from earlier work; --fresh would start over")
        return self

    def __exit__(self, exception_type: type | None, *exception: object) -> None:
        if exception_type is KeyboardInterrupt and self.cache:
            self.progress.log_message("The same command, without --fresh, resumes from the last checkpoint")
        self.close()

    def close(self) -> None:
        """Save the entries, and disable further replay and caching."""
        self._save_entries()
        self.cache = None

    def compute_key(self, *arguments: Any) -> str | None:
        """Return the key for `arguments`, or None if there is no cache, recording is suspended or hashing fails."""
        if self.cache is None or self._recording_suspended:
            return None
        try:
            return compute_fingerprint(self.input_fingerprint, arguments)
        except FingerprintError as error:
            logger.debug("Result is not cached: cannot fingerprint %s", error)
            return None

    def load_entry(self, key: str | None) -> Any:
        return self.cache.get(key) if key and self.cache and not self.fresh else None

    def store_entry(self, key: str | None, value: Any) -> None:
        if key and self.cache:
            self.cache.put(key, value)
        self._save_entries()

    @property
    def is_checkpoint_due(self) -> bool:
        """Whether `cache.checkpoint_seconds` have passed since the last save."""
        return time.monotonic() - self._saved_at >= (self.cache.checkpoint_seconds if self.cache else math.inf)

    def get_elapsed_seconds(self) -> float:
        """Return the seconds used of the time limit, as recorded when replaying."""
        return self.replay_or_compute(self.compute_key("clock"), lambda: self.progress.elapsed)

    def replay_or_compute(self, key: str | None, compute: Callable[[], Any]) -> Any:
        """Return the recorded result if `key` is the next entry. Otherwise call `compute` and record its result."""
        if key is None:
            return compute()
        if self._position < len(self._entries) and self._entries[self._position][0] == key:
            _, result, self.progress.elapsed = self._entries[self._position]
            self._position += 1
            return result
        if self._position < len(self._entries):
            logger.debug("Replay diverged at entry %d of %d", self._position, len(self._entries))
        del self._entries[self._position :]
        self._entries.append((key, result := compute(), self.progress.elapsed))
        self._position += 1
        if self.is_checkpoint_due:
            self._save_entries()
        return result

    def load_or_compute(self, key: str | None, compute: Callable[[], Any]) -> Any:
        """Return the cached result for `key`, or call `compute`. The result must not depend on the clock."""
        if (result := self._results.get(key) or self.load_entry(key)) is None:
            result = compute()
            if key and self.cache:
                self.cache.put(key, result)
                self._results[key] = result
        self.record_completion(key)
        return result

    def record_completion(self, key: str | None) -> None:
        """Record that the work for `key` finished, so that a resumed run counts its time."""
        self.replay_or_compute(key, lambda: None)

    def should_store(self, size_bytes: int, seconds: float) -> bool:
        """Return whether to store a result of `size_bytes` that took `seconds` to compute.

        Storing every short training run of a large model would slow the search, so up to one checkpoint interval of
        such runs is left to be recomputed.
        """
        is_cheap = size_bytes < _MAX_BYTES_PER_COMPUTE_SECOND * max(1.0, seconds)
        if is_cheap or self.cache is None or self._unsaved_seconds + seconds > self.cache.checkpoint_seconds:
            return True
        self._unsaved_seconds += seconds
        return False

    def stop_replay(self, spent_seconds: float) -> None:
        """Discard the remaining entries, and advance the clock by the `spent_seconds` that a checkpoint covers."""
        del self._entries[self._position :]
        self.progress.elapsed += spent_seconds

    @contextmanager
    def suspend_recording(self) -> Iterator[None]:
        """Suspend recording within one unit of work, whose nested calls get no journal entries."""
        was_suspended, self._recording_suspended = self._recording_suspended, True
        try:
            yield
        finally:
            self._recording_suspended = was_suspended

    def _save_entries(self) -> None:
        if self.cache and self._entries:
            self.cache.put(self.run_key, self._entries)
        self._saved_at = time.monotonic()
