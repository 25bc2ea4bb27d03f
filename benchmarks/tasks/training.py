"""The loop that trains the four originals."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.training import enable_mixed_precision
from slimc.train.depthwise import FastDepthwise
from slimc.utils.device import keep_freed_memory

logger = logging.getLogger(__name__)


def fit_model(model: nn.Module, compute_batch_loss: Callable[[], Tensor], steps: int, learning_rate: float) -> None:
    """Train with AdamW on a one-cycle schedule. `compute_batch_loss` samples a batch and runs `model` on it."""
    keep_freed_memory()
    model.to(memory_format=torch.channels_last).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1]},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, total_steps=steps, pct_start=0.1)
    for step in range(1, steps + 1):
        loss = compute_batch_loss()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(trained, 10.0)
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            logger.info("Step %d of %d: loss %.3f", step, steps, loss.item())
    model.to(memory_format=torch.contiguous_format).eval()


def run_forward(model: nn.Module, images: Tensor) -> Tensor | dict | list:
    """Run `model` in the fastest precision and return its outputs as float32."""
    with enable_mixed_precision(), FastDepthwise():
        outputs = model(images.contiguous(memory_format=torch.channels_last))
    return torch.utils._pytree.tree_map_only(Tensor, Tensor.float, outputs)
