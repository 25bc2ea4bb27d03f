"""Evaluation on the validation data, paired per sample with the original model."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from slimc.data import Batch, Samples
from slimc.evaluation.batch_cache import BatchCache
from slimc.evaluation.box_decoding import ImageDetections
from slimc.evaluation.drop_bound import (
    DropStatistics,
    compute_change_size,
    compute_expected_deltas,
    fit_probabilities,
    summarize_deltas,
)
from slimc.evaluation.metrics import PerSampleMetric
from slimc.evaluation.result import EvaluationResult
from slimc.evaluation.tasks import Classification, Detection, Outputs, Task
from slimc.evaluation.tasks.base import DecodedOutputs
from slimc.evaluation.tasks.user import UserMetricTask
from slimc.ir.graph import Graph
from slimc.ir.nodes import get_shape
from slimc.utils.device import DeviceConfig

logger = logging.getLogger(__name__)

Runner = Callable[[Sequence[Tensor]], Outputs]
_BATCH_ELEMENTS = 2**21
_REFERENCE_BYTES = 2**29
_DENSE_LOSS_BYTES = 2**26  # limit on stored outputs; a few images have enough positions for a stable loss


def compute_batch_size(graph: Graph, max_batch_size: int, elements: int = _BATCH_ELEMENTS) -> int:
    return max(2, min(max_batch_size, elements // sum(map(math.prod, graph.signature.input_shapes))))


def iterate_batches(samples: Samples, size: int) -> Iterator[Batch]:
    for start in range(0, len(samples), size):
        yield samples.read_batch(range(start, min(start + size, len(samples))))


def create_torch_runner(graph: Graph, device_config: DeviceConfig, use_autocast: bool = False) -> Runner:
    module = device_config.move_module(graph.copy().module)

    def run(inputs: Sequence[Tensor]) -> Outputs:
        with torch.no_grad(), device_config.autocast(use_autocast):
            return [output.cpu() for output in module(*device_config.move_tensors(inputs))]

    return run


class Evaluator:
    """Compares models with `original` on `samples`.

    `reference` holds the original's decoded outputs. `metric_task` is `task`, or a `UserMetricTask` if
    `task.user_metric` is set.
    """

    def __init__(self, samples: Samples, task: Task, original: Graph, run_original: Runner) -> None:
        shapes = tuple(map(get_shape, original.outputs))
        self.task = self.metric_task = task
        self.metric = task.metric
        if task.user_metric is not None:
            self.metric_task = UserMetricTask(shapes, user_metric=task.user_metric)
            self.metric = getattr(task.user_metric, "__name__", type(task.user_metric).__name__)
        output_bytes = 4 * sum(map(math.prod, shapes))
        max_sample_count = max(64, _REFERENCE_BYTES // self.metric_task.compute_decoded_bytes(output_bytes))
        self.samples = (
            samples
            if len(samples) <= max_sample_count
            else samples.select_subset(_select_evenly_spaced(len(samples), max_sample_count).numpy())
        )
        count = len(self.samples)
        logger.debug("Evaluating %s on %d of %d validation samples", self.metric, count, len(samples))
        loss_sample_count = min(count, max(4, _DENSE_LOSS_BYTES // output_bytes)) if task.dense_prediction else count
        self._loss_sample_mask = torch.zeros(count, dtype=torch.bool).index_fill_(
            0, _select_evenly_spaced(count, loss_sample_count), True
        )
        self._batch_size = compute_batch_size(original, 256)
        self._batches = BatchCache(self.samples, self._batch_size)
        self.reference, self._outputs, labels = self._collect_outputs(run_original)
        self.labels = labels if task.can_evaluate_on(labels) else None
        self._baseline = None if self.labels is None else self.metric_task.compute_metric(self.reference, self.labels)
        self._secondary_reference, self._probabilities = self.reference, None
        if self.labels is not None and isinstance(self.metric_task, Classification):
            logits = self.metric_task.compute_logits(self.reference).numpy()
            self._probabilities = fit_probabilities(logits, self.labels.flatten().long().numpy())
        self.original = self._compute_result(self.reference, self._outputs)

    def use_external_teacher(self, teacher_evaluator: Evaluator) -> None:
        """Stop relying on the original, which may be untrained: outputs without labels follow the teacher's."""
        self._secondary_reference, self._probabilities = teacher_evaluator.reference, None

    def _collect_outputs(self, run: Runner) -> tuple[DecodedOutputs, Outputs, Tensor | None]:
        """Return the decoded outputs, the raw outputs for the loss, and the labels."""
        decoded, rows, labels = [], [], []
        for batch, loss_mask in zip(self._batches, self._loss_sample_mask.split(self._batch_size), strict=True):
            outputs = self.task.flatten_per_sample(run(batch.inputs), len(loss_mask))
            decoded.append(self.metric_task.decode_outputs(outputs))
            rows.append(outputs if loss_mask.all() else [output[loss_mask] for output in outputs])
            labels.append(batch.labels)
        present_labels, concatenated = [part for part in labels if part is not None], _concatenate_batches(decoded)
        raw = all(
            decoded_batch is raw_batch for decoded_batch, raw_batch in zip(decoded, rows, strict=True)
        )  # If decoding is the identity, store the outputs once.
        return (
            concatenated,
            concatenated if raw else _concatenate_batches(rows),
            torch.cat(present_labels) if present_labels else None,
        )

    def evaluate_model(self, run: Runner) -> EvaluationResult:
        return self._compute_result(*self._collect_outputs(run)[:2])

    def evaluate_detections(self, run: Callable[[Sequence[Tensor]], Sequence[ImageDetections]]) -> EvaluationResult:
        """Evaluate a model that includes NMS: `run` returns each image's boxes, scores and labels.

        The result's `loss` is NaN, since the outputs before NMS are not available.
        """
        if not isinstance(self.metric_task, Detection):
            raise TypeError(f"{self.metric_task.name} does not score detections")
        rows = [self.metric_task.decoder.as_rows(run(batch.inputs)) for batch in self._batches]
        return self._compute_result([torch.cat(rows)], None)

    def _compute_result(self, decoded: DecodedOutputs, outputs: Outputs | None) -> EvaluationResult:
        task, groups, baseline, loss = self.metric_task, self.samples.groups, self._baseline, math.nan
        if outputs is not None:
            loss = float(self.task.compute_soft_loss(outputs, self._outputs, 2.0).nan_to_num(math.inf))
        predictions, expected_deltas = task.get_predictions(decoded), None
        if self.labels is None:
            metric = agreement = task.compute_agreement_metric(decoded, self.reference)
        else:
            metric, agreement = task.compute_metric(decoded, self.labels), self._compute_agreement(decoded)
        deltas = metric.sample_scores - (1 if baseline is None else baseline.sample_scores)
        # A user metric is right-or-wrong if its scores say so.
        is_binary = predictions is not None or (task is not self.task and bool((metric.sample_scores % 1 == 0).all()))
        primary = self._summarize_metric(metric, baseline, is_binary)
        if self._probabilities is not None and predictions is not None:
            expected = compute_expected_deltas(self._probabilities, predictions.numpy())
            expected_deltas = torch.from_numpy(expected)
            primary = replace(summarize_deltas(deltas.double().numpy(), expected, groups), drop=primary.drop)
        statistics = [primary, *self._summarize_secondary_outputs(decoded)]
        worst = max(statistics, key=lambda output: output.drop)
        result = EvaluationResult(
            accuracy=None if baseline is None else _to_percentage_points(metric.compute_value()),
            agreement=_to_percentage_points(1 - worst.drop / 100 if baseline is None else agreement.compute_value()),
            drop=worst.drop,
            standard_error=worst.standard_error,
            loss=loss,
            sample_deltas=deltas,
            predictions=predictions,
            decoded_outputs=decoded,
            agreements=agreement.sample_scores,
            expected_deltas=expected_deltas,
            output_statistics=tuple(map(vars, statistics)),
        )
        if baseline is None:
            return result
        return replace(
            result,
            class_drops=100 * (baseline.compute_per_class() - metric.compute_per_class()),
            class_standard_errors=100 * metric.compute_class_errors(baseline, groups),
            class_counts=baseline.count_class_samples(groups),
        )

    def _summarize_metric(
        self, metric: PerSampleMetric, baseline: PerSampleMetric | None, is_binary: bool, scale: float = 1.0
    ) -> DropStatistics:
        """Return the statistics of the drop from `baseline`, or from a perfect score, multiplied by `scale`."""
        value, scores = (1.0, 1.0) if baseline is None else (baseline.compute_value(), baseline.sample_scores)
        return DropStatistics(
            _to_percentage_points(scale * (value - metric.compute_value())),
            100 * scale * metric.compute_standard_error(baseline, self.samples.groups),
            len(np.unique(self.samples.groups)),
            scale * (1.0 if is_binary else compute_change_size((metric.sample_scores - scores).numpy())),
        )

    def _summarize_secondary_outputs(self, decoded: DecodedOutputs) -> list[DropStatistics]:
        """Score the outputs that the metric omits by agreement, converted to the metric's points if it has labels."""
        scale = 1.0 if self.labels is None else 1 / self.task.disagreement_per_point
        return [
            self._summarize_metric(metric, None, is_binary, scale)
            for metric, is_binary in self.metric_task.compute_secondary_metrics(decoded, self._secondary_reference)
        ]

    def _compute_agreement(self, decoded: DecodedOutputs) -> PerSampleMetric:
        """Return the task's own agreement metric. With labels, `user_metric` applies only to accuracy."""
        if self.metric_task is self.task:
            return self.task.compute_agreement_metric(decoded, self.reference)
        rows = ([x.reshape(len(x), -1) for x in side] for side in (decoded, self.reference))
        return self.task.compute_agreement_metric(*map(self.task.decode_outputs, rows))


def _select_evenly_spaced(count: int, selected_count: int) -> Tensor:
    return torch.linspace(0, count - 1, selected_count, dtype=torch.float64).round().long()


def _concatenate_batches(batches: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def _to_percentage_points(fraction: float) -> float:
    return round(100 * fraction, 6) + 0.0  # never -0.0
