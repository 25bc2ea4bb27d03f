"""The result of an evaluation, and the confidence statements that it supports."""

from dataclasses import dataclass

from torch import Tensor

from slimc.evaluation.drop_bound import DropStatistics, compute_drop_bound, estimate_drop, find_significant_drops
from slimc.evaluation.tasks.base import DecodedOutputs


@dataclass(frozen=True)
class EvaluationResult:
    """Metrics in percentage points. Without labels, `drop` is 100 minus `agreement`.

    If several outputs are scored, `drop`, `standard_error` and the bound are those of the worst one. Fields hold only
    tensors and built-in types, so that the cache can store `vars(result)`.
    """

    accuracy: float | None
    agreement: float
    drop: float
    standard_error: float  # of the drop, robust to near-duplicates
    loss: float  # distillation loss against the original; less noisy than the metrics
    sample_deltas: Tensor  # per-sample score minus the original's
    predictions: Tensor | None  # None unless the task scores each sample as correct or incorrect
    decoded_outputs: DecodedOutputs = ()
    agreements: Tensor | None = None  # per sample
    class_drops: Tensor | None = None  # None without labels; NaN for a class that has no label
    class_standard_errors: Tensor | None = None
    class_counts: Tensor | None = None  # of independent samples
    expected_deltas: Tensor | None = None  # the label-free estimate of `sample_deltas`, for classifiers
    output_statistics: tuple[dict, ...] = ()  # `vars(DropStatistics)` of each scored output

    @property
    def drop_statistics(self) -> list[DropStatistics]:
        statistics = [DropStatistics(**fields) for fields in self.output_statistics]
        return statistics or [DropStatistics(self.drop, self.standard_error, len(self.sample_deltas))]

    @property
    def independent_count(self) -> int:
        """The number of validation samples, with each group of near-duplicates counted once."""
        return self.drop_statistics[0].independent_count

    @property
    def output_drops(self) -> list[float]:
        """The drop of each output, in the model's order, if they are scored separately; otherwise `[drop]`."""
        return [statistics.drop for statistics in self.drop_statistics]

    @property
    def estimated_drop(self) -> float:
        """The best estimate of the drop on unseen data."""
        return max(map(estimate_drop, self.drop_statistics))

    def compute_drop_bound(self, confidence: float = 0.9, sample_factor: float = 1.0) -> float:
        """Return the one-sided upper bound of the drop on unseen data, given `sample_factor` times the samples."""
        return max(compute_drop_bound(statistics, confidence, sample_factor) for statistics in self.drop_statistics)

    def count_classes_over(self, max_class_drop: float | None) -> int:
        """Return how many classes lose more than `max_class_drop` points, as measured."""
        if max_class_drop is None or self.class_drops is None:
            return 0
        return int((self.class_drops > max_class_drop + 1e-4).sum())  # allow for float32 rounding

    def find_significant_classes(self, min_drop: float = 0.0, confidence: float = 0.95) -> list[int]:
        """Return the indices of the classes whose drop significantly exceeds `min_drop`, largest drop first."""
        if self.class_drops is None or self.class_standard_errors is None or self.class_counts is None:
            return []
        drops, errors = self.class_drops.numpy(), self.class_standard_errors.numpy()
        return find_significant_drops(drops, errors, self.class_counts.numpy(), min_drop, confidence)
