"""`Term`, the extension point of the training loop, and the built-in losses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from slimc.evaluation.tasks import Outputs, Task, compute_normalized_mse
from slimc.evaluation.tasks.base import to_user_outputs
from slimc.ir.graph import Graph
from slimc.ir.subgraph import find_pooled_feature_map
from slimc.train.teacher import DistillationBatch

_POSITIONS_WEIGHT = 0.3


@dataclass(frozen=True)
class Step:
    task: Task
    lesson: DistillationBatch
    outputs: Outputs  # the student's
    taps: dict[Node, Tensor]  # the student's activations at the nodes that `Term.attach` returned
    progress: float  # from 0 to 1


class Term(nn.Module):
    """A loss term or callback. Its parameters, if any, are trained with the student's.

    The class name is the term's key in `losses` in training.jsonl and report.json.
    """

    needs_teacher = False
    teacher_features: tuple[str, ...] = ()  # names of the teacher's nodes, for `step.lesson.features`
    stops = False  # set it to end the run before the next step

    def attach(self, student: Graph) -> Sequence[Node]:
        """Called with the graph to be trained. Returns the nodes whose values the term needs in `step.taps`."""
        return ()

    def prepare(self, steps: Sequence[Step]) -> None:
        """Called before training with a few batches, to initialize parameters."""

    def forward(self, step: Step) -> Tensor | None:
        return None

    def after_update(self, progress: float) -> None:
        """Called after each optimizer step."""

    def after_epoch(self) -> dict[str, Any]:
        """Called after each epoch and after the last step. Returns extra fields for the epoch's log entry."""
        return {}

    def finish(self) -> None:
        """Called once training has ended."""


type Weight = float | Callable[[float], float]  # a constant, or a function of progress


def resolve_weight(weight: Weight, progress: float) -> float:
    return weight(progress) if callable(weight) else weight


LOSSES: dict[str, type[Loss]] = {}


class Loss(Term):
    """A user's loss. A subclass with a `name` can be given a weight in the `losses` of a pass that trains."""

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            LOSSES[cls.name] = cls

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    def value(self, step: Step) -> Tensor:
        raise TypeError(f"{type(self).__name__} must define value(step)")

    def forward(self, step: Step) -> Tensor:
        return self.weight * self.value(step)


class LabelLoss(Term):
    def __init__(self, weight: Weight = 1.0) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, step: Step) -> Tensor | None:
        if step.lesson.labels is None:
            return None
        return resolve_weight(self.weight, step.progress) * step.task.compute_label_loss(
            step.outputs, step.lesson.labels
        )


class UserLoss(LabelLoss):
    """Applies `Plan.loss` to unlabeled data, with the teacher's outputs as the target."""

    needs_teacher = True

    def forward(self, step: Step) -> Tensor:
        assert step.task.user_loss is not None
        loss = step.task.user_loss(to_user_outputs(step.outputs), to_user_outputs(step.lesson.outputs)).mean()
        return resolve_weight(self.weight, step.progress) * loss


class SoftLoss(Term):
    """KL divergence from the teacher at `temperature`, times its square; normalized MSE for regression outputs."""

    needs_teacher = True

    def __init__(self, weight: Weight = 1.0, temperature: float = 4.0) -> None:
        super().__init__()
        self.weight, self.temperature = weight, temperature

    def forward(self, step: Step) -> Tensor:
        loss = step.task.compute_soft_loss(step.outputs, step.lesson.outputs, self.temperature)
        return resolve_weight(self.weight, step.progress) * loss


class Projection(nn.Module):
    """A linear map from student channels to teacher channels, initialized by ridge regression on `pairs`."""

    def __init__(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        student, teacher = (
            torch.cat(side) for side in zip(*(self.flatten_to_rows(*pair) for pair in pairs), strict=True)
        )
        centered = student - student.mean(0)
        moments = centered.T @ centered
        ridge = moments.diagonal().mean().clamp(min=1e-12) * max(1e-3, 0.3 * len(moments) / len(student))
        moments.diagonal().add_(ridge)
        weight = (torch.linalg.solve(moments, centered.T) @ teacher).T
        self.weight = nn.Parameter(weight.contiguous())
        self.bias = nn.Parameter(teacher.mean(0) - weight @ student.mean(0))

    @staticmethod
    def flatten_to_rows(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
        """Return both tensors as (positions, channels).

        4-D maps are pooled to the smaller size; other tensors have their channels on the last axis.
        """
        if student.dim() == 4:
            size = min(student.shape[2], teacher.shape[2]), min(student.shape[3], teacher.shape[3])
            pooled = (x if x.shape[2:] == size else F.adaptive_avg_pool2d(x, size) for x in (student, teacher))
            student, teacher = (x.movedim(1, -1) for x in pooled)
        return student.flatten(0, -2).float(), teacher.flatten(0, -2).float()

    def forward(self, student: Tensor, teacher: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the projection's MSE divided by the variance of `teacher`, with optional per-row `weights`."""
        dtype = student.dtype
        student, teacher = self.flatten_to_rows(student, teacher)
        projected = F.linear(*(x.to(dtype) for x in (student, self.weight, self.bias)))
        if weights is None:
            return compute_normalized_mse(projected, teacher)
        errors = (projected.float() - teacher).square().mean(1) / teacher.var(correction=0).clamp(min=1e-8)
        return errors @ weights / weights.sum()


class LastMapLoss(Term):
    """Matches the last feature map, which carries more information than the logits."""

    needs_teacher = True

    def __init__(self, weight: Weight = 1.0) -> None:
        super().__init__()
        self.weight = weight
        self.projection: Projection | None = None

    def attach(self, student: Graph) -> Sequence[Node]:
        self._taps = list(filter(None, [find_pooled_feature_map(student)]))
        return self._taps

    def prepare(self, steps: Sequence[Step]) -> None:
        maps = [(step.taps[tap], step.lesson.last_map) for step in steps for tap in self._taps]
        pairs = [(student, teacher) for student, teacher in maps if teacher is not None]
        self.projection = Projection(pairs) if pairs else None

    def forward(self, step: Step) -> Tensor | None:
        if self.projection is None:
            return None
        assert step.lesson.last_map is not None
        maps = step.taps[self._taps[0]], step.lesson.last_map
        # A cropped cache entry is approximate at each position, but its spatial mean is accurate.
        loss = self.projection(*(x.mean((2, 3)) for x in maps)) + _POSITIONS_WEIGHT * self.projection(*maps)
        return resolve_weight(self.weight, step.progress) * loss
