"""Classification, scored by top-1 accuracy."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from slimc.errors import InputError
from slimc.evaluation.metrics import MeanMetric, PerSampleMetric
from slimc.evaluation.tasks.base import ClassNames, DecodedOutputs, Outputs, Task, get_class_name, is_near_chance
from slimc.ir.graph import Graph
from slimc.ir.nodes import get_shape
from slimc.ir.ops import elementwise, reductions


def as_logits(scores: Tensor, probabilities: bool) -> Tensor:
    """Convert `scores`, with classes on axis 1, to logits. A single score is expanded to two classes."""
    scores, single = scores.float(), scores.shape[1] == 1
    if probabilities:
        scores = scores.logit(1e-7) if single else scores.clamp(min=1e-20).log()
    return torch.cat([torch.zeros_like(scores), scores], 1) if single else scores


@dataclass(frozen=True)
class Classification(Task):
    """The first output has a score for each class. Any others are scored by agreement with the original."""

    name: ClassVar[str] = "classification"
    metric: ClassVar[str] = "top-1"
    supports_augmented_labels: ClassVar[bool] = True
    probabilities: bool = False  # the model ends in a softmax, or in a sigmoid of one score
    # (output index, `probabilities`) of each further output that may hold class scores
    secondary_heads: tuple[tuple[int, bool], ...] = ()

    def accepts_labels(self, labels: Tensor) -> bool:
        return labels[0].numel() == 1 and not labels.is_floating_point()

    def compute_logits(self, outputs: Outputs) -> Tensor:
        return as_logits(outputs[0].flatten(1), self.probabilities)

    def get_predictions(self, outputs: Outputs) -> Tensor:
        return self.compute_logits(outputs).argmax(1)

    def compute_metric(self, decoded: DecodedOutputs, labels: Tensor) -> PerSampleMetric:
        classes = self._to_class_indices(decoded, labels)
        return MeanMetric((self.get_predictions(decoded) == classes).float(), (torch.arange(len(classes)), classes))

    def compute_agreement_metric(self, decoded: DecodedOutputs, reference: DecodedOutputs) -> PerSampleMetric:
        return self.compute_metric(decoded, self.get_predictions(reference))

    def compute_secondary_metrics(
        self, decoded: DecodedOutputs, reference: DecodedOutputs
    ) -> list[tuple[PerSampleMetric, bool]]:
        """Score class heads by top-1 agreement, integer outputs by equality, and any other output by closeness."""
        metrics: list[tuple[PerSampleMetric, bool]] = []
        heads = {index: Classification(probabilities) for index, probabilities in self.secondary_heads}
        for index in range(1, len(reference)):
            actual, expected, head = decoded[index], reference[index], heads.get(index)
            if not expected.is_floating_point():
                metrics.append((MeanMetric((actual == expected).reshape(len(actual), -1).all(1).float()), True))
            # A constant argmax suggests regressed values, such as an age, and would hide any error in them.
            elif head is not None and len(head.get_predictions([expected]).unique()) > 1:
                metrics.append((head.compute_agreement_metric([actual], [expected]), True))
            else:
                metrics.append((super().compute_agreement_metric([actual], [expected]), False))
        return metrics

    def describe_chance_level(self, decoded: DecodedOutputs, labels: Tensor | None) -> str | None:
        class_count = self._count_classes(decoded)
        if labels is None or not is_near_chance(self.compute_metric(decoded, labels).compute_per_class(), class_count):
            return None
        return f"about what guessing among {class_count} classes gives"

    def describe_prediction(self, decoded: DecodedOutputs, sample: int, names: ClassNames) -> str:
        return get_class_name(self.get_predictions([decoded[0][sample, None]]), names)

    def describe_label(self, labels: Tensor, sample: int, names: ClassNames) -> str:
        return get_class_name(labels[sample], names)

    def _compute_default_label_loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.compute_logits(outputs), self._to_class_indices(outputs, labels))

    def _count_classes(self, outputs: Outputs) -> int:
        return max(2, outputs[0][0].numel())

    def _to_class_indices(self, outputs: Outputs, labels: Tensor) -> Tensor:
        class_count = self._count_classes(outputs)
        if len(invalid := labels[(labels < 0) | (labels >= class_count)]):
            raise InputError(
                f"The data has the label {int(invalid[0])}, but the model has {class_count} classes. "
                f"Number them from 0 to {class_count - 1}."
            )
        return labels.flatten().long()

    def compute_soft_loss(self, outputs: Outputs, teacher: Outputs, temperature: float) -> Tensor:
        student, target = ((self.compute_logits(side) / temperature).log_softmax(1) for side in (outputs, teacher))
        divergence = F.kl_div(student, target, reduction="batchmean", log_target=True) * temperature**2
        return divergence + super().compute_soft_loss(outputs[1:], teacher[1:], temperature)


def _is_score_vector(output: Node) -> bool:
    sizes = get_shape(output)
    return len(sizes) >= 2 and all(size == 1 for size in sizes[2:]) and output.meta["dtype"].is_floating_point


def _has_probabilities(output: Node) -> bool:
    is_binary = output.target is elementwise.sigmoid and get_shape(output)[1:2] == (1,)
    return is_binary or output.target is reductions.softmax


def _find_secondary_heads(graph: Graph) -> tuple[tuple[int, bool], ...]:
    """Return the later outputs that are score vectors, except for features from which the first is computed."""
    ancestors, pending = set(), list(graph.outputs[0].all_input_nodes)
    while pending:
        if (node := pending.pop()) not in ancestors:
            ancestors.add(node)
            pending += node.all_input_nodes
    return tuple(
        (index, _has_probabilities(output))
        for index, output in enumerate(graph.outputs)
        if index > 0
        and _is_score_vector(output)
        and (output not in ancestors or get_shape(output) == get_shape(graph.outputs[0]))
    )


def infer_task(graph: Graph, name: str | None, labels: Tensor | None) -> Task:
    """Return the task `name`, or infer classification if the first output is a score vector that fits `labels`."""
    first = graph.outputs[0]
    classifier = Classification(_has_probabilities(first), _find_secondary_heads(graph))
    if name is None:
        fits = _is_score_vector(first) and (
            get_shape(first)[1] > 1 if labels is None else classifier.can_evaluate_on(labels)
        )
        return classifier if fits else Task()
    return classifier if name == Classification.name else Task()
