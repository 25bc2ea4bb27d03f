"""The five cases, and the trained originals they start from.

An original that is not supplied is trained once on all of `train` and cached: the flowers models are fine-tuned from
timm's ImageNet weights, and ResNet-20 is trained from scratch.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from benchmarks import resnet20
from benchmarks.datasets import Dataset
from benchmarks.training import train_model

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Case:
    name: str
    dataset: str
    model: str
    imagenet_tag: str | None
    """The tag of timm's pretrained weights. None selects ResNet-20, which timm does not have."""
    epochs: float
    learning_rate: float
    reference: bool = False
    """Whether the case also runs the resized baseline and the latency budgets."""

    @property
    def arch(self) -> str:
        """The value for slimc's `--arch`."""
        return f"timm:{self.model}" if self.imagenet_tag else f"{resnet20.__file__}:build_model"

    def build_model(self, classes: int, pretrained: bool = False) -> nn.Module:
        if not self.imagenet_tag:
            return resnet20.build_model(classes)
        return timm.create_model(f"{self.model}.{self.imagenet_tag}", pretrained=pretrained, num_classes=classes)


CASES = {
    case.name: case
    for case in (
        Case("flowers-resnet18", "flowers", "resnet18", "a1_in1k", 4, 1e-3, reference=True),
        Case("flowers-mobilenetv2", "flowers", "mobilenetv2_100", "ra_in1k", 4, 5e-4, reference=True),
        Case("flowers-resnet50", "flowers", "resnet50", "a1_in1k", 3, 5e-4),
        Case("flowers-efficientnet", "flowers", "efficientnet_b0", "ra_in1k", 3, 5e-4),
        Case("fashion-resnet20", "fashion-mnist", "resnet20", None, 12, 5e-3),
    )
}


@dataclass(frozen=True)
class OriginalModel:
    case: Case
    data: Dataset
    weights: Path
    directory: Path
    """The directory for all files derived from this model."""

    def load_model(self) -> nn.Module:
        model = self.case.build_model(self.data.class_count)
        model.load_state_dict(load_file(self.weights))
        return model.eval()


def prepare_original(case: Case, data: Dataset, models: Path | None, work: Path, epochs: float | None) -> OriginalModel:
    """Use `models`/MODEL.safetensors if it is there, and otherwise train for `epochs` (the case's own if None)."""
    directory = work / case.name
    directory.mkdir(parents=True, exist_ok=True)
    file_name = f"{case.model}.safetensors"
    weights = (models if models and (models / file_name).exists() else directory) / file_name
    if not weights.exists():
        logger.info("%s: training the original", case.name)
        torch.manual_seed(0)
        model = case.build_model(data.class_count, pretrained=True)
        if case.imagenet_tag:
            # A random head's first gradients would damage the pretrained features.
            nn.init.zeros_(model.get_classifier().weight)
        total = (epochs or case.epochs) * len(data.train)
        train_model(
            model,
            data.train,
            lambda _, logits, labels: F.cross_entropy(logits, labels),
            case.learning_rate,
            lambda image_count: image_count / total,
        )
        save_file({key: value.contiguous() for key, value in model.state_dict().items()}, weights)
    return OriginalModel(case, data, weights, directory)
