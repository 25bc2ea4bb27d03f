"""Object detection, scored by mAP at IoU 0.5 and distilled without the detector's own loss."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torchvision.ops import box_iou

from slimc.data.augmentation import Augmentation, AugmentationParams
from slimc.data.boxes import CLASS, COLUMN_COUNT
from slimc.evaluation.average_precision import AveragePrecision
from slimc.evaluation.box_decoding import SCORE, AnchorPredictions, BoxDecoder
from slimc.evaluation.head_maps import find_head_inputs
from slimc.evaluation.metrics import PerSampleMetric
from slimc.evaluation.tasks.base import ClassNames, DecodedOutputs, Outputs, Task, get_class_name
from slimc.ir.graph import Graph
from slimc.ir.nodes import Shape

_DEFAULT_SCORE_THRESHOLD = 0.25  # the usual display threshold
_MIN_SCORE_THRESHOLD = 0.05  # lower scores are treated as noise
_CHANCE_MAP = 0.05
_BOX_WEIGHT, _BOX_SMOOTH_L1_BETA = 1.0, 0.1  # beta is a fraction of the box size
_BACKGROUND_WEIGHT = 0.2  # the weight of an anchor or position with no object
_AUXILIARY_WEIGHT = 0.1
_EPSILON = 1e-5
_MAX_RASTERIZED_ANCHORS = 256


@dataclass(frozen=True)
class Detection(Task):
    """The outputs hold a box and class scores for each anchor. Labels are rows as in `slimc.data.boxes`."""

    name: ClassVar[str] = "detection"
    metric: ClassVar[str] = "mAP50"
    min_unchanged_agreement: ClassVar[float] = 1.0
    dense_prediction: ClassVar[bool] = True
    batch_size: ClassVar[int] = 8
    head_maps_weight: ClassVar[float] = 0.02  # a higher weight wastes capacity on pruned levels that detect nothing
    candidate_augmentations: ClassVar[tuple[Augmentation, ...]] = (
        Augmentation(min_area=0.6, max_area=1.5),
        Augmentation(flips=True),
        Augmentation(color_jitter=0.2),
    )

    decoder: BoxDecoder

    def accepts_labels(self, labels: Tensor) -> bool:
        return labels.dim() == 3 and labels.shape[2] == COLUMN_COUNT

    def can_train_on(self, labels: Tensor | None) -> bool:
        return labels is not None and self.user_loss is not None

    def decode_outputs(self, outputs: Outputs) -> DecodedOutputs:
        return [self.decoder.decode_detections(outputs)]

    def compute_decoded_bytes(self, output_bytes: int) -> int:
        return 4 * COLUMN_COUNT * self.decoder.most_detections

    def compute_metric(self, decoded: DecodedOutputs, labels: Tensor) -> PerSampleMetric:
        return AveragePrecision(decoded[0], labels, _compute_score_threshold(decoded[0]))

    def compute_agreement_metric(self, decoded: DecodedOutputs, reference: DecodedOutputs) -> PerSampleMetric:
        """Compute mAP50 with the confident detections in `reference` as labels.

        The threshold is per class: a low-confidence class counts equally toward mAP and degrades first, so it gets a
        lower threshold.
        """
        labels = reference[0].clone()
        classes, scores = labels[..., CLASS].long().clamp(min=0), labels[..., SCORE]
        best = torch.zeros(self.decoder.score_count).scatter_reduce_(0, classes.flatten(), scores.flatten(), "amax")
        threshold = (best / 4).clamp(
            min(_MIN_SCORE_THRESHOLD, _compute_score_threshold(labels)), _DEFAULT_SCORE_THRESHOLD
        )
        labels[..., CLASS].masked_fill_(scores < threshold[classes], -1)
        labels[..., SCORE] = 0
        return AveragePrecision(decoded[0], labels, threshold)

    def describe_chance_level(self, decoded: DecodedOutputs, labels: Tensor | None) -> str | None:
        if labels is None:
            return None if (decoded[0][..., CLASS] >= 0).any() else "detects no object in them"
        return (
            None
            if self.compute_metric(decoded, labels).compute_value() >= _CHANCE_MAP
            else "so it detects almost none of the labeled objects"
        )

    def get_confident_detections(self, decoded: DecodedOutputs, sample: int) -> Tensor:
        """Return the detections of image `sample` that reach the score threshold."""
        rows = decoded[0][sample]
        return rows[rows[:, SCORE] >= _compute_score_threshold(decoded[0])]

    def describe_prediction(self, decoded: DecodedOutputs, sample: int, names: ClassNames) -> str:
        return self.describe_label(self.get_confident_detections(decoded, sample)[None], 0, names)

    def describe_label(self, labels: Tensor, sample: int, names: ClassNames) -> str:
        counts = Counter(int(index) for index in labels[sample, :, CLASS].tolist() if index >= 0)
        return (
            ", ".join(f"{count} {get_class_name(position, names)}" for position, count in sorted(counts.items()))
            or "nothing"
        )

    def compute_soft_loss(self, outputs: Outputs, teacher: Outputs, temperature: float) -> Tensor:
        """Return the class and box losses, normalized by the teacher's total confidence.

        `temperature` does not soften the scores, since they rank the boxes.
        """
        student_anchors, teacher_anchors = self.decoder.decode_anchors(outputs), self.decoder.decode_anchors(teacher)
        # Use the higher confidence, so that false positives and false negatives weigh the same.
        weights = (
            _BACKGROUND_WEIGHT
            + (1 - _BACKGROUND_WEIGHT) * student_anchors.confidence.detach().maximum(teacher_anchors.confidence).sqrt()
        )
        divergence = _compute_kl_divergence(student_anchors.probabilities, teacher_anchors.probabilities)
        if not self.decoder.background:
            divergence = divergence + _compute_kl_divergence(
                1 - student_anchors.probabilities, 1 - teacher_anchors.probabilities
            )
        offsets = (student_anchors.boxes - teacher_anchors.boxes) / teacher_anchors.sizes
        box_loss = F.smooth_l1_loss(offsets, torch.zeros_like(offsets), reduction="none", beta=_BOX_SMOOTH_L1_BETA).sum(
            2
        )
        object_weights = _compute_object_weights(teacher_anchors)
        loss = (weights * divergence + _BOX_WEIGHT * object_weights * box_loss).sum() / object_weights.sum().clamp(
            min=len(object_weights)
        )
        others = (
            [x for position, x in enumerate(side) if position not in self.decoder.indices]
            for side in (outputs, teacher)
        )
        auxiliary_loss = super().compute_soft_loss(next(others), next(others), temperature)
        return loss + _AUXILIARY_WEIGHT * auxiliary_loss / max(1, len(outputs) - len(self.decoder.indices))

    def compute_output_weights(self, outputs: Outputs) -> list[Tensor]:
        """Return weights from the curvature of `compute_soft_loss`.

        Box errors are relative to the box size and weighted by confidence.
        """
        anchors = self.decoder.decode_anchors(outputs)
        object_weights, probabilities = _compute_object_weights(anchors), anchors.probabilities
        total = object_weights.sum(1).mean().clamp(min=1)
        variance = probabilities if self.decoder.background else probabilities * (1 - probabilities)
        weights = _BACKGROUND_WEIGHT + (1 - _BACKGROUND_WEIGHT) * anchors.confidence.sqrt()
        probability_weights = (weights[..., None] / (variance + _EPSILON) / total).sqrt()
        box_weights = (_BOX_WEIGHT / _BOX_SMOOTH_L1_BETA * object_weights[..., None] / total).sqrt() / anchors.sizes
        output_weights = [_AUXILIARY_WEIGHT * weight for weight in super().compute_output_weights(outputs)]
        for index, weight in zip(
            self.decoder.indices, self.decoder.to_output_layout(box_weights, probability_weights), strict=True
        ):
            output_weights[index] = weight
        return output_weights

    def find_head_maps(self, graph: Graph) -> list[Node]:
        return find_head_inputs(graph, [graph.outputs[index] for index in self.decoder.indices])

    def compute_position_weights(self, teacher: Outputs, sizes: Sequence[Shape], image_size: Shape) -> list[Tensor]:
        """Weight each position by the confidence of the `teacher` boxes that cover it."""
        anchors = self.decoder.decode_anchors(teacher)
        confidence, best = _compute_object_weights(anchors).topk(
            min(_MAX_RASTERIZED_ANCHORS, self.decoder.anchor_count)
        )
        boxes = anchors.boxes.take_along_dim(best[..., None], 1)

        def compute_coverage(axis: int, cells: int, pixels: int) -> Tensor:
            edges = torch.linspace(0, pixels, cells + 1, device=boxes.device)
            return ((boxes[..., axis, None] < edges[1:]) & (boxes[..., axis + 2, None] > edges[:-1])).float()

        rasterized = (
            torch.einsum("na,nah,naw->nhw", confidence, *map(compute_coverage, (1, 0), size, image_size, strict=False))
            for size in sizes
        )
        return [_BACKGROUND_WEIGHT + (1 - _BACKGROUND_WEIGHT) * cells.flatten().clamp(max=1) for cells in rasterized]

    def is_robust_to_augmentation(
        self,
        augmented: Outputs,
        unaugmented: Outputs,
        augmentation_params: AugmentationParams,
        image_size: Sequence[int],
    ) -> bool:
        """Return whether at least 75% of the high-confidence objects inside the crop are detected again."""
        before, after = self.decoder.decode_detections(unaugmented), self.decoder.decode_detections(augmented)
        moved, threshold = (
            augmentation_params.transform_boxes(before[..., :4], image_size),
            _compute_score_threshold(before),
        )
        centres = (moved[..., :2] + moved[..., 2:]) / 2
        inside = ((centres > 0) & (centres < torch.tensor(image_size).flip(0))).all(2)
        matched = []
        for boxes, old, new, kept in zip(
            moved, before, after, inside & (before[..., SCORE] >= 2 * threshold), strict=True
        ):
            same_class = (old[kept, CLASS, None] == new[:, CLASS]) & (new[:, SCORE] >= threshold)
            matched += ((box_iou(boxes[kept], new[:, :4]) >= 0.5) & same_class).any(1).tolist()
        return sum(matched) >= 0.75 * len(matched)


def _compute_score_threshold(detections: Tensor) -> float:
    """Return `_DEFAULT_SCORE_THRESHOLD`, or half the highest score in `detections` if that is lower."""
    return max(_EPSILON, min(_DEFAULT_SCORE_THRESHOLD, float(detections[..., SCORE].max()) / 2))


def _compute_object_weights(anchors: AnchorPredictions) -> Tensor:
    """Return each anchor's confidence, attenuated near zero so that background anchors do not dominate sums."""
    return anchors.confidence.square() / (anchors.confidence + 0.05)


def _compute_kl_divergence(student: Tensor, teacher: Tensor) -> Tensor:
    return (teacher * ((teacher + _EPSILON) / (student + _EPSILON)).log()).sum(2)
