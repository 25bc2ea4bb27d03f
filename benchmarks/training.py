"""The plain PyTorch training loop for the pruning baseline and the benchmark's own originals."""

import contextlib
import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torchvision.transforms import v2

from benchmarks.images import Augmentation, Images

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Arguments: inputs, logits and labels."""

WARMUP_FRACTION = 0.05
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class TrainingConfig:
    batch_size: int
    augment: Augmentation

    @classmethod
    def from_image_size(cls, size: int) -> Self:
        if size <= 32:
            return cls(64, v2.Compose([v2.RandomCrop(size, padding=2), v2.RandomHorizontalFlip()]))
        # A few CPU minutes cover only a few epochs, so use small batches for more steps, and mild crops.
        return cls(16, v2.Compose([v2.RandomResizedCrop(size, scale=(0.5, 1)), v2.RandomHorizontalFlip()]))


def enable_mixed_precision() -> torch.autocast:
    """Return an autocast context that enables bfloat16 on CPUs with native support."""
    return torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported())


def train_model(
    model: nn.Module, images: Images, loss: Loss, learning_rate: float, progress: Callable[[int], float]
) -> int:
    """Run AdamW until `progress(images seen)` reaches 1, and return the images seen."""
    _disable_malloc_trim()
    config = TrainingConfig.from_image_size(images.size)
    model.to(memory_format=torch.channels_last).train()
    weights = [p for p in model.parameters() if p.ndim > 1]
    others = [p for p in model.parameters() if p.ndim <= 1]
    optimizer = torch.optim.AdamW([{"params": weights}, {"params": others, "weight_decay": 0.0}], fused=True)
    batches = images.iter_training_batches(config.batch_size, config.augment)
    image_count = 0
    while (fraction_done := progress(image_count)) < 1:
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * min(
                fraction_done / WARMUP_FRACTION, (1 - fraction_done) / (1 - WARMUP_FRACTION)
            )
        inputs, labels = next(batches)
        with enable_mixed_precision():
            value = loss(inputs, model(inputs).float(), labels)
        optimizer.zero_grad()
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        image_count += len(labels)
    # Running statistics of small, augmented batches do not fit the centre crops that are scored.
    with enable_mixed_precision():
        torch.optim.swa_utils.update_bn(
            images.sample_images(16 * config.batch_size).iter_batches(2 * config.batch_size), model
        )
    model.eval()
    return image_count


def _disable_malloc_trim() -> None:
    """Stop glibc from returning activations to the system, only to fault them in again on the next step."""
    with contextlib.suppress(OSError):
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
