"""Validation samples and classes on which the int8 model differs from the original."""

from typing import Any

from PIL import Image

from slimc.data import DataSplits
from slimc.data.image_transform import is_image_shape
from slimc.evaluation.evaluator import EvaluationResult, Evaluator
from slimc.evaluation.tasks import Detection, Segmentation
from slimc.evaluation.tasks.base import get_class_name
from slimc.ir.nodes import Shape
from slimc.report import thumbnails

_MAX_EXAMPLES = 12


def find_worst_class(score: EvaluationResult, data: DataSplits) -> dict[str, Any] | None:
    drops = [] if score.class_drops is None else score.class_drops.nan_to_num(0.0).tolist()
    drop, index = max(((drop, index) for index, drop in enumerate(drops)), default=(0, 0))
    return {"name": get_class_name(index, data.class_names), "drop": drop} if drop > 0 else None


def list_significant_classes(score: EvaluationResult, data: DataSplits) -> list[dict[str, Any]]:
    """Return the classes whose drop is statistically significant, largest drop first."""
    if score.class_drops is None or score.class_counts is None:
        return []
    return [
        {
            "name": get_class_name(index, data.class_names),
            "drop": float(score.class_drops[index]),
            "samples": int(score.class_counts[index]),
        }
        for index in score.find_significant_classes()
    ]


def find_changed_predictions(score: EvaluationResult, evaluator: Evaluator, data: DataSplits) -> dict[str, Any] | None:
    """Return the count of changed predictions and examples of them, largest metric loss first. None without data."""
    names, labels = data.class_names, evaluator.labels
    if data.kind == "synthetic" or score.agreements is None:
        return None
    task = evaluator.metric_task
    if names is None and isinstance(task, Detection | Segmentation):  # bare indices would read as counts
        count = task.classes if isinstance(task, Segmentation) else task.decoder.classes.stop
        names = [f"(class {index})" for index in range(count)]
    changed = (score.agreements < task.min_unchanged_agreement).nonzero().flatten().tolist()
    changed.sort(key=lambda sample: float(score.sample_deltas[sample]))
    examples = [
        {
            "sample": sample,
            "label": None if labels is None else task.describe_label(labels, sample, names),
            "original": task.describe_prediction(evaluator.reference, sample, names),
            "compiled": task.describe_prediction(score.decoded_outputs, sample, names),
        }
        for sample in changed[:_MAX_EXAMPLES]
    ]
    return {"count": len(changed), "examples": examples}


def render_thumbnails(
    changed: dict[str, Any] | None, evaluator: Evaluator, data: DataSplits, score: EvaluationResult, input_shape: Shape
) -> dict[int, bytes]:
    """Return a JPEG of each example's first input, by sample index, with boxes or masks from both models."""
    if changed is None or not is_image_shape(input_shape):
        return {}
    task, prediction_sets = evaluator.metric_task, (evaluator.reference, score.decoded_outputs)

    def render_panels(sample: int) -> list[Image.Image]:
        thumbnail = thumbnails.create_thumbnail(evaluator.samples.read_batch([sample]).inputs[0][0], data.preprocessing)
        if isinstance(task, Detection):
            return [
                thumbnails.draw_boxes(thumbnail, task.get_confident_detections(predictions, sample), input_shape[3])
                for predictions in prediction_sets
            ]
        if isinstance(task, Segmentation):
            return [thumbnails.overlay_mask(thumbnail, predictions[0][sample]) for predictions in prediction_sets]
        return [thumbnail]

    return {
        example["sample"]: thumbnails.encode_jpeg_row(render_panels(example["sample"]))
        for example in changed["examples"]
    }
