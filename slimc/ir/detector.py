"""The output layout and non-maximum suppression (NMS) parameters of a detector."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor


@dataclass(frozen=True)
class Detector:
    """Describes a detector graph, which ends before NMS so that its shapes do not depend on the image content.

    yolo: the first output is (N, 4 + C, A): center, width and height in input pixels, then each class's sigmoid score.
    ssd: the outputs are boxes (N, A, 4), as corners in input pixels, and scores (N, A, C) after softmax, with the
    background as class 0. The exported models include NMS, as the original model does.

    The field names are stored in student.json.
    """

    layout: Literal["yolo", "ssd"]
    score_threshold: float  # exclusive lower bound on the score of a detection
    iou_threshold: float  # NMS removes the lower-scoring of two same-class boxes whose IoU exceeds this
    candidates: int  # number of top-scoring boxes per class that enter NMS
    most_detections: int  # maximum number of detections per image

    @property
    def applies_nms(self) -> bool:
        """Whether the original model returns detections after NMS instead of one row per anchor."""
        return self.layout == "ssd"


def split_boxes_and_scores(detector: Detector | None, outputs: Sequence[Tensor]) -> list[Tensor]:
    """Return `outputs` with boxes and scores as separate tensors.

    Box coordinates span hundreds of pixels, so in a shared tensor they would hide the relative error of the scores.
    """
    if detector is None or detector.layout != "yolo":
        return list(outputs)
    return [outputs[0][:, :4], outputs[0][:, 4:], *outputs[1:]]
