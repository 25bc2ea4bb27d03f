"""Open the data, infer the task and check the baseline accuracy, before any training starts."""

import logging
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

import torch

from slimc.data import DataSplits, Preprocessing, infer_tensor_shapes, open_data
from slimc.data.image_transform import is_image_shape
from slimc.data.masks import MaskFormatError
from slimc.driver.model_setup import CapturedModel, load_and_capture_teacher
from slimc.driver.task_inference import TaskCandidate, find_task_candidates, is_plausible_task, resolve_task
from slimc.errors import InputError
from slimc.evaluation.evaluator import Evaluator
from slimc.evaluation.tasks import TASKS, Classification, Ctc, Detection, Segmentation, Task, infer_task
from slimc.frontend.model_metadata import LoadedModel
from slimc.ir.graph import Graph
from slimc.ir.nodes import get_shape
from slimc.plan import Plan
from slimc.utils.text import format_truncated_list

logger = logging.getLogger(__name__)

_MIN_BASELINE_SAMPLES = 10  # with fewer samples, an accurate model can score at chance level
_MIN_AGREEMENT_UNUSED_NOTE = "--min-agreement was not used, since it applies only to real data without labels."
_EXPECTED_LABELS = {
    Classification.name: "A classifier's labels must be one integer for each sample.",
    Detection.name: "A detector's labels must be dicts with 'boxes' and 'labels'.",
    Segmentation.name: "A segmenter's labels must be masks of class indices.",
    Ctc.name: "An OCR model's labels must be text, or padded rows of output indices.",
}


def load_data_and_task(captured: CapturedModel, plan: Plan, notes: list[str]) -> tuple[DataSplits, Task]:
    """Open `plan.data`, infer the task, and check that it can use the labels. Appends warnings to `notes`."""
    graph, class_count = captured.graph, _count_classes(captured.graph)
    if plan.task not in (None, *TASKS):
        raise InputError(f"Unknown task '{plan.task}'. Use one of: {', '.join(TASKS)}.")
    if plan.task == Classification.name and not isinstance(
        infer_task(graph, None, torch.zeros(1).long()), Classification
    ):
        raise InputError(
            f"Classification needs one row of scores a sample, but the first output is {get_shape(graph.outputs[0])}. "
            "Drop --task."
        )
    data, task = _open_data_for_task(captured, plan, notes)
    logger.debug(
        "Task %s; %s data, %d training and %d validation samples", task.name, data.kind, len(data.train), len(data.val)
    )
    task, labels = replace(task, user_loss=plan.loss, user_metric=plan.metric), data.val.read_batch([0]).labels
    if plan.metric is not None and graph.signature.detector and graph.signature.detector.layout == "ssd":
        raise InputError("An SSD's file returns detections, not the outputs that a metric is given. Drop `metric`.")
    if data.label_error:
        _reject_unusable_labels(data.label_error, type(task) is not Task, plan, notes)
    if labels is not None and not task.can_evaluate_on(labels):
        if task.can_train_on(labels):
            notes.append(f"The labels are only trained on: {task.name} is scored against the original's outputs.")
            data = replace(data.drop_labels(), train=data.train)
        else:
            reason = _EXPECTED_LABELS.get(task.name, "Regression is scored against the original's outputs.")
            _reject_unusable_labels(reason, type(task) is not Task, plan, notes)
            data = data.drop_labels()
    if type(task) not in (Task, Classification):
        if data.kind != "unlabelled" and plan.min_agreement is not None:
            notes.append(_MIN_AGREEMENT_UNUSED_NOTE)
        return data, task
    if not isinstance(task, Classification):
        return replace(data, class_names=list(plan.class_names) if plan.class_names else None), task

    if plan.class_names and len(plan.class_names) != class_count:
        raise InputError(
            f"--classes lists {len(plan.class_names)} names, but the model has {class_count}. List them all."
        )
    if data.class_names and labels is not None and len(data.class_names) != class_count:
        reason = (
            f"The data has {len(data.class_names)} classes ({format_truncated_list(data.class_names)}) and the model "
            f"{class_count}. Remove what is not a class, or list all of the model's classes in order with --classes."
        )
        _reject_unusable_labels(reason, True, plan, notes)
        data = data.drop_labels()
    names = next(
        (names for names in (data.class_names, captured.loaded.class_names) if len(names or ()) == class_count), None
    )
    if data.kind == "unlabelled":
        if plan.task is None and names is None:
            notes.append("The output is treated as class scores. If it is anything else, give --task regression.")
    elif plan.min_agreement is not None:
        notes.append(_MIN_AGREEMENT_UNUSED_NOTE)
    return replace(data, class_names=names), task


def _reject_unusable_labels(reason: str, task_has_labels: bool, plan: Plan, notes: list[str]) -> None:
    """Raise InputError, unless `plan` asks for a comparison with the original or the task has no use for labels."""
    if task_has_labels and plan.min_agreement is None and plan.task != Task.name:
        raise InputError(
            f"The labels cannot be used. {reason} To compare with the original's outputs instead, give "
            "--min-agreement, or --task regression for outputs such as embeddings."
        )
    notes.append(f"The labels are not used. {reason}")


def _open_data_for_task(captured: CapturedModel, plan: Plan, notes: list[str]) -> tuple[DataSplits, Task]:
    """Open the data for `plan.task`, else for a known detector, else for the task whose labels the data has."""
    graph, user_names = captured.graph, None if plan.class_names is None else list(plan.class_names)
    name = plan.task or (Detection.name if graph.signature.detector else None)
    # The blank index cannot be inferred from an untrained student, so probe the teacher.
    probe_graph = (
        load_and_capture_teacher(captured, plan, []) if name == Ctc.name and plan.teacher is not None else graph
    )
    task_candidates = find_task_candidates(probe_graph, name, user_names, captured.loaded.class_names, notes)
    for candidate in task_candidates:
        if name is not None or (_is_data_on_disk(plan) and (candidate.class_names or candidate.name != Ctc.name)):
            try:
                data = _open_uncropped_data(captured, plan, candidate)
            except MaskFormatError as error:  # denoising and depth targets use the same directory layout as masks
                if name is not None or (plan.min_agreement is None and not _has_image_output(graph)):
                    raise
                notes.append(f"The masks are not used. {error}")
                continue
            if name is not None or data.kind == "labelled" or data.label_error:
                return resolve_task(candidate, data)
    data = _open_default_data(captured, plan)
    labels = data.val.read_batch([0]).labels
    task = infer_task(graph, plan.task, labels)
    for candidate in task_candidates if type(task) is Task and plan.metric is None else ():
        if candidate.name == Segmentation.name and _is_mask_tensor(labels, captured, plan):
            return resolve_task(candidate, data)
        if candidate.name == Detection.name and data.label_error:
            _reject_unusable_labels(data.label_error, True, plan, notes)
            data = replace(data, label_error=None)
    if type(task) is Task and plan.metric is None and plan.task is None:
        task_candidates = [candidate for candidate in task_candidates if is_plausible_task(candidate, graph, data)]
    if task_candidates and type(task) is Task and plan.metric is None:
        options = " or ".join(f"--task {candidate.name}" for candidate in task_candidates)
        notes.append(
            f"The model is evaluated by its error against the original's outputs. Use {options} if it applies."
        )
    return data, task


def _has_image_output(graph: Graph) -> bool:
    """Return whether an output could be an image or a depth map, rather than the scores of a segmenter."""
    return any(is_image_shape(get_shape(node)) for node in graph.outputs)


def _is_mask_tensor(labels: torch.Tensor | None, captured: CapturedModel, plan: Plan) -> bool:
    """Return whether `labels` are integer maps that accompany float tensor inputs, and so need no resizing."""
    is_map = labels is not None and labels.dim() == 3 and not labels.is_floating_point()
    return is_map and infer_tensor_shapes(plan.data, len(captured.graph.inputs)) is not None


def _is_data_on_disk(plan: Plan) -> bool:
    return all(isinstance(part, str | Path) for part in (plan.data if isinstance(plan.data, tuple) else [plan.data]))


def _open_uncropped_data(captured: CapturedModel, plan: Plan, candidate: TaskCandidate) -> DataSplits:
    """Open the data for a task that uses the whole image: crop only if `plan.preprocessing` requests it."""
    user_preprocessing = _get_user_preprocessing(captured.loaded, plan)
    preprocessing, overrides = (
        user_preprocessing or captured.loaded.preprocessing or Preprocessing(),
        plan.preprocessing or {},
    )
    crop_requested = (
        bool({"resize", "crop_fraction"} & set(overrides))
        if isinstance(overrides, dict)
        else overrides.crop_fraction < 1
    )
    if preprocessing.resize == "crop" and not crop_requested:
        preprocessing = replace(preprocessing, resize="stretch", crop_fraction=1.0)
    data = open_data(
        plan.data,
        input_shapes=captured.graph.signature.input_shapes,
        preprocessing=preprocessing,
        class_names=candidate.class_names,
        seed=plan.seed,
        label_spec=candidate.label_spec,
    )
    return replace(data, preprocessing=data.preprocessing or (user_preprocessing and preprocessing))


def _open_default_data(captured: CapturedModel, plan: Plan) -> DataSplits:
    user_preprocessing = _get_user_preprocessing(captured.loaded, plan)
    open_with = partial(
        open_data,
        plan.data,
        input_shapes=captured.graph.signature.input_shapes,
        preprocessing=user_preprocessing or captured.loaded.preprocessing,
        seed=plan.seed,
        regression=plan.task == Task.name,
    )
    data, model_names = open_with(class_names=plan.class_names), captured.loaded.class_names or []
    if (
        _is_data_on_disk(plan)
        and not plan.class_names
        and data.class_names
        and data.class_names != model_names
        and {*data.class_names} <= {*model_names}
    ):
        data = open_with(class_names=model_names)  # prefer the model's class order to alphabetical order
    # The preprocessing of float tensors is known only if the plan specifies it.
    return replace(data, preprocessing=data.preprocessing or user_preprocessing)


def _get_user_preprocessing(loaded: LoadedModel, plan: Plan) -> Preprocessing | None:
    if not plan.preprocessing:
        return None
    if isinstance(plan.preprocessing, Preprocessing):
        return plan.preprocessing
    field_names = [field.name for field in fields(Preprocessing)]
    if not isinstance(plan.preprocessing, dict) or not set(plan.preprocessing) <= set(field_names):
        raise InputError(
            f"preprocessing must be a slimc.Preprocessing, or a dict with some of: {', '.join(field_names)}."
        )
    return replace(loaded.preprocessing or Preprocessing(), **plan.preprocessing)


def _count_classes(graph: Graph) -> int:
    return max((2, *get_shape(graph.outputs[0])[1:2]))


def check_baseline_accuracy(evaluator: Evaluator, graph: Graph, role: str = "original model") -> None:
    """Raise InputError if the evaluator's reference model performs at chance level. `role` names it in the message."""
    if len(evaluator.samples) < _MIN_BASELINE_SAMPLES:
        return
    if (
        chance_description := evaluator.metric_task.describe_chance_level(evaluator.reference, evaluator.labels)
    ) is None:
        return
    advice = (
        "Check the preprocessing (--mean, --std, --pixel-scale, --bgr"
        + ", --resize" * evaluator.task.dense_prediction
        + ")"
    )
    if evaluator.labels is None:
        raise InputError(f"The {role} was run on the validation images and {chance_description}. {advice}.")
    unit = f" {evaluator.metric}" if evaluator.task.dense_prediction else "%"
    raise InputError(
        f"The {role} scores {evaluator.original.accuracy:.1f}{unit} on the validation data, {chance_description}. "
        f"{advice} and that the labels are in the model's order (--classes)."
    )
