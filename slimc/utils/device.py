"""Device and precision settings for training and evaluation."""

import ctypes
import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from slimc.errors import InputError
from slimc.utils.torch_state import disable_tf32

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_DEVICE_ERRORS = (RuntimeError, AssertionError, ImportError, torch.cuda.DeferredCudaCallError)


@dataclass(frozen=True)
class DeviceConfig:
    device: torch.device
    bfloat16: bool  # the device supports bfloat16 natively
    float16: bool = False  # fallback on older GPUs; requires gradient scaling
    fallback_note: str | None = None  # why the CPU is used although there is a GPU

    @classmethod
    def from_name(cls, name: str | None) -> DeviceConfig:
        """Return the settings for the device `name`. None selects a GPU if PyTorch can run on one."""
        if not name:
            return cls.from_name_or_cpu("cuda" if torch.cuda.is_available() else "cpu")
        try:
            return cls._probe_device(name)
        except _DEVICE_ERRORS as error:
            raise InputError(
                f"Cannot train on device '{name}': {_summarize_error(error)}. "
                "Use --device cpu, or a GPU such as cuda:0."
            ) from error

    @classmethod
    def from_name_or_cpu(cls, name: str) -> DeviceConfig:
        """Return the settings for the device `name`, or for the CPU with a `fallback_note` if it cannot be used."""
        try:
            return cls._probe_device(name)
        except _DEVICE_ERRORS as error:
            note = (
                f"Training on the CPU, because PyTorch {torch.__version__} cannot run on '{name}': "
                f"{_summarize_error(error)}. To use the GPU, install a PyTorch build that supports it."
            )
            return replace(cls._probe_device("cpu"), fallback_note=note)

    @classmethod
    def _probe_device(cls, name: str) -> DeviceConfig:
        device = torch.device(name)
        if device == torch.device("cuda") and "LOCAL_RANK" in os.environ and torch.cuda.device_count() > 1:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))  # torchrun: a GPU for each process
        # Allocation can succeed on a GPU for which the build has no kernels, so run some, including cuDNN's.
        pixel = torch.ones(1, 1, 1, 1, device=device)
        torch.conv2d(pixel + 1, pixel).cpu()
        if device.type == "cuda":
            with torch.cuda.device(device):  # `is_bf16_supported` queries the current device
                bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
            return cls(device, bfloat16, not bfloat16)
        return cls(device, device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16")))

    @contextmanager
    def autocast(self, enabled: bool = True) -> Iterator[None]:
        """Compute in 16-bit floats if the device supports them, or in exact float32 if not `enabled`."""
        dtype = torch.float16 if self.float16 else torch.bfloat16
        with (
            torch.autocast(self.device.type, dtype, enabled=enabled and (self.bfloat16 or self.float16)),
            disable_tf32() if self.device.type == "cuda" and not enabled else nullcontext(),
        ):
            yield

    def create_grad_scaler(self, enabled: bool = True) -> torch.GradScaler:
        return torch.GradScaler(self.device.type, enabled=enabled and self.float16)

    def compute_cache_bytes(self) -> int:
        """Return the GPU memory that one cache may take, which is 0 on other devices."""
        return torch.cuda.mem_get_info(self.device)[0] // 8 if self.device.type == "cuda" else 0

    def move_module[M: nn.Module](self, module: M) -> M:
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.data = self.move_tensors([tensor.data])[0]
        return module

    def move_tensors(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(
            x.to(self.device, memory_format=torch.channels_last if x.dim() == 4 else torch.preserve_format)
            for x in tensors
        )

    def split_padded_batches(self, images: Tensor, size: int) -> Iterator[Tensor]:
        """Split `images` into batches of `size`, zero-padding the last.

        Rounding depends on the batch size, and cached values must not.
        """
        # GPU results are not bit-reproducible
        for part in images.split(size) if self.device.type == "cpu" else [images]:
            padding = part.new_zeros(max(0, size - len(part)), *part.shape[1:])
            yield self.move_tensors([torch.cat([part, padding]) if len(padding) else part])[0]


def _summarize_error(error: Exception) -> str:
    """Return the first sentence of `error`. CUDA's errors continue with debugging advice."""
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")


def keep_freed_memory() -> None:
    """Make glibc retain freed memory, so that each training step does not page-fault its large tensors in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
