"""Decodes a detector's raw outputs into per-anchor boxes and scores, and applies NMS."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import batched_nms, box_convert

from slimc.data.boxes import CLASS, COLUMN_COUNT, KIND
from slimc.errors import InputError
from slimc.ir.graph import Graph
from slimc.ir.nodes import get_shape

SCORE = KIND  # detections use the label row format, with the score in this column
ImageDetections = tuple[Tensor, Tensor, Tensor]  # an image's boxes, scores and classes
_INITIAL_NMS_FACTOR = 3  # the first NMS attempt takes this multiple of `most_detections` boxes


@dataclass(frozen=True)
class AnchorPredictions:
    boxes: Tensor  # (N, A, 4): corners in input pixels
    probabilities: Tensor  # (N, A, K): all predicted probabilities, including background or objectness
    scores: Tensor  # (N, A, C): one for each object class

    @cached_property
    def confidence(self) -> Tensor:
        return self.scores.amax(2)

    @property
    def sizes(self) -> Tensor:
        """The box's extent along each of its four coordinates."""
        return (self.boxes[..., 2:] - self.boxes[..., :2]).clamp(min=4).repeat(1, 1, 2)


@dataclass(frozen=True)
class BoxDecoder:
    """The layout of a detector's outputs, and its NMS parameters.

    `layout` is "columns" for (N, 4 + K, A) or "rows" for (N, A, 4 + K), both with box centers and sizes, or "pair" for
    corners (N, A, 4) and scores (N, A, K). The NMS defaults are the usual validation settings.
    """

    layout: Literal["columns", "rows", "pair"]
    indices: tuple[int, ...]  # into `graph.outputs`
    anchor_count: int  # A
    score_count: int  # K
    background: bool = False  # the K scores are a softmax whose class 0 is the background
    objectness: bool = False  # the first of the K scores multiplies the others
    score_threshold: float = 0.001
    iou_threshold: float = 0.7
    candidates: int = 3000
    most_detections: int = 300

    @classmethod
    def from_shapes(cls, graph: Graph) -> BoxDecoder | None:
        """Infer a decoder from `graph.signature` and the output shapes, or return None if no layout matches."""
        sizes, detector = [get_shape(node) for node in graph.outputs], graph.signature.detector
        tables = [index for index, size in enumerate(sizes) if len(size) == 3 and size[0] == 1]
        pairs = [(b, s) for b in tables for s in tables if b != s and sizes[b][1:] == (sizes[s][1], 4)]
        if pairs and (detector is None or detector.layout == "ssd"):
            _, count, width = sizes[pairs[0][1]]
            pair = cls("pair", pairs[0], count, width, background=True)
            if detector is None:
                return pair
            names = "score_threshold", "iou_threshold", "candidates", "most_detections"
            return replace(pair, **{name: getattr(detector, name) for name in names})
        if 0 not in tables or min(sizes[0][1:]) < 5:
            return None
        _, first, second = sizes[0]
        if detector is not None or first < second:
            return cls("columns", (0,), second, first - 4)
        return cls("rows", (0,), first, second - 4, objectness=second > 5)

    @torch.no_grad()
    def refine_from_outputs(self, graph: Graph, class_count: int | None) -> BoxDecoder:
        """Validate the outputs for a random input, then infer `background`, or `objectness` from `class_count`."""
        generator = torch.Generator().manual_seed(0)
        predictions = self.decode_anchors(
            graph(*(torch.rand(size, generator=generator) for size in graph.signature.input_shapes))
        )
        if (
            predictions.probabilities.min() < 0
            or predictions.probabilities.max() > 1 + 1e-5
            or predictions.boxes.abs().max() <= 2
        ):
            raise InputError(
                "The outputs are shaped like a detector's, but are not boxes in input pixels with scores from 0 to 1. "
                "Decode them in the model's `forward`, or give --task regression."
            )
        if self.layout == "pair":
            return replace(
                self,
                background=self.score_count > 1 and bool((predictions.probabilities.sum(2) - 1).abs().max() < 1e-3),
            )
        if class_count in (self.score_count, self.score_count - 1):
            return replace(self, objectness=class_count != self.score_count)
        return self

    @property
    def classes(self) -> range:
        """The indices of the object classes."""
        return range(self.background, self.score_count - self.objectness)

    def decode_anchors(self, outputs: Sequence[Tensor]) -> AnchorPredictions:
        first, last = outputs[self.indices[0]].float(), outputs[self.indices[-1]].float()
        if self.layout == "pair":
            boxes, probabilities = (
                first.reshape(-1, self.anchor_count, 4),
                last.reshape(-1, self.anchor_count, self.score_count),
            )
        else:
            by_columns = self.layout == "columns"
            table = first.reshape(-1, 4 + self.score_count, self.anchor_count).mT if by_columns else first
            table = table.reshape(-1, self.anchor_count, 4 + self.score_count)
            boxes, probabilities = box_convert(table[..., :4], "cxcywh", "xyxy"), table[..., 4:]
        scores = (
            probabilities[..., 1:] * probabilities[..., :1]
            if self.objectness
            else probabilities[..., int(self.background) :]
        )
        return AnchorPredictions(boxes, probabilities, scores)

    def to_output_layout(self, box_values: Tensor, probability_values: Tensor) -> list[Tensor]:
        """Arrange per-anchor `box_values` and `probability_values` in the layout of the model's outputs."""
        if self.layout == "pair":
            return [box_values, probability_values]
        table = torch.cat([box_values, probability_values], 2)
        return [table.mT if self.layout == "columns" else table]

    def decode_detections(self, outputs: Sequence[Tensor]) -> Tensor:
        predictions = self.decode_anchors([output.detach().cpu() for output in outputs])
        return self.as_rows(
            [self._apply_nms(*image) for image in zip(predictions.boxes, predictions.scores, strict=True)]
        )

    def _apply_nms(self, boxes: Tensor, scores: Tensor) -> ImageDetections:
        scores, anchors = scores.T.nan_to_num(0.0).topk(min(self.candidates, self.anchor_count), sorted=False)
        classes, ranks = (scores > self.score_threshold).nonzero(as_tuple=True)
        scores, order = scores[classes, ranks].sort(descending=True, stable=True)
        boxes, classes = boxes[anchors[classes, ranks][order]].nan_to_num(0.0), classes[order]
        # Only higher-scoring boxes suppress a box, so stop early if enough of the top boxes remain.
        for end in (_INITIAL_NMS_FACTOR * self.most_detections, len(order)):
            kept = batched_nms(boxes[:end], scores[:end], classes[:end], self.iou_threshold)
            if len(kept) >= self.most_detections or end >= len(order):
                break
        return boxes[kept], scores[kept], classes[kept] + self.classes.start

    def as_rows(self, images: Sequence[ImageDetections]) -> Tensor:
        """Return (N, most_detections, 6) rows, padded with class -1. Boxes with zero area are dropped."""
        padded = []
        for boxes, scores, classes in images:
            rows = torch.column_stack([torch.as_tensor(part).float() for part in (boxes, classes, scores)])
            rows = rows.reshape(-1, COLUMN_COUNT)[: self.most_detections]
            rows = rows[(rows[:, 2:4] > rows[:, :2]).all(1)]
            padded.append(F.pad(rows, (0, 0, 0, self.most_detections - len(rows))))
            padded[-1][len(rows) :, CLASS] = -1
        return torch.stack(padded)
