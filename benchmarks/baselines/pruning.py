"""One run of the pruning baseline: prune with Torch-Pruning, then distil from the teacher until the deadline."""

import copy
import time
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
import torch_pruning as tp
from torch import Tensor, nn

from benchmarks.images import Images
from benchmarks.training import TrainingConfig, enable_mixed_precision, train_model

WIDTH_MULTIPLE = 16
TAYLOR_BATCHES = 4
TEMPERATURE = 4.0
LABEL_WEIGHT = 0.1


@dataclass(frozen=True)
class Setting:
    importance: Literal["magnitude", "taylor"]
    channels: Literal["all", "inner"]
    """Inner channels are all but the stem's and those that meet in a residual sum."""
    ratio: float
    learning_rate: float
    resolution: int | None = None

    @property
    def name(self) -> str:
        resized = f"-{self.resolution}px" if self.resolution else ""
        return f"{self.importance}-{self.channels}-{self.ratio:.0%}-lr{self.learning_rate:g}{resized}".replace("%", "")


def prune_and_distill(teacher: nn.Module, images: Images, setting: Setting, seconds: float) -> tuple[nn.Module, int]:
    """Return the student and the number of images it trained on. `seconds` covers pruning and training."""
    deadline = time.monotonic() + seconds
    torch.manual_seed(0)
    teacher = teacher.to(memory_format=torch.channels_last).eval()
    student = copy.deepcopy(teacher)
    if setting.resolution:
        student = nn.Sequential(nn.Upsample((setting.resolution, setting.resolution), mode="bilinear"), student)
    _prune_channels(student, images, setting)

    def compute_distillation_loss(inputs: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        with torch.no_grad():
            targets = F.softmax(teacher(inputs).float() / TEMPERATURE, dim=1)
        soft = F.cross_entropy(logits / TEMPERATURE, targets) * TEMPERATURE**2
        return (1 - LABEL_WEIGHT) * soft + LABEL_WEIGHT * F.cross_entropy(logits, labels)

    start = time.monotonic()
    duration = max(deadline - start, 1e-9)
    image_count = train_model(
        student,
        images,
        compute_distillation_loss,
        setting.learning_rate,
        lambda _: (time.monotonic() - start) / duration,
    )
    return student, image_count


def _prune_channels(model: nn.Module, images: Images, setting: Setting) -> None:
    layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    stem, classifier = layers[0], layers[-1]
    graph = tp.DependencyGraph().build_dependency(model, example_inputs=images.load_inputs([0]))
    groups = list(graph.get_all_groups(ignored_layers=[classifier], root_module_types=[nn.Conv2d, nn.Linear]))
    if setting.channels == "inner":
        groups = [group for group in groups if _is_inner(graph, group, stem)]

    if setting.importance == "taylor":
        _accumulate_gradients(model, images)
        importance = tp.importance.GroupTaylorImportance()
    else:
        importance = tp.importance.GroupMagnitudeImportance(p=2)
    for group, scores in [(group, importance(group)) for group in groups]:
        # Torch-Pruning's own `round_to` rounds down, which halves a 32-channel layer at any ratio.
        width = WIDTH_MULTIPLE * max(round(len(scores) * (1 - setting.ratio) / WIDTH_MULTIPLE), 1)
        if setting.ratio and width < len(scores):
            group.prune(scores.argsort(descending=True)[width:].tolist())
    model.zero_grad()


def _is_inner(graph: tp.DependencyGraph, group: tp.Group, stem: nn.Module) -> bool:
    produced = [dep.target for dep, _ in group if graph.is_out_channel_pruning_fn(dep.handler)]
    return not any(node.module is stem or "AddBackward" in type(node.grad_fn).__name__ for node in produced)


def _accumulate_gradients(model: nn.Module, images: Images) -> None:
    batch_size = TrainingConfig.from_image_size(images.size).batch_size
    for inputs, labels in images.sample_images(TAYLOR_BATCHES * batch_size).iter_batches(batch_size):
        with enable_mixed_precision():
            logits = model(inputs)
        F.cross_entropy(logits.float(), labels).backward()
