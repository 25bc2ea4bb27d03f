"""The task interface, whose default implementation is regression on the original model's outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from slimc.data.augmentation import Augmentation, AugmentationParams
from slimc.evaluation.metrics import MeanMetric, PerSampleMetric
from slimc.ir.graph import Graph
from slimc.ir.nodes import Shape

Outputs = Sequence[Tensor]
DecodedOutputs = Sequence[Tensor]  # the metric's inputs, one row per sample
ClassNames = Sequence[str] | None
UserFunction = Callable[[Any, Any], Any]  # (outputs, labels or the original's outputs) -> loss or metric

_MAX_DISPLAYED_VALUES = 4


def compute_normalized_mse(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the mean squared error divided by the variance of `teacher`."""
    return F.mse_loss(student.float(), teacher.float()) / teacher.float().var(correction=0).clamp(min=1e-8)


def to_user_outputs(outputs: Outputs) -> Tensor | list[Tensor]:
    """Convert `outputs` for a user function: floats become float32, and a single output is unwrapped."""
    values = [x.float() if x.is_floating_point() else x for x in outputs]
    return values[0] if len(values) == 1 else values


def get_class_name(index: int | Tensor, names: ClassNames) -> str:
    return names[int(index)] if names and int(index) < len(names) else str(int(index))


@dataclass(frozen=True)
class Task:
    """The default task, for regression and embeddings: outputs are compared with the original's.

    Methods accept outputs as the graph returns them or as `flatten_per_sample` does.
    """

    name: ClassVar[str] = "regression"
    metric: ClassVar[str] = "closeness"
    disagreement_per_point: ClassVar[float] = 2.0  # agreement points lost per metric point
    min_unchanged_agreement: ClassVar[float] = 0.9  # a sample with lower agreement is reported as changed
    dense_prediction: ClassVar[bool] = False  # predicts at many positions of an image
    batch_size: ClassVar[int] = 32
    # relative to the last-map loss; dense outputs carry more signal than logits
    head_maps_weight: ClassVar[float] = 0.2
    # Each is used if `is_robust_to_augmentation` holds for the teacher.
    candidate_augmentations: ClassVar[tuple[Augmentation, ...]] = ()
    supports_augmented_labels: ClassVar[bool] = False  # unchanged, or through `augment_labels`

    user_loss: UserFunction | None = field(default=None, kw_only=True)
    user_metric: UserFunction | None = field(default=None, kw_only=True)

    # Labels

    def accepts_labels(self, labels: Tensor) -> bool:
        """Return whether `labels` has this task's shape and dtype."""
        return False

    def can_evaluate_on(self, labels: Tensor | None) -> bool:
        """Return whether the task's metric or `user_metric` can use `labels`."""
        return labels is not None and (self.user_metric is not None or self.accepts_labels(labels))

    def can_train_on(self, labels: Tensor | None) -> bool:
        return labels is not None and (self.user_loss is not None or self.accepts_labels(labels))

    def augment_labels(self, labels: Tensor, augmentation_params: AugmentationParams) -> Tensor:
        return labels

    # Evaluation

    def flatten_per_sample(self, outputs: Outputs, count: int) -> list[Tensor]:
        """Reshape each output to (`count`, -1), whether the samples were run as a batch or one at a time."""
        return [output.reshape(count, -1) for output in outputs]

    def decode_outputs(self, outputs: Outputs) -> DecodedOutputs:
        return outputs

    def get_predictions(self, decoded: DecodedOutputs) -> Tensor | None:
        """Return each sample's prediction, or None unless samples are scored as correct or incorrect."""
        return None

    def compute_decoded_bytes(self, output_bytes: int) -> int:
        """Return the bytes needed to store one sample's decoded outputs."""
        return output_bytes

    def compute_metric(self, decoded: DecodedOutputs, labels: Tensor) -> PerSampleMetric:
        """Compute the task's metric. Requires `accepts_labels(labels)`."""
        raise TypeError(f"{self.name} has no labels")

    def compute_agreement_metric(self, decoded: DecodedOutputs, reference: DecodedOutputs) -> PerSampleMetric:
        """Compute agreement with `reference`; by default, 1 - RMS error / standard deviation of `reference`."""
        errors = [
            (actual.float() - expected.float()).reshape(len(expected), -1).square().mean(1).sqrt()
            / expected.float().std(correction=0).clamp(min=1e-8)
            for actual, expected in zip(decoded, reference, strict=True)
        ]
        return MeanMetric((1 - torch.stack(errors).amax(0)).nan_to_num(0.0).clamp(min=0))

    def compute_secondary_metrics(
        self, decoded: DecodedOutputs, reference: DecodedOutputs
    ) -> list[tuple[PerSampleMetric, bool]]:
        """Return the agreement of each output that the metric omits, and whether it is right-or-wrong."""
        return []

    def compute_sample_agreement(self, outputs: Outputs, reference: Outputs) -> Tensor:
        """Return each sample's agreement with `reference`, in [0, 1]."""
        return self.compute_agreement_metric(self.decode_outputs(outputs), self.decode_outputs(reference)).sample_scores

    def describe_chance_level(self, decoded: DecodedOutputs, labels: Tensor | None) -> str | None:
        """Return a phrase for the error message if `decoded` is at chance level, otherwise None."""
        return None

    def describe_prediction(self, decoded: DecodedOutputs, sample: int, names: ClassNames) -> str:
        values = decoded[0][sample].flatten().tolist()
        return ", ".join(f"{value:.3g}" for value in values[:_MAX_DISPLAYED_VALUES]) + ", ..." * (
            len(values) > _MAX_DISPLAYED_VALUES
        )

    def describe_label(self, labels: Tensor, sample: int, names: ClassNames) -> str:
        return self.describe_prediction([labels], sample, names)

    # Training

    def compute_label_loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        """Compute `user_loss` if set, or else the task's label loss. Requires `can_train_on(labels)`."""
        if self.user_loss is not None:
            return self.user_loss(to_user_outputs(outputs), labels).mean()
        return self._compute_default_label_loss(outputs, labels)

    def _compute_default_label_loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        raise TypeError(f"{self.name} has no labels")

    def compute_soft_loss(self, outputs: Outputs, teacher: Outputs, temperature: float) -> Tensor:
        errors = [
            compute_normalized_mse(actual, expected)
            for actual, expected in zip(outputs, teacher, strict=True)
            if actual.is_floating_point()
        ]
        return sum(errors, torch.zeros((), device=outputs[0].device if outputs else None))

    def compute_output_weights(self, outputs: Outputs) -> list[Tensor]:
        """Return a weight for each output element, such that the squared weighted errors sum to the loss increase."""
        return [
            1 / (x.float().std(correction=0).clamp(min=1e-6) * (x.numel() / len(x) if x.dim() else 1) ** 0.5)
            for x in outputs
        ]

    def find_head_maps(self, graph: Graph) -> list[Node]:
        """Return the feature maps to distill, one for each prediction layer of `graph`."""
        return []

    def compute_position_weights(
        self, teacher: Outputs, sizes: Sequence[Shape], image_size: Shape
    ) -> Sequence[Tensor | None]:
        """Return per-position loss weights for feature maps of `sizes`; None means uniform weights."""
        return [None] * len(sizes)

    def is_robust_to_augmentation(
        self,
        augmented: Outputs,
        unaugmented: Outputs,
        augmentation_params: AugmentationParams,
        image_size: Sequence[int],
    ) -> bool:
        """Return whether the teacher's `augmented` outputs agree with its `unaugmented` outputs."""
        return float(self.compute_sample_agreement(augmented, unaugmented).mean()) >= 0.9

    def is_crop_equivariant(self, graph: Graph) -> bool:
        """Return whether cropping the input is equivalent to cropping the outputs."""
        return False


def is_near_chance(recalls: Tensor, class_count: int) -> bool:
    """Return whether the mean of `recalls` is near chance level for `class_count` classes."""
    return float(recalls.nanmean()) < min(2 / class_count, 0.1 + 0.9 / class_count)
