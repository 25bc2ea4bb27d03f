"""Load and capture the model and the teacher."""

import inspect
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slimc.data import find_common_image_size, infer_tensor_shapes
from slimc.errors import InputError
from slimc.evaluation.tasks import infer_task
from slimc.frontend.capture import capture_model
from slimc.frontend.loading import load_model
from slimc.frontend.model_metadata import LoadedModel, describe_model
from slimc.frontend.size_limit import check_weight_count
from slimc.ir.graph import Graph
from slimc.ir.nodes import Shape, get_shape
from slimc.plan import Plan

_DEFAULT_IMAGE_SIZE = 224


@dataclass(frozen=True)
class CapturedModel:
    """A model's graph, and the metadata that was loaded with it."""

    graph: Graph
    loaded: LoadedModel
    shape_origin: str  # where the input shape came from

    def format_description(self) -> str:
        shapes = " and ".join(",".join(map(str, size)) for size in self.graph.signature.input_shapes)
        return f"Input shape {shapes} ({self.shape_origin}); {self.graph.parameter_count:,} parameters"


def load_and_capture_model(model: nn.Module | str | Path, plan: Plan, limit_size: bool = True) -> CapturedModel:
    if isinstance(model, torch.export.ExportedProgram):
        examples = plan.example_inputs if plan.example_inputs is not None else model.example_inputs[0]
        model, plan = model.module(), replace(plan, example_inputs=examples)
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError("The model is TorchScript, which cannot be captured. Pass the module that it was made from.")
    if isinstance(model, str | Path):
        loaded = load_model(
            model, arch=plan.arch, trust_code=plan.trust_code, weights_key=plan.weights_key, limit_size=limit_size
        )
    elif isinstance(model, nn.Module):
        if limit_size:
            check_weight_count(model)
        loaded = describe_model(model)
    else:
        raise InputError(f"The model is a {type(model).__name__}. Pass a torch.nn.Module, a file or a pretrained name.")
    shapes, origin = _resolve_input_shapes(loaded, plan)
    graph = capture_model(loaded.module, shapes)
    if not graph.parameter_count:
        raise InputError("The model uses no weights, so there is nothing to compress. Pass the trained network.")
    return CapturedModel(graph, loaded, origin)


def load_and_capture_teacher(student: CapturedModel, plan: Plan, notes: list[str]) -> Graph:
    """Load `plan.teacher`, capture it with the student's input shapes, and check that their outputs match."""
    shapes = student.graph.signature.input_shapes
    try:
        teacher = load_and_capture_model(
            plan.teacher,
            replace(plan, arch=plan.teacher_arch, weights_key=None, example_inputs=shapes),
            limit_size=False,  # the teacher is never exported
        )
    except InputError as error:
        raise InputError(f"The teacher cannot be used. {str(error).replace('--arch', '--teacher-arch')}") from error
    student_shapes, teacher_shapes = (
        [get_shape(node) for node in captured.graph.outputs] for captured in (student, teacher)
    )
    if student_shapes != teacher_shapes:
        raise InputError(
            f"The teacher's outputs have shapes {teacher_shapes} and the model's {student_shapes}. "
            "Give a teacher for the same task."
        )
    if infer_task(teacher.graph, plan.task, None) != infer_task(student.graph, plan.task, None):
        raise InputError("Only one of the teacher and the model ends in a softmax or sigmoid. End both the same way.")
    teacher_preprocessing = teacher.loaded.preprocessing
    if teacher_preprocessing is not None and student.loaded.preprocessing not in (None, teacher_preprocessing):
        notes.append("The teacher's preprocessing differs from the model's, but it receives the same inputs.")
    return teacher.graph


def _resolve_input_shapes(loaded: LoadedModel, plan: Plan) -> tuple[list[Shape], str]:
    """Return the input shapes, and their origin for the report."""
    examples = plan.example_inputs
    if examples is not None:
        is_sequence = isinstance(examples, list | tuple) and not all(isinstance(size, int) for size in examples)
        return [_get_example_shape(x) for x in (examples if is_sequence else [examples])], "as given"
    if shapes := infer_tensor_shapes(plan.data, _count_inputs(loaded.module)):  # tensors are never resized
        return shapes, "from the data"
    if loaded.input_shapes:
        return list(loaded.input_shapes), "from the model"
    size = find_common_image_size(plan.data)
    height, width = size or (_DEFAULT_IMAGE_SIZE, _DEFAULT_IMAGE_SIZE)
    return [(1, loaded.input_channels or 3, height, width)], "from the images" if size else "by default"


def _get_example_shape(example: Any) -> Shape:
    if "float" not in str(getattr(example, "dtype", float)):
        raise InputError(
            f"An example input is {example.dtype}, but slimc compiles models that take floats. Compile the part of "
            "the model after the conversion; uint8_input then gives a file that takes pixels."
        )
    try:
        return tuple(map(int, getattr(example, "shape", example)))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"example_inputs must be a tensor or a shape, or a tuple with one for each input, got {example!r}."
        ) from error


def _count_inputs(module: nn.Module) -> int:
    parameters = inspect.signature(module.forward).parameters.values()
    return max(1, sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters))
