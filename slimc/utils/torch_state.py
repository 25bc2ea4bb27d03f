"""Isolation of PyTorch's global state between slimc and the calling program."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch


@contextmanager
def isolate_torch_state() -> Iterator[None]:
    """Use PyTorch's default dtype, grad and autocast modes; restore the caller's modes and RNG state on exit."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            # Only the outermost autocast clears the cache of cast weights, so training would see stale ones.
            torch.autocast("cpu", enabled=False, cache_enabled=False),
            torch.autocast("cuda", enabled=False) if torch.cuda.is_available() else nullcontext(),
        ):
            yield
    finally:
        torch.set_default_dtype(dtype)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Compute float32 in full precision on CUDA, where convolutions default to TF32 and its 10-bit mantissa."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
    precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = precision


@contextmanager
def fork_seeded_rng(seed: int) -> Iterator[None]:
    """Seed the CPU RNG and restore it on exit, so that random transforms are independent of surrounding code."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
