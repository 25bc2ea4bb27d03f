"""Metrics that keep per-sample statistics, so that a bootstrap can estimate their standard error.

`groups` has one integer per sample. Samples with the same integer are near-duplicates, and count as one.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from slimc.evaluation.drop_bound import compute_clustered_error


class PerSampleMetric(ABC):
    """A metric computed per class over the whole dataset and averaged over the classes."""

    resample_count = 200
    sample_scores: Tensor  # one score in [0, 1] for each sample
    class_membership: tuple[Tensor, Tensor] | None = None  # parallel tensors of sample and class indices
    _bootstrap_cache: tuple[Tensor, Tensor] | None = None  # group indices, and the values resampled over them

    @abstractmethod
    def compute_weighted(self, weights: Tensor) -> Tensor:
        """Map sample counts `weights` (resamples, samples) to values (resamples, classes); NaN for an absent class."""

    def compute_per_class(self) -> Tensor:
        return self._class_values

    def compute_value(self) -> float:
        """Return the mean over the classes, in [0, 1]."""
        return float(self._class_values.nanmean().nan_to_num(0.0))

    def compute_standard_error(self, baseline: PerSampleMetric | None, groups: np.ndarray | None = None) -> float:
        """Return the bootstrap standard error of the value, or of its paired difference from `baseline`."""
        values = self._resample_groups(groups).nanmean(1)
        if baseline is not None:
            values = values - baseline._resample_groups(groups).nanmean(1)
        values = values[values.isfinite()]
        return float(values.std()) if len(values) > 1 else 0.0

    def compute_class_errors(self, baseline: PerSampleMetric, groups: np.ndarray | None = None) -> Tensor:
        """Return the standard error of each class's paired difference from `baseline`."""
        differences = self._resample_groups(groups) - baseline._resample_groups(groups)
        return (differences - differences.nanmean(0)).square().nanmean(0).sqrt()

    def count_class_samples(self, groups: np.ndarray | None = None) -> Tensor:
        """Return the number of independent samples of each class."""
        group_indices, class_count = self._compute_group_indices(groups), len(self.compute_per_class())
        if self.class_membership is None:
            return torch.full((class_count,), int(group_indices.max()) + 1)
        samples, classes = self.class_membership
        return ((group_indices[samples] * class_count + classes).unique() % class_count).bincount(minlength=class_count)

    @cached_property
    def _class_values(self) -> Tensor:
        return self.compute_weighted(torch.ones(1, len(self.sample_scores), dtype=torch.float64))[0]

    def _compute_group_indices(self, groups: np.ndarray | None) -> Tensor:
        if groups is None:
            return torch.arange(len(self.sample_scores))
        return torch.from_numpy(np.unique(groups, return_inverse=True)[1])

    def _resample_groups(self, groups: np.ndarray | None) -> Tensor:
        """Return the class values of each resample of whole groups. The fixed seed pairs two metrics' resamples."""
        group_indices = self._compute_group_indices(groups)
        if self._bootstrap_cache is None or not self._bootstrap_cache[0].equal(group_indices):
            count = int(group_indices.max()) + 1
            indices = torch.randint(count, (self.resample_count, count), generator=torch.Generator().manual_seed(0))
            counts = torch.zeros(indices.shape, dtype=torch.float64).scatter_(1, indices, 1.0, reduce="add")
            self._bootstrap_cache = group_indices, self.compute_weighted(counts[:, group_indices])
        return self._bootstrap_cache[1]


class MeanMetric(PerSampleMetric):
    """The mean of `sample_scores`."""

    def __init__(self, sample_scores: Tensor, class_membership: tuple[Tensor, Tensor] | None = None) -> None:
        self.sample_scores, self.class_membership = sample_scores, class_membership

    def compute_weighted(self, weights: Tensor) -> Tensor:
        return (weights @ self.sample_scores.double() / weights.sum(1))[:, None]

    def compute_per_class(self) -> Tensor:
        if self.class_membership is None:
            return torch.zeros(0)
        samples, classes = self.class_membership
        return classes.bincount(self.sample_scores[samples].double()) / classes.bincount()

    def compute_standard_error(self, baseline: PerSampleMetric | None, groups: np.ndarray | None = None) -> float:
        differences = self.sample_scores if baseline is None else self.sample_scores - baseline.sample_scores
        return compute_clustered_error(differences.double().numpy(), groups)

    def compute_class_errors(self, baseline: PerSampleMetric, groups: np.ndarray | None = None) -> Tensor:
        if self.class_membership is None:
            return torch.zeros(0)
        samples, classes = self.class_membership
        means = self.compute_per_class() - baseline.compute_per_class()
        residuals = (self.sample_scores - baseline.sample_scores)[samples] - means[classes]
        pairs, pair_indices = (self._compute_group_indices(groups)[samples] * len(means) + classes).unique(
            return_inverse=True
        )
        return (pairs % len(means)).bincount(pair_indices.bincount(residuals).square()).sqrt() / classes.bincount()
