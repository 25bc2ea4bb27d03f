"""A CTC OCR model for rendered licence plates."""

import csv
import random
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torchvision.io import decode_image
from torchvision.transforms import v2

from benchmarks.tasks import networks
from benchmarks.tasks.case import Case, export_module, link_files, run_file
from benchmarks.tasks.networks import PlateRecognizer
from benchmarks.tasks.rendering import ALPHABET, draw_plate
from benchmarks.tasks.training import fit_model, run_forward

ALIGNED_STEPS, STEPS, BATCH = 400, 800, 16


def load_split(directory: Path) -> tuple[Tensor, list[list[int]]]:
    """Return the normalized images in `directory`, and their texts as class indices."""
    with (directory / "labels.csv").open(newline="") as stream:
        rows = list(csv.DictReader(stream))
    return _normalize_images([decode_image(directory / row["file"]) for row in rows]), [
        _encode_text(row["text"]) for row in rows
    ]


def _normalize_images(images: list[Tensor]) -> Tensor:
    return v2.functional.normalize(torch.stack(images) / 255, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, inplace=True)


def _encode_text(text: str) -> list[int]:
    return [ALPHABET.index(character) + 1 for character in text]


def _compute_aligned_loss(model: PlateRecognizer, rng: random.Random) -> Tensor:
    """Return a warm-up loss from known character positions. CTC alone takes thousands of steps to align."""
    images, texts, positions = zip(*(draw_plate(rng) for _ in range(BATCH)), strict=True)
    logits = run_forward(model, _normalize_images(list(map(v2.functional.pil_to_tensor, images))))
    step_count, targets = logits.shape[1], torch.zeros(logits.shape[:2], dtype=torch.long)
    for row, text, fractions in zip(targets, texts, positions, strict=True):
        row[(torch.tensor(fractions) * step_count).long().clamp(0, step_count - 1)] = torch.tensor(_encode_text(text))
    return F.cross_entropy(logits.mT, targets, torch.tensor([0.2] + [1.0] * len(ALPHABET)))


class PlateRecognition(Case):
    dataset, weights_name, metric_name = "plates", "weights.safetensors", "Whole plates"
    options = "--arch", f"{networks.__file__}:PlateRecognizer", "--task", "ctc", "--classes", ALPHABET

    def train_model(self) -> None:
        images, texts = load_split(self.data / "train")
        model = PlateRecognizer(len(ALPHABET) + 1)

        def compute_batch_loss() -> Tensor:
            indices = torch.randperm(len(images))[:BATCH]
            steps = run_forward(model, images[indices]).log_softmax(2).transpose(0, 1)
            targets = torch.tensor([label for index in indices for label in texts[index]])
            return F.ctc_loss(steps, targets, [len(steps)] * BATCH, [len(texts[index]) for index in indices])

        fit_model(model, partial(_compute_aligned_loss, model, random.Random("aligned")), ALIGNED_STEPS, 3e-3)
        fit_model(model, compute_batch_loss, STEPS, 1.5e-3)
        safetensors.torch.save_file(model.state_dict(), self.weights)

    def export_onnx(self, path: Path) -> None:
        model = PlateRecognizer(len(ALPHABET) + 1)
        safetensors.torch.load_model(model, self.weights)
        export_module(model, self.load_inputs("val")[0], path)

    def prepare_data_directory(self) -> Path:
        return link_files(self.directory / "data", [self.data / "train", self.data / "val"])

    def load_inputs(self, split: str) -> Tensor:
        return load_split(self.data / split)[0]

    def compute_records(self, file: Path, split: str) -> list[bool]:
        images, texts = load_split(self.data / split)
        decoded = (
            [label for label, _ in groupby(logits[0].argmax(1)) if label] for (logits,) in run_file(file, images)
        )
        return [prediction == text for prediction, text in zip(decoded, texts, strict=True)]

    def compute_metric(self, records: Sequence[bool]) -> float:
        return 100 * sum(records) / len(records)
