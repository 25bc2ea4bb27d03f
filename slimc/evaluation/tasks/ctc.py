"""Sequence recognition with CTC, as in OCR models, scored by exact-match accuracy."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from slimc.data.augmentation import Augmentation
from slimc.data.texts import decode_texts, is_text
from slimc.errors import InputError
from slimc.evaluation.metrics import MeanMetric, PerSampleMetric
from slimc.evaluation.tasks.base import ClassNames, DecodedOutputs, Outputs, Task, get_class_name
from slimc.evaluation.tasks.classification import as_logits
from slimc.ir.graph import Graph
from slimc.ir.nodes import get_shape

_BLANK_WEIGHT = 0.3  # loss weight of a time step where both models predict the blank
_CHANCE_ACCURACY = 0.02
_PADDING = -1  # pads a row of symbols


@dataclass(frozen=True)
class Ctc(Task):
    """The first output has a score for each symbol, and for the blank, at each step. It is decoded greedily.

    Labels are text, or rows of output indices padded with the blank or a negative number.
    """

    name: ClassVar[str] = "ctc"
    metric: ClassVar[str] = "sequence accuracy"
    disagreement_per_point: ClassVar[float] = 1.75
    candidate_augmentations: ClassVar[tuple[Augmentation, ...]] = (
        Augmentation(min_area=0.92, max_area=1.15),
        Augmentation(color_jitter=0.3),
    )
    supports_augmented_labels: ClassVar[bool] = True

    steps: int
    classes: int  # including the blank
    blank: int = 0
    classes_first: bool = False  # (N, C, T)
    time_major: bool = False  # (T, N, C)
    probabilities: bool = False
    alphabet: tuple[str, ...] | None = None  # a symbol for each class, and "" for the blank

    @staticmethod
    def get_score_dimensions(graph: Graph) -> tuple[int, int] | None:
        """Return the first output's two nontrivial dimensions, or None unless it is a score matrix per sample."""
        first = graph.outputs[0]
        sizes, nontrivial_sizes = get_shape(first), [size for size in get_shape(first) if size > 1]
        has_batch_axis = sizes[:1] == (1,) or (len(sizes) == 3 and sizes[1] == 1)
        return (
            (nontrivial_sizes[0], nontrivial_sizes[1])
            if len(nontrivial_sizes) == 2 and has_batch_axis and first.meta["dtype"].is_floating_point
            else None
        )

    @staticmethod
    def parse_symbols(names: ClassNames) -> list[str]:
        """Return the symbols in `names`. A single name is split into its characters."""
        return list(names[0] if names and len(names) == 1 else names or ())

    @classmethod
    def from_outputs(cls, graph: Graph, outputs: Outputs, names: ClassNames) -> Ctc:
        """Infer the class axis and the blank index from sample `outputs`.

        Requires that `get_score_dimensions(graph)` is not None.
        """
        dimensions, symbols, time_major = (
            cls.get_score_dimensions(graph),
            cls.parse_symbols(names),
            get_shape(graph.outputs[0])[0] > 1,
        )
        assert dimensions is not None
        table = (outputs[0].transpose(0, 1) if time_major else outputs[0]).reshape(-1, *dimensions).detach().float()
        axes = [axis for axis in ((2,) if time_major else (2, 1)) if table.shape[axis] - len(symbols) in (0, 1)]
        if symbols and not axes:
            raise InputError(
                f"--classes lists {len(symbols)} symbols, but the output has shape {get_shape(graph.outputs[0])}. "
                "List a symbol for each of its classes, with or without the blank."
            )
        axes = axes or ([2] if time_major else [2, 1])
        normalized_axes = [axis for axis in axes if table.min() >= 0 and (table.sum(axis) - 1).abs().max() < 1e-3]
        # An OCR model's softmax is peaked along the class axis, but not along the time axis.
        axis = (
            normalized_axes[0]
            if normalized_axes
            else max(axes, key=lambda axis: float(table.softmax(axis).amax(axis).mean()))
        )
        classes, best_classes = table.shape[axis], table.argmax(axis)
        blank = classes - 1 if (best_classes == classes - 1).sum() > (best_classes == 0).sum() else 0
        alphabet = (*symbols[:blank], "", *symbols[blank + (len(symbols) == classes) :]) if symbols else None
        return cls(table.shape[3 - axis], classes, blank, axis == 1, time_major, bool(normalized_axes), alphabet)

    def accepts_labels(self, labels: Tensor) -> bool:
        return labels.dim() == 2 and not labels.is_floating_point()

    def flatten_per_sample(self, outputs: Outputs, count: int) -> list[Tensor]:
        """Transpose time-major batches. Single-sample ONNX results are concatenated in sample order already."""
        batched = (self.time_major and x.dim() == 3 and x.shape[:2] == (self.steps, count) for x in outputs)
        return super().flatten_per_sample(
            [x.transpose(0, 1) if b else x for x, b in zip(outputs, batched, strict=True)], count
        )

    def _reshape_scores(self, scores: Tensor) -> Tensor:
        """Return `scores` as (N, C, T)."""
        if self.classes_first:
            return scores.reshape(-1, self.classes, self.steps)
        scores = scores.transpose(0, 1) if self.time_major and scores.dim() == 3 else scores
        return scores.reshape(-1, self.steps, self.classes).transpose(1, 2)

    def _compute_logits(self, outputs: Outputs) -> Tensor:
        return as_logits(self._reshape_scores(outputs[0]), self.probabilities)

    def decode_outputs(self, outputs: Outputs) -> DecodedOutputs:
        best = self._reshape_scores(outputs[0]).argmax(1)
        return [_left_pack_rows(best, (best != self.blank) & (best != F.pad(best, (1, 0), value=_PADDING)[:, :-1]))]

    def get_predictions(self, decoded: DecodedOutputs) -> Tensor:
        return decoded[0]

    def encode_labels(self, labels: Tensor) -> Tensor:
        """Return `labels` as rows of class indices, padded with `_PADDING`."""
        if is_text(labels):
            rows = [torch.tensor(self._encode_text(text), dtype=torch.long) for text in decode_texts(labels)]
            return pad_sequence(rows, batch_first=True, padding_value=_PADDING).to(labels.device)
        if labels.numel() and labels.max() >= self.classes:
            raise InputError(f"The data has the label {int(labels.max())}, but the model has {self.classes} classes.")
        return _left_pack_rows(labels, (labels >= 0) & (labels != self.blank))

    @cached_property
    def _tokenizer(self) -> tuple[re.Pattern[str], dict[str, int]]:
        if self.alphabet is None:
            raise InputError(
                f"The labels are text, but the model does not say what its {self.classes} classes are. "
                "Give its alphabet in output order, as in --classes 0123456789ABCDEF."
            )
        index = {symbol: class_index for class_index, symbol in enumerate(self.alphabet) if symbol}
        index = {
            symbol.swapcase(): class_index for symbol, class_index in index.items()
        } | index  # for a single-case alphabet
        longest_first = sorted(index, key=len, reverse=True)
        return re.compile("|".join([*map(re.escape, longest_first), "."]), re.DOTALL), index

    def _encode_text(self, text: str) -> list[int]:
        pattern, index = self._tokenizer
        try:
            return [index[symbol] for symbol in pattern.findall(text)]
        except KeyError as unknown:
            raise InputError(
                f"The label {text!r} has {unknown}, which is not in the model's alphabet. "
                "Correct the label or --classes."
            ) from None

    def compute_metric(self, decoded: DecodedOutputs, labels: Tensor) -> PerSampleMetric:
        expected = self.encode_labels(labels)
        width = max(expected.shape[1], self.steps)
        actual, expected = (F.pad(rows, (0, width - rows.shape[1]), value=_PADDING) for rows in (decoded[0], expected))
        samples, positions = (expected != _PADDING).nonzero(as_tuple=True)
        return MeanMetric((actual == expected).all(1).float(), (samples, expected[samples, positions]))

    def compute_agreement_metric(self, decoded: DecodedOutputs, reference: DecodedOutputs) -> PerSampleMetric:
        return self.compute_metric(decoded, reference[0])

    def describe_chance_level(self, decoded: DecodedOutputs, labels: Tensor | None) -> str | None:
        if labels is None:
            return None if (decoded[0] != _PADDING).any() else "reads no text in them"
        if self.compute_metric(decoded, labels).compute_value() >= _CHANCE_ACCURACY:
            return None
        return f"and reads {self.describe_label(labels, 0, None)!r} as {self.describe_prediction(decoded, 0, None)!r}"

    def describe_prediction(self, decoded: DecodedOutputs, sample: int, names: ClassNames) -> str:
        symbols = [get_class_name(index, self.alphabet) for index in decoded[0][sample].tolist() if index != _PADDING]
        return ("" if self.alphabet else " ").join(symbols)

    def describe_label(self, labels: Tensor, sample: int, names: ClassNames) -> str:
        return self.describe_prediction([self.encode_labels(labels[sample, None])], 0, names)

    def _compute_default_label_loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        scores, expected = self._compute_logits(outputs).log_softmax(1).permute(2, 0, 1), self.encode_labels(labels)
        steps, valid = torch.full((len(expected),), self.steps), expected != _PADDING
        return F.ctc_loss(scores, expected[valid], steps, valid.sum(1).cpu(), self.blank, zero_infinity=True)

    def compute_soft_loss(self, outputs: Outputs, teacher: Outputs, temperature: float) -> Tensor:
        student, target = ((self._compute_logits(side) / temperature).log_softmax(1) for side in (outputs, teacher))
        divergence = F.kl_div(student, target, reduction="none", log_target=True).sum(1)
        teacher_nonblank, student_nonblank = (side.argmax(1) != self.blank for side in (target, student))
        weights, teacher_weights = (
            torch.where(steps, 1.0, _BLANK_WEIGHT) for steps in (teacher_nonblank | student_nonblank, teacher_nonblank)
        )
        auxiliary_loss = super().compute_soft_loss(outputs[1:], teacher[1:], temperature)
        return (weights * divergence).sum() / teacher_weights.sum() * temperature**2 + auxiliary_loss


def _left_pack_rows(rows: Tensor, kept: Tensor) -> Tensor:
    """Move the entries of each row where `kept` is true to its start, and pad the rest."""
    return rows.where(kept, _PADDING).gather(1, (~kept).byte().argsort(dim=1, stable=True))


def matches_alphabet_size(dimensions: Sequence[int], names: ClassNames) -> bool:
    return bool(names) and any(side - len(Ctc.parse_symbols(names)) in (0, 1) for side in dimensions)
