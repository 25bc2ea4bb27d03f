"""COCO average precision at an IoU threshold of 0.5.

hotcoco matches detections to ground-truth boxes. The precision-recall curves are computed here, since the bootstrap
needs them for many weightings of the images.
"""

import math
from collections import defaultdict
from typing import Any

import hotcoco
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from slimc.data.boxes import CLASS, CROWD, DIFFICULT, KIND
from slimc.evaluation.box_decoding import SCORE
from slimc.evaluation.metrics import PerSampleMetric

_RECALL_THRESHOLDS = torch.from_numpy(np.linspace(0, 1, 101))


def match_detections(detections: Tensor, labels: Tensor) -> Any:
    """Return the evaluated `COCOeval` for `detections` and `labels`, both padded to (images, rows, 6)."""
    ground_truths = [
        # An area outside `areaRng` makes COCO ignore an object without treating it as a crowd.
        {"id": row + 1, "image_id": int(image), "category_id": int(index), "bbox": box, "iscrowd": int(kind == CROWD)}
        | {"area": 1e30 if kind == DIFFICULT else 1.0}
        for row, (image, *box, kind, index) in enumerate(_to_coco_rows(labels, KIND).tolist())
    ]
    classes = max(map(_count_classes, (detections, labels)))
    ground_truth = hotcoco.COCO(
        {
            "images": [{"id": image, "width": 1, "height": 1} for image in range(len(labels))],
            "categories": [{"id": index, "name": str(index)} for index in range(classes)],
            "annotations": ground_truths,
        }
    )
    matching = hotcoco.COCOeval(ground_truth, ground_truth.loadRes(_to_coco_rows(detections, SCORE)), "bbox")
    matching.params.iouThrs, matching.params.maxDets = [0.5], [detections.shape[1]]
    matching.params.areaRng, matching.params.areaRngLbl = [[0.0, 1e20]], ["all"]
    matching.evaluate()
    return matching


def _count_classes(rows: Tensor) -> int:
    return max(1, int(rows[..., CLASS].max()) + 1)


def _to_coco_rows(rows: Tensor, column: int) -> np.ndarray:
    """Return the non-padding rows as (image, left, top, width, height, `column`, class)."""
    images, slots = (rows[..., CLASS] >= 0).nonzero(as_tuple=True)
    kept = rows[images, slots].double()
    return torch.column_stack(
        [images, kept[:, :2], kept[:, 2:4] - kept[:, :2], kept[:, column], kept[:, CLASS]]
    ).numpy()


class AveragePrecision(PerSampleMetric):
    """mAP50. `sample_scores` is each image's F1 at `score_threshold`, a scalar or one value per class."""

    resample_count = 100

    def __init__(self, detections: Tensor, labels: Tensor, score_threshold: float | Tensor) -> None:
        ground_truths = np.zeros((len(labels), _count_classes(labels)))
        matches: dict[int, list[np.ndarray]] = defaultdict(list)
        true_positives, predicted_counts = np.zeros((2, len(labels)))
        for entry in filter(None, match_detections(detections, labels).evalImgs):
            image, index, counted = entry["image_id"], entry["category_id"], ~np.array(entry["dtIgnore"][0], bool)
            scores, hits = np.array(entry["dtScores"])[counted], np.array(entry["dtMatches"][0])[counted] > 0
            above_threshold = scores >= (
                float(score_threshold[index]) if isinstance(score_threshold, Tensor) else score_threshold
            )
            true_positives[image] += hits[above_threshold].sum()
            predicted_counts[image] += above_threshold.sum()
            if index < ground_truths.shape[1]:
                ground_truths[image, index] = len(entry["gtIgnore"]) - sum(entry["gtIgnore"])
                matches[index].append(np.stack([scores, hits, np.full(len(scores), image)]))
        self._object_counts = torch.from_numpy(ground_truths)
        images, classes = self._object_counts.nonzero(as_tuple=True)
        self.class_membership = images, classes
        self._ranked = {index: _rank_detections(np.hstack(parts)) for index, parts in matches.items()}
        self.sample_scores = (
            2 * torch.from_numpy(true_positives) / (self._object_counts.sum(1) + torch.from_numpy(predicted_counts))
        ).nan_to_num(1.0)

    def compute_weighted(self, weights: Tensor) -> Tensor:
        ground_truths = weights @ self._object_counts
        averages = torch.zeros_like(ground_truths)
        for index, (hits, images) in self._ranked.items():
            counts = weights[:, images]
            true_positives = counts[:, hits].cumsum(1)  # precision peaks only at a true positive
            precision = (true_positives / counts.cumsum(1)[:, hits].clamp(min=1)).flip(1).cummax(1).values.flip(1)
            recall = true_positives / ground_truths[:, index, None].clamp(min=1)
            reached = torch.searchsorted(recall.contiguous(), _RECALL_THRESHOLDS.repeat(len(weights), 1))
            averages[:, index] = F.pad(precision, (0, 1)).gather(1, reached).mean(1)
        return averages.where(ground_truths > 0, math.nan)


def _rank_detections(matches: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return true-positive flags and image indices by descending score, up to the last true positive."""
    _, hits, images = matches[:, np.argsort(-matches[0], kind="stable")]
    end = len(np.trim_zeros(hits, "b"))
    return torch.from_numpy(hits[:end] > 0), torch.from_numpy(images[:end]).long()
