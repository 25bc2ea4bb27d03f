"""Training callbacks: terms that monitor or constrain a run and add no loss."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from slimc.evaluation.evaluator import EvaluationResult
from slimc.evaluation.tasks import Classification, Outputs
from slimc.ir.graph import Graph
from slimc.ir.nodes import get_module
from slimc.ir.ops.layers import WEIGHTED_LAYERS
from slimc.train.batchnorm_sparsity import compute_scale_statistics
from slimc.train.loop import DivergenceError
from slimc.train.losses import Step, Term

_MAX_CONSECUTIVE_FAILURES = 8  # batches
_DIVERGENCE_FACTOR = 3.0  # multiple of the initial loss, or of the loss of all-zero outputs if that is higher
_MAX_CLASS_FRACTION = 0.75  # skip the collapse check for a batch with a larger fraction in one class


class CollapseGuard(Term):
    """Raises `DivergenceError` if the loss diverges or the student collapses to one class."""

    def prepare(self, steps: Sequence[Step]) -> None:
        zero_outputs = [torch.zeros_like(output) for output in steps[0].outputs]
        self._max_loss = _DIVERGENCE_FACTOR * max(
            _compute_task_loss(steps[0], zero_outputs), *(_compute_task_loss(step, step.outputs) for step in steps)
        )
        # A heavily pruned student can start out predicting one class, which training corrects.
        self._predicted_multiple_classes = any(_predicts_one_class(step) is False for step in steps)
        self._high_loss_count = self._collapsed_count = 0

    def forward(self, step: Step) -> None:
        # The checks read values on the host, which would stall a GPU between the forward and the backward pass.
        self._step = replace(step, outputs=[output.detach() for output in step.outputs], taps={})

    def after_update(self, progress: float) -> None:
        step = self._step
        del self._step
        self._high_loss_count = (
            self._high_loss_count + 1 if _compute_task_loss(step, step.outputs) > self._max_loss else 0
        )
        if (collapsed := _predicts_one_class(step)) is not None:
            self._predicted_multiple_classes |= not collapsed
            self._collapsed_count = self._collapsed_count + 1 if collapsed and self._predicted_multiple_classes else 0
        if self._collapsed_count >= _MAX_CONSECUTIVE_FAILURES:
            raise DivergenceError("The student collapsed to one class")
        if self._high_loss_count >= _MAX_CONSECUTIVE_FAILURES:
            raise DivergenceError


def _compute_task_loss(step: Step, outputs: Outputs) -> float:
    if step.lesson.outputs:
        return float(step.task.compute_soft_loss(outputs, step.lesson.outputs, 1.0))
    return 0.0 if step.lesson.labels is None else float(step.task.compute_label_loss(outputs, step.lesson.labels))


def _predicts_one_class(step: Step) -> bool | None:
    """Return whether the student predicts a single class, or None if the batch is inconclusive."""
    if not isinstance(step.task, Classification):
        return None
    expected = step.task.get_predictions(step.lesson.outputs) if step.lesson.outputs else step.lesson.labels
    if expected is None or expected.unique(return_counts=True)[1].max() > _MAX_CLASS_FRACTION * len(expected):
        return None
    return len(step.task.get_predictions(step.outputs).unique()) == 1


class EarlyStopping(Term):
    """Evaluates the student after each epoch.

    With `is_better`, it stops after `patience` epochs without improvement and restores the best epoch's weights.
    """

    def __init__(
        self,
        evaluate: Callable[[Graph], EvaluationResult],
        is_better: Callable[[EvaluationResult, EvaluationResult], bool] | None,
        patience: int | None,
    ) -> None:
        super().__init__()
        self._evaluate, self._is_better, self._patience = evaluate, is_better, patience

    def attach(self, student: Graph) -> Sequence[Node]:
        self._student, self._epochs_since_best, self.stops = student, 0, False
        self._best: tuple[EvaluationResult, Graph] | None = None
        return ()

    def after_epoch(self) -> dict[str, Any]:
        snapshot = self._student.copy()
        snapshot.module.cpu().eval()
        score = self._evaluate(snapshot)
        if self._is_better is not None:
            self._epochs_since_best += 1
            if self._best is None or self._is_better(score, self._best[0]):
                self._best, self._epochs_since_best = (score, snapshot), 0
            self.stops = self._epochs_since_best == self._patience
        return {"accuracy": score.accuracy, "drop": score.drop, "scales": compute_scale_statistics(snapshot)}

    def get_extra_state(self) -> Any:
        return self._best and (vars(self._best[0]), self._best[1].module.state_dict())

    def set_extra_state(self, state: Any) -> None:
        if state:
            self._best = EvaluationResult(**state[0]), self._student.copy()
            self._best[1].module.load_state_dict(state[1])

    def finish(self) -> None:
        if self._best is not None:
            self._student.module.load_state_dict(self._best[1].module.state_dict())


class KeepZeros(Term):
    """Resets initially zero weights to zero after each update.

    Folding and equalization only scale weights, so no stored mask is needed.
    """

    def attach(self, student: Graph) -> Sequence[Node]:
        self._zeros: list[tuple[Tensor, Tensor]] = [
            (get_module(node).weight, get_module(node).weight == 0)
            for node in student.find_module_nodes(*WEIGHTED_LAYERS)
        ]
        return ()

    @torch.no_grad()
    def after_update(self, progress: float) -> None:
        for weight, zeros in self._zeros:
            weight.masked_fill_(zeros, 0)
