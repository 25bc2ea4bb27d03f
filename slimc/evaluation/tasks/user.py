"""Evaluation with a user-defined metric."""

from dataclasses import dataclass

import torch
from torch import Tensor

from slimc.errors import InputError
from slimc.evaluation.metrics import MeanMetric, PerSampleMetric
from slimc.evaluation.tasks.base import DecodedOutputs, Outputs, Task, UserFunction, to_user_outputs
from slimc.ir.nodes import Shape


class _DatasetLevelMetric(PerSampleMetric):
    """A user metric that returns one value for the dataset, so it is called again for each bootstrap resample."""

    resample_count = 40

    def __init__(self, metric: UserFunction, outputs: Outputs, targets: Outputs) -> None:
        self._metric, self._outputs, self._targets = metric, outputs, targets
        self.sample_scores = torch.ones(len(outputs[0]))

    def compute_weighted(self, weights: Tensor) -> Tensor:
        resamples = (torch.repeat_interleave(counts.long()) for counts in weights)
        arguments = (
            [to_user_outputs([x[rows] for x in side]) for side in (self._outputs, self._targets)] for rows in resamples
        )
        return torch.tensor([[float(self._metric(*pair))] for pair in arguments], dtype=torch.float64)


@dataclass(frozen=True)
class UserMetricTask(Task):
    """A task that passes the raw outputs to `user_metric`."""

    shapes: tuple[Shape, ...]  # of the outputs at batch 1

    def decode_outputs(self, outputs: Outputs) -> DecodedOutputs:
        sizes = (size[1:] if size[:1] == (1,) else size for size in self.shapes)
        return [rows.reshape(len(rows), *size) for rows, size in zip(outputs, sizes, strict=True)]

    def compute_metric(self, decoded: DecodedOutputs, labels: Tensor) -> PerSampleMetric:
        return self.compute_agreement_metric(decoded, [labels])

    def compute_agreement_metric(self, decoded: DecodedOutputs, reference: DecodedOutputs) -> PerSampleMetric:
        assert self.user_metric is not None
        values = (
            torch.as_tensor(self.user_metric(to_user_outputs(decoded), to_user_outputs(reference)))
            .float()
            .nan_to_num(0.0)
        )
        if values.numel() not in (1, len(decoded[0])) or values.max() > 1 + 1e-4:
            raise InputError(
                f"metric returned values of shape {tuple(values.shape)}, up to {float(values.max()):g}. Return a "
                "value of at most 1, where higher is better: one for the dataset, or one for each sample."
            )
        if values.numel() == len(decoded[0]):
            return MeanMetric(values.flatten())
        return _DatasetLevelMetric(self.user_metric, decoded, reference)
