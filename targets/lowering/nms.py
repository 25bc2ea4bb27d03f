"""Non-maximum suppression in ONNX, from an SSD's dense outputs to its detections in one image."""

from typing import TYPE_CHECKING

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

if TYPE_CHECKING:  # these import torch, which `slimc bench` must not import
    from slimc.ir.detector import Detector
    from slimc.ir.nodes import Shape
    from slimc.ir.ops.registry import Builder

DETECTION_OUTPUTS: list[ValueInfoProto] = [
    helper.make_tensor_value_info("boxes", TensorProto.FLOAT, ["detections", 4]),
    helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["detections"]),
    helper.make_tensor_value_info("labels", TensorProto.INT64, ["detections"]),
]


def lower_nms(
    builder: Builder, detector: Detector, boxes: str, scores: str, score_shape: Shape, longest_side: int
) -> list[str]:
    """Emit NMS and return the names of boxes, scores and labels, sorted by descending score."""
    _, anchors, classes = score_shape
    count = min(detector.candidates, anchors)
    by_class = builder.emit_op(
        "Transpose", builder.emit_op("Reshape", scores, builder.emit_ints([anchors, classes])), perm=(1, 0)
    )
    foreground_scores = builder.emit_op(
        "Slice", by_class, builder.emit_ints([1]), builder.emit_ints([classes]), builder.emit_ints([0])
    )
    top_scores, anchor_indices = builder.emit_multi_output_op(
        "TopK", 2, foreground_scores, builder.emit_ints([count]), sorted=0
    )
    scores, anchor_indices = (
        builder.emit_op("Reshape", value, builder.emit_ints([-1])) for value in (top_scores, anchor_indices)
    )
    boxes = builder.emit_op(
        "Gather", builder.emit_op("Reshape", boxes, builder.emit_ints([anchors, 4])), anchor_indices
    )
    labels = builder.emit_ints(np.arange(1, classes).tolist())

    # Offset each class's boxes so that classes cannot overlap. One NMS then handles all classes and stops early.
    shifts = builder.emit_op(
        "Mul", builder.emit_op("Cast", labels, to=TensorProto.FLOAT), builder.emit_tensor(longest_side + 1.0)
    )
    offset_boxes = builder.emit_op(
        "Add",
        builder.emit_op("Reshape", boxes, builder.emit_ints([classes - 1, -1])),
        builder.emit_op("Reshape", shifts, builder.emit_ints([-1, 1])),
    )
    selected = builder.emit_op(
        "NonMaxSuppression",
        builder.emit_op("Reshape", offset_boxes, builder.emit_ints([1, -1, 4])),
        builder.emit_op("Reshape", scores, builder.emit_ints([1, 1, -1])),
        builder.emit_ints([detector.most_detections]),
        builder.emit_tensor(detector.iou_threshold),
        builder.emit_tensor(detector.score_threshold),
    )
    kept = builder.emit_op("Gather", selected, builder.emit_ints(2), axis=1)
    return [
        builder.emit_op("Gather", boxes, kept),
        builder.emit_op("Gather", scores, kept),
        builder.emit_op("Gather", labels, builder.emit_op("Div", kept, builder.emit_ints(count))),
    ]
