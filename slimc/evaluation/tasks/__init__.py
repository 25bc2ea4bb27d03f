"""Tasks: the decoding, metric and distillation loss for each kind of model output."""

from slimc.evaluation.tasks.base import Outputs, Task, compute_normalized_mse
from slimc.evaluation.tasks.classification import Classification, infer_task
from slimc.evaluation.tasks.ctc import Ctc
from slimc.evaluation.tasks.detection import Detection
from slimc.evaluation.tasks.segmentation import Segmentation

TASKS = tuple(kind.name for kind in (Classification, Detection, Segmentation, Ctc, Task))

__all__ = [
    "TASKS",
    "Classification",
    "Ctc",
    "Detection",
    "Outputs",
    "Segmentation",
    "Task",
    "compute_normalized_mse",
    "infer_task",
]
