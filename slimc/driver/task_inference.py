"""Task inference from output shapes. The task determines the label format and how images are resized."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from slimc.data import DataSplits, LabelSpec
from slimc.errors import InputError
from slimc.evaluation.box_decoding import BoxDecoder
from slimc.evaluation.evaluator import compute_batch_size
from slimc.evaluation.tasks import Ctc, Detection, Outputs, Segmentation, Task
from slimc.evaluation.tasks.ctc import matches_alphabet_size
from slimc.ir.graph import Graph, is_feature_map
from slimc.ir.nodes import get_shape

logger = logging.getLogger(__name__)

_PROBE_SAMPLE_COUNT = 8
_MIN_BLANK_FRACTION = 0.3


class _ClassCountError(InputError):
    """The outputs match a task, but the number of names in --classes does not match the outputs."""


@dataclass(frozen=True)
class TaskCandidate:
    """A task that matches the model's output shapes. `create_task` resolves the settings that depend on the data."""

    name: str
    label_spec: LabelSpec
    class_names: list[str] | None
    create_task: Callable[[DataSplits], Task]


def find_task_candidates(
    graph: Graph, name: str | None, user_names: list[str] | None, model_names: list[str] | None, notes: list[str]
) -> list[TaskCandidate]:
    """Return the candidate for the task `name`, or every candidate that matches the outputs if `name` is None.

    `user_names` are the class names from --classes, and `model_names` those stored in the model.
    """
    factories = {
        Detection.name: _create_detection_candidate,
        Segmentation.name: _create_segmentation_candidate,
        Ctc.name: _create_ctc_candidate,
    }
    if name is not None:
        return [factories[name](graph, user_names, model_names)] if name in factories else []
    task_candidates = []
    for factory in factories.values():
        try:
            task_candidates.append(factory(graph, user_names, model_names))
        except _ClassCountError as error:
            notes.append(f"No boxes or masks were looked for. {error}")
        except InputError as error:
            logger.debug("Rejected a task candidate: %s", error)
    return task_candidates


def _create_mismatch_error(name: str, requirement: str, graph: Graph) -> InputError:
    shapes = ", ".join(str(get_shape(node)) for node in graph.outputs)
    return InputError(f"--task {name} needs {requirement}, but the outputs are {shapes}. Drop --task.")


def _resolve_class_names(
    user_names: list[str] | None, model_names: list[str] | None, classes: range
) -> list[str] | None:
    """Return one name per class index, or None if unknown. A leading background class may be omitted."""
    valid_counts = len(classes), classes.stop
    if user_names and len(user_names) not in valid_counts:
        raise _ClassCountError(
            f"--classes lists {len(user_names)} names, but the model has {len(classes)}. List them all."
        )
    names = user_names or model_names or []
    return ["background"] * (classes.stop - len(names)) + names if len(names) in valid_counts else None


def _create_detection_candidate(
    graph: Graph, user_names: list[str] | None, model_names: list[str] | None
) -> TaskCandidate:
    decoding = BoxDecoder.from_shapes(graph)
    if decoding is None or not is_feature_map(graph.inputs[0]):
        raise _create_mismatch_error(
            Detection.name, "an image, and (N,4+C,A), (N,A,5+C), or (N,A,4) with (N,A,C)", graph
        )
    if graph.signature.detector is None:
        decoding = decoding.refine_from_outputs(graph, len(user_names or model_names or ()))
    task, classes = Detection(decoding), decoding.classes
    return TaskCandidate(
        task.name, LabelSpec("boxes", classes), _resolve_class_names(user_names, model_names, classes), lambda _: task
    )


def _create_segmentation_candidate(
    graph: Graph, user_names: list[str] | None, model_names: list[str] | None
) -> TaskCandidate:
    if (index := Segmentation.find_main_output(graph)) is None:
        raise _create_mismatch_error(Segmentation.name, "an image, and a map of scores (N,C,H,W)", graph)
    channels = get_shape(graph.outputs[index])[1]
    names = _resolve_class_names(user_names, model_names, range(channels) if channels > 1 else range(1, 2))
    label_spec = LabelSpec("masks", range(max(2, channels)))
    return TaskCandidate(
        Segmentation.name,
        label_spec,
        names,
        lambda data: Segmentation.from_outputs(graph, _compute_sample_outputs(graph, data)),
    )


def _create_ctc_candidate(graph: Graph, user_names: list[str] | None, model_names: list[str] | None) -> TaskCandidate:
    if (axis_sizes := Ctc.get_score_dimensions(graph)) is None:
        raise _create_mismatch_error(Ctc.name, "scores for each step, as (N,T,C), (N,C,T) or (T,N,C)", graph)
    names = user_names or (model_names if matches_alphabet_size(axis_sizes, model_names) else None)
    return TaskCandidate(
        Ctc.name,
        LabelSpec("text"),
        names,
        lambda data: Ctc.from_outputs(graph, _compute_sample_outputs(graph, data), names),
    )


@torch.no_grad()
def _compute_sample_outputs(graph: Graph, data: DataSplits) -> Outputs:
    sample_count = min(len(data.train), compute_batch_size(graph, _PROBE_SAMPLE_COUNT, 2**19))
    return graph(*data.train.read_batch(range(sample_count)).inputs)


def is_plausible_task(candidate: TaskCandidate, graph: Graph, data: DataSplits) -> bool:
    """Return whether the outputs behave like the candidate's. Token embeddings have the shape of CTC scores."""
    if candidate.name != Ctc.name or candidate.class_names:
        return True
    scores = _compute_sample_outputs(graph, data)[0]
    # The blank, which is the first or the last class, wins many steps, and symbols win the others.
    return any(
        _MIN_BLANK_FRACTION <= (scores.argmax(axis) == blank).float().mean() < 1
        for axis, size in enumerate(get_shape(graph.outputs[0]))
        if size > 1 / _MIN_BLANK_FRACTION
        for blank in (0, size - 1)
    )


def resolve_task(candidate: TaskCandidate, data: DataSplits) -> tuple[DataSplits, Task]:
    """Create the candidate's task, and return `data` with its final class names."""
    task = candidate.create_task(data)
    if isinstance(task, Ctc):
        for texts in data.file_labels if task.alphabet else ():
            if texts is not None:
                task.encode_labels(texts)  # reject unknown symbols before training
        return replace(data, class_names=task.alphabet and list(task.alphabet)), task  # type: ignore[arg-type]
    return replace(data, class_names=candidate.class_names or data.class_names), task
