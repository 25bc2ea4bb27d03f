"""Distillation losses on intermediate feature maps and on per-position class scores."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.fx import Node

from slimc.errors import InputError
from slimc.evaluation.head_maps import downsample_feature_map
from slimc.evaluation.tasks import Classification, Task
from slimc.ir.graph import Graph
from slimc.ir.nodes import get_qualified_name, get_shape
from slimc.train.losses import Projection, SoftLoss, Step, Term, Weight, resolve_weight
from slimc.train.teacher import Teacher


def _find_output_node(graph: Graph, name: str, role: str) -> Node:
    """Return the last node of the layer or block `name`. `role` is "student" or "teacher", for the error message."""
    block_nodes = [
        node
        for node in graph.nodes[:-1]
        if node.op != "get_attr" and f"{get_qualified_name(node)}.".startswith(f"{name}.")
    ]
    if not block_nodes:
        raise InputError(
            f"features names '{name}', which the {role} does not have. Name a convolution, a linear layer or a "
            "block, not a BatchNorm; `slimc inspect` lists them."
        )
    return block_nodes[-1]


class FeatureLoss(Term):
    """Matches the activations named in `pairs`, after a learned channel projection and pooling to the smaller size."""

    needs_teacher = True

    def __init__(self, pairs: Mapping[str, str], teacher: Graph, weight: Weight = 1.0) -> None:
        super().__init__()
        self.weight, self._pairs = weight, pairs
        self._teacher_nodes = [_find_output_node(teacher, name, "teacher") for name in pairs.values()]
        self.teacher_features = tuple(node.name for node in self._teacher_nodes)

    def attach(self, student: Graph) -> Sequence[Node]:
        self._taps = [_find_output_node(student, name, "student") for name in self._pairs]
        for (name, teacher_name), tap, teacher_node in zip(
            self._pairs.items(), self._taps, self._teacher_nodes, strict=True
        ):
            student_shape, teacher_shape = get_shape(tap), get_shape(teacher_node)
            if not len(student_shape) == len(teacher_shape) == 4 and student_shape[:-1] != teacher_shape[:-1]:
                raise InputError(
                    f"The student's {name} has shape {student_shape} and the teacher's {teacher_name} has "
                    f"{teacher_shape}, which cannot be aligned. Pair two feature maps, or two values that differ "
                    "only in their last axis."
                )
        return self._taps

    def _get_feature_pairs(self, step: Step) -> list[tuple[Tensor, Tensor]]:
        pairs = zip(self._taps, self.teacher_features, strict=True)
        return [(step.taps[tap], step.lesson.features[name]) for tap, name in pairs]

    def prepare(self, steps: Sequence[Step]) -> None:
        self.projections = nn.ModuleList(
            Projection(pairs) for pairs in zip(*map(self._get_feature_pairs, steps), strict=True)
        )

    def forward(self, step: Step) -> Tensor:
        errors = [project(*pair) for project, pair in zip(self.projections, self._get_feature_pairs(step), strict=True)]
        return resolve_weight(self.weight, step.progress) * torch.stack(errors).mean()


class HeadMapsLoss(Term):
    """Matches the input feature maps of detection or segmentation heads, with the task's position weights."""

    needs_teacher = True

    def __init__(self, teacher: Teacher, task: Task, weight: Weight = 1.0) -> None:
        super().__init__()
        self.weight, self._task = weight, task
        self._teacher_indices = [teacher.head_maps.index(node) for node in task.find_head_maps(teacher.graph)]
        self._image_size = get_shape(teacher.graph.inputs[0])[2:]

    def attach(self, student: Graph) -> Sequence[Node]:
        student_maps = self._task.find_head_maps(student)
        # Heads cannot be paired if the teacher has a different number of them.
        pairs = (
            zip(student_maps, self._teacher_indices, strict=True)
            if len(student_maps) == len(self._teacher_indices)
            else ()
        )
        self._pairs = list(dict.fromkeys(pairs))
        return list(dict.fromkeys(tap for tap, _ in self._pairs))

    def _get_feature_pairs(self, step: Step) -> list[tuple[Tensor, Tensor]]:
        return [(downsample_feature_map(step.taps[tap]), step.lesson.head_maps[index]) for tap, index in self._pairs]

    def prepare(self, steps: Sequence[Step]) -> None:
        self.projections = nn.ModuleList(
            Projection(pairs) for pairs in zip(*map(self._get_feature_pairs, steps), strict=True)
        )

    def forward(self, step: Step) -> Tensor | None:
        if not (values := self._get_feature_pairs(step)):
            return None
        sizes = [tuple(map(min, student.shape[2:], teacher.shape[2:], strict=True)) for student, teacher in values]
        weights = self._task.compute_position_weights(step.lesson.outputs, sizes, self._image_size)
        errors = [project(*pair, rows) for project, pair, rows in zip(self.projections, values, weights, strict=True)]
        return resolve_weight(self.weight, step.progress) * self._task.head_maps_weight * torch.stack(errors).mean()


class HeadsLoss(SoftLoss):
    """Per-position KL divergence for the outputs in `class_axes`, and normalized MSE for the other outputs."""

    def __init__(self, class_axes: Mapping[int, int], weight: Weight = 1.0, temperature: float = 4.0) -> None:
        super().__init__(weight, temperature)
        self._class_axes = class_axes  # output index -> class axis

    def forward(self, step: Step) -> Tensor:
        losses = []
        for index, pair in enumerate(zip(step.outputs, step.lesson.outputs, strict=True)):
            axis = self._class_axes.get(index)
            student, teacher = ([x if axis is None else x.movedim(axis, -1).flatten(0, -2)] for x in pair)
            losses.append(
                (Task() if axis is None else Classification()).compute_soft_loss(student, teacher, self.temperature)
            )
        return resolve_weight(self.weight, step.progress) * torch.stack(losses).sum()
