"""Shuffled batches in which the samples of rare classes are repeated.

This is repeat factor sampling (Gupta et al., 2019, LVIS), with the classes counted from the batches of the run itself.
So it needs no pass over the data or of the teacher before the first step, and is independent of any cache.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from slimc.data.boxes import CLASS
from slimc.evaluation.tasks import Classification, Detection, Segmentation, Task
from slimc.train.teacher import DistillationBatch

type SampleClasses = list[tuple[int, list[int]]]  # (sample index, the classes that occur in that sample)

_RARE_COUNT_RATIO = 0.5  # a class is rare if its sample count is below this fraction of the mean count
_RARE_Z_SCORE = 3.0  # standard deviations by which it must be below, so that chance does not make a class rare
_MAX_REPEATED_FRACTION = 0.25  # of a batch


class BatchSampler:
    """Maps a batch index to `batch_size` sample indices. With balanced classes, each epoch is a plain shuffle."""

    def __init__(self, sample_count: int, batch_size: int, seed: int) -> None:
        self._sample_count, self._batch_size, self._seed = sample_count, batch_size, seed
        self._epoch, self._order = -1, torch.empty(0)
        self._is_recorded = np.zeros(sample_count, dtype=bool)
        self._class_samples: dict[int, list[int]] = {}

    def sample_batch(self, batch_index: int) -> list[int]:
        count, size = self._sample_count, self._batch_size
        epoch, position = divmod(batch_index, max(1, count // size))
        if epoch != self._epoch:
            generator = torch.Generator().manual_seed(hash((self._seed, epoch)))
            self._epoch, self._order = epoch, torch.randperm(max(count, size), generator=generator) % count
        indices = self._order[position * size : (position + 1) * size].tolist()
        repeat_counts = self._compute_repeat_counts()
        if total := repeat_counts.sum():
            rng, members = np.random.default_rng([self._seed % 2**64, batch_index]), list(self._class_samples.values())
            fraction = min(_MAX_REPEATED_FRACTION, total / (total + self._is_recorded.sum()))
            # Stochastic rounding spreads the repeats evenly over the batches.
            chosen = rng.choice(len(members), int(fraction * size + rng.random()), p=repeat_counts / total)
            indices[: len(chosen)] = [members[row][rng.integers(len(members[row]))] for row in chosen]
        return indices

    def _compute_repeat_counts(self) -> np.ndarray:
        """Return each class's extra draws per epoch. A rare class reaches sqrt(its count * the mean count)."""
        counts = np.array([len(members) for members in self._class_samples.values()], dtype=np.float64)
        if not len(counts):
            return counts
        threshold = _RARE_COUNT_RATIO * counts.mean()
        deviation = np.sqrt(threshold * (1 - self._is_recorded.mean()))  # 0 once every sample is counted
        return np.where(counts < threshold - _RARE_Z_SCORE * deviation, np.sqrt(counts * counts.mean()) - counts, 0.0)

    def find_unrecorded_rows(self, indices: Sequence[int]) -> list[int]:
        return np.flatnonzero(~self._is_recorded[indices]).tolist()

    def record_classes(self, sample_classes: Iterable[tuple[int, list[int]]]) -> None:
        for index, classes in sample_classes:
            if not self._is_recorded[index]:
                self._is_recorded[index] = True
                for class_index in classes:
                    self._class_samples.setdefault(class_index, []).append(index)

    def create_checkpoint(self) -> tuple[Tensor, Tensor]:
        pairs = [(class_index, index) for class_index, members in self._class_samples.items() for index in members]
        return torch.tensor(self._is_recorded), torch.tensor(pairs, dtype=torch.int64)

    def restore_checkpoint(self, is_recorded: Tensor, pairs: Tensor) -> None:
        self._is_recorded, self._class_samples = is_recorded.numpy().copy(), {}
        for class_index, index in pairs.tolist():
            self._class_samples.setdefault(class_index, []).append(index)


def list_sample_classes(task: Task, batch: DistillationBatch, rows: Sequence[int]) -> list[list[int]]:
    """Return the classes in each of the `rows` of `batch`: its labels, or else what the teacher predicts."""
    labels = batch.source_labels
    if not rows or not isinstance(task, Classification | Detection | Segmentation):
        return [[] for _ in rows]
    if labels is not None and task.accepts_labels(labels):
        classes = labels[..., CLASS] if isinstance(task, Detection) else labels
    elif batch.outputs and isinstance(task, Classification):
        classes = task.get_predictions(batch.outputs).cpu()
    else:
        return [[] for _ in rows]
    # Padding and ignored pixels are outside the range of classes.
    limit = task.classes if isinstance(task, Segmentation) else np.inf
    return [[int(value) for value in np.unique(classes[row].numpy()) if 0 <= value < limit] for row in rows]
