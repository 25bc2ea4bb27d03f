"""Semantic segmentation, scored by mean intersection over union."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from slimc.data.augmentation import Augmentation, AugmentationParams
from slimc.evaluation.head_maps import find_head_inputs
from slimc.evaluation.metrics import PerSampleMetric
from slimc.evaluation.tasks.base import ClassNames, DecodedOutputs, Outputs, Task, get_class_name, is_near_chance
from slimc.evaluation.tasks.classification import as_logits
from slimc.ir.graph import Graph, is_feature_map
from slimc.ir.nodes import Shape, get_shape

_AUXILIARY_WEIGHT = 0.1  # relative to the main output
_MAX_LOSS_PIXELS = 128 * 128  # a larger map is subsampled
_MIN_CLASS_FRACTION = 1e-3  # of the pixels; rarer classes are too noisy to count toward agreement
_MAX_DISPLAYED_CLASSES = 3


class MeanIou(PerSampleMetric):
    """mIoU from per-image pixel counts, over the classes with more than `min_class_fraction` of the labeled pixels."""

    def __init__(self, predicted: Tensor, expected: Tensor, classes: int, min_class_fraction: float = 0.0) -> None:
        counts = []
        for predicted_mask, expected_mask in zip(predicted.cpu().numpy(), expected.cpu().numpy(), strict=True):
            pairs = (
                expected_mask.astype(np.int64).clip(-1, classes) + 1
            ) * classes + predicted_mask  # ignored: first and last row
            confusion = np.bincount(pairs.ravel(), minlength=(classes + 2) * classes).reshape(-1, classes)[1:-1]
            counts.append([confusion.diagonal(), confusion.sum(0), confusion.sum(1)])
        self._true_positives, self._predicted, self._expected = torch.from_numpy(np.array(counts)).double().unbind(1)
        self._counted = self._expected.sum(0) > min_class_fraction * self._expected.sum()
        images, class_indices = self._expected.nonzero(as_tuple=True)
        self.class_membership = images, class_indices
        self.sample_scores = (self._true_positives.sum(1) / self._expected.sum(1)).nan_to_num(1.0).float()

    def compute_weighted(self, weights: Tensor) -> Tensor:
        overlaps = (
            weights @ self._true_positives / (weights @ (self._predicted + self._expected - self._true_positives))
        )
        return overlaps.where(self._counted & (weights @ self._expected > 0), math.nan)

    def compute_recalls(self) -> Tensor:
        return self._true_positives.sum(0) / self._expected.sum(0)


@dataclass(frozen=True)
class Segmentation(Task):
    """One output is a map of class scores that covers the input. A label outside the classes is ignored."""

    name: ClassVar[str] = "segmentation"
    metric: ClassVar[str] = "mIoU"
    disagreement_per_point: ClassVar[float] = 10.0
    min_unchanged_agreement: ClassVar[float] = 0.98
    dense_prediction: ClassVar[bool] = True
    batch_size: ClassVar[int] = 8
    candidate_augmentations: ClassVar[tuple[Augmentation, ...]] = (
        Augmentation(min_area=0.55),
        Augmentation(flips=True),
        Augmentation(color_jitter=0.2),
    )
    supports_augmented_labels: ClassVar[bool] = True

    score_shape: Shape  # channels, height and width of that output
    image_size: Shape  # height and width of the input
    index: int = 0  # into `graph.outputs`
    probabilities: bool = False

    @staticmethod
    def find_main_output(graph: Graph) -> int | None:
        """Return the index of the first score map output, preferring one without "aux" in its name."""
        maps = (
            [position for position, node in enumerate(graph.outputs) if _is_score_map(node)]
            if is_feature_map(graph.inputs[0])
            else []
        )
        return min(maps, key=lambda position: "aux" in graph.signature.output_names[position].lower(), default=None)

    @classmethod
    def from_outputs(cls, graph: Graph, outputs: Outputs) -> Segmentation:
        """Create the task from sample `outputs`. Requires that `find_main_output(graph)` is not None."""
        index = cls.find_main_output(graph)
        assert index is not None
        scores = outputs[index].float()
        sums_to_one = scores.shape[1] == 1 or bool((scores.sum(1) - 1).abs().max() < 1e-3)
        probabilities = sums_to_one and bool(scores.min() >= 0 and scores.max() <= 1 + 1e-5)
        return cls(tuple(scores.shape[1:]), get_shape(graph.inputs[0])[2:], index, probabilities)

    @property
    def classes(self) -> int:
        return max(2, self.score_shape[0])

    def accepts_labels(self, labels: Tensor) -> bool:
        is_map = labels.dim() == 3 or (labels.dim() == 4 and labels.shape[1] == 1)
        return is_map and (not labels.is_floating_point() or bool((labels == labels.round()).all()))

    def augment_labels(self, labels: Tensor, augmentation_params: AugmentationParams) -> Tensor:
        maps = labels.reshape(len(labels), -1, *labels.shape[-2:])
        return (
            augmentation_params.warp_maps(maps.float(), maps.shape[2:], "nearest")
            .to(labels.dtype)
            .reshape(labels.shape)
        )

    def _get_score_map(self, outputs: Outputs) -> Tensor:
        return outputs[self.index].reshape(-1, *self.score_shape)

    def decode_outputs(self, outputs: Outputs) -> DecodedOutputs:
        """Return the class mask at the input resolution."""
        masks = []
        for scores in self._get_score_map(outputs).split(1):  # one image fits the CPU cache
            scores = scores.float().contiguous(memory_format=torch.channels_last)
            if self.score_shape[1:] != self.image_size:
                scores = F.interpolate(scores, self.image_size, mode="bilinear")
            masks.append(
                _argmax_classes(as_logits(scores, self.probabilities) if self.score_shape[0] == 1 else scores).short()
            )
        return [torch.cat(masks)]

    def compute_decoded_bytes(self, output_bytes: int) -> int:
        return 4 * math.prod(self.image_size)  # the mask and its label

    def compute_metric(self, decoded: DecodedOutputs, labels: Tensor) -> MeanIou:
        masks, size = decoded[0], labels.shape[-2:]
        if masks.shape[1:] != size:
            masks = F.interpolate(masks[:, None].float(), size, mode="nearest-exact")[:, 0].short()
        return MeanIou(masks, labels.reshape(-1, *size), self.classes)

    def compute_agreement_metric(self, decoded: DecodedOutputs, reference: DecodedOutputs) -> PerSampleMetric:
        return MeanIou(decoded[0], reference[0], self.classes, _MIN_CLASS_FRACTION)

    def describe_chance_level(self, decoded: DecodedOutputs, labels: Tensor | None) -> str | None:
        if labels is None:
            return None
        recalls = self.compute_metric(decoded, labels).compute_recalls()
        if recalls.isnan().all():
            return f"since no mask pixel has a class index from 0 to {self.classes - 1}"
        at_chance = is_near_chance(recalls, self.classes)
        return f"about what guessing among {self.classes} classes gives" if at_chance else None

    def describe_prediction(self, decoded: DecodedOutputs, sample: int, names: ClassNames) -> str:
        mask = decoded[0][sample].flatten().long()
        fractions = mask[(mask >= 0) & (mask < self.classes)].bincount(minlength=self.classes) / len(mask)
        largest = fractions.argsort(descending=True, stable=True)[:_MAX_DISPLAYED_CLASSES]
        return (
            ", ".join(
                f"{get_class_name(position, names)} {fractions[position]:.0%}"
                for position in largest
                if fractions[position] > 0
            )
            or "nothing"
        )

    def _subsample_pixels(self, maps: Tensor) -> Tensor:
        """Subsample `maps` with an odd stride, which covers every phase of the 2x upsampling layers."""
        stride = math.ceil(math.sqrt(math.prod(maps.shape[-2:]) / _MAX_LOSS_PIXELS)) | 1
        return maps[..., stride // 2 :: stride, stride // 2 :: stride]

    def _compute_logits(self, outputs: Outputs) -> Tensor:
        return as_logits(self._subsample_pixels(self._get_score_map(outputs)), self.probabilities).contiguous()

    def _compute_pixel_weights(self, mask: Tensor) -> Tensor:
        """Return per-pixel weights with mean 1. Rare classes weigh more, since mIoU counts all classes equally."""
        fractions = mask.flatten().bincount(minlength=self.classes) / mask.numel()
        weights = (fractions + 0.01).rsqrt()[mask]
        return weights / weights.mean()

    def _compute_default_label_loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        masks = labels.reshape(len(labels), 1, *labels.shape[-2:])
        if masks.shape[2:] != self.score_shape[1:]:
            masks = F.interpolate(masks.float(), self.score_shape[1:], mode="nearest-exact")
        masks = self._subsample_pixels(masks)[:, 0].long()
        valid = (masks >= 0) & (masks < self.classes)
        losses = F.cross_entropy(
            self._compute_logits(outputs), masks.where(valid, -1), ignore_index=-1, reduction="sum"
        )
        return losses / valid.sum().clamp(min=1)

    def compute_soft_loss(self, outputs: Outputs, teacher: Outputs, temperature: float) -> Tensor:
        # A higher temperature would spend the student's capacity on classes that no pixel predicts.
        effective_temperature = max(1.0, temperature / 2)
        student, target = (
            (self._compute_logits(side) / effective_temperature).log_softmax(1) for side in (outputs, teacher)
        )
        divergence = F.kl_div(student, target, reduction="none", log_target=True).sum(1)
        others = ([x for position, x in enumerate(side) if position != self.index] for side in (outputs, teacher))
        auxiliary_loss = super().compute_soft_loss(next(others), next(others), temperature)
        return (
            self._compute_pixel_weights(_argmax_classes(target)) * divergence
        ).mean() * effective_temperature**2 + _AUXILIARY_WEIGHT * auxiliary_loss

    def compute_output_weights(self, outputs: Outputs) -> list[Tensor]:
        """Return weights that are highest for pixels near a class boundary."""
        output_weights = [_AUXILIARY_WEIGHT**0.5 * weight for weight in super().compute_output_weights(outputs)]
        logits = as_logits(outputs[self.index], self.probabilities)
        probabilities = (logits / 2).softmax(1)[:, -self.score_shape[0] :]
        variance = 1.0 if self.probabilities else probabilities * (1 - probabilities)
        output_weights[self.index] = (
            variance * self._compute_pixel_weights(_argmax_classes(logits))[:, None] / logits[0, 0].numel()
        ).sqrt()
        return output_weights

    def find_head_maps(self, graph: Graph) -> list[Node]:
        return find_head_inputs(graph, [graph.outputs[self.index]])

    def is_robust_to_augmentation(
        self,
        augmented: Outputs,
        unaugmented: Outputs,
        augmentation_params: AugmentationParams,
        image_size: Sequence[int],
    ) -> bool:
        expected = self.augment_labels(self.decode_outputs(unaugmented)[0], augmentation_params)
        return float(self.compute_metric(self.decode_outputs(augmented), expected).sample_scores.mean()) >= 0.85

    def is_crop_equivariant(self, graph: Graph) -> bool:
        return all(map(_is_score_map, graph.outputs))


def _argmax_classes(scores: Tensor) -> Tensor:
    return scores.max(1).indices  # several times as fast as argmax, on this axis


def _is_score_map(node: Node) -> bool:
    return (
        is_feature_map(node)
        and get_shape(node)[0] == 1
        and min(get_shape(node)[2:]) > 1
        and node.meta["dtype"].is_floating_point
    )
