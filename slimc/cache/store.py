"""On-disk cache with one safetensors file per entry, holding tensors and JSON.

Entries are written by atomic rename and carry a checksum, so concurrent runs share the directory without a lock, and a
file corrupted by a crash or a full disk is a cache miss.
"""

import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import platformdirs
import safetensors.torch
from pydantic import ByteSize, NonNegativeFloat, TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from slimc.cache.fingerprint import FingerprintError, compute_fingerprint, get_memory_order
from slimc.errors import InputError

logger = logging.getLogger(__name__)

FORMAT = "1"
_SUFFIX, _PARTIAL_SUFFIX = ".safetensors", ".partial"
# Eviction deletes only matching files, because SLIMC_CACHE may point at a project with its own runs/ directory.
# The .tmp alternative matches the temporary file that safetensors leaves when the process is killed.
_CACHE_FILE_PATTERN = re.compile(r"[0-9a-f]{32}(-\d+)?\.(safetensors|partial)|\.tmp[0-9A-Za-z]{6}")


def _read_environment_setting(name: str, value_type: Any, default: str) -> Any:
    try:
        return TypeAdapter(value_type).validate_python(os.environ.get(name) or default)
    except ValidationError as error:
        raise InputError(f"{name} is {os.environ[name]!r}. Give an amount such as {default}, or unset it.") from error


@dataclass
class Cache:
    directory: Path
    max_bytes: int
    checkpoint_seconds: float
    warn: Callable[[str], None] | None = None  # called once, for the first write that fails

    @classmethod
    def from_environment(cls) -> Self:
        root = Path(os.environ.get("SLIMC_CACHE") or platformdirs.user_cache_dir("slimc"))
        max_bytes = _read_environment_setting("SLIMC_CACHE_SIZE", ByteSize, "10GB")
        return cls(
            root / "runs", max_bytes, _read_environment_setting("SLIMC_CHECKPOINT_SECONDS", NonNegativeFloat, "60")
        )

    def get(self, key: str) -> Any:
        """Return the value stored under `key`, or None on a miss. Tuples load as lists, and tensors on the CPU."""
        path = self.directory / f"{key}{_SUFFIX}"
        with suppress(OSError, SafetensorError, LookupError, TypeError, FingerprintError):
            self._ensure_private_directory()
            with safe_open(path, "pt") as file:
                header, names = file.metadata(), file.keys()
                tensors = [file.get_tensor(str(index)) for index in range(len(names))]
            if header["format"] == FORMAT and header["checksum"] == compute_fingerprint(key, header["value"], tensors):
                with suppress(OSError):
                    os.utime(path)  # mtime is the LRU eviction order
                return json.loads(header["value"], object_hook=lambda entry: _decode_tensor(entry, tensors))
        logger.debug("Cache miss for key %s", key)
        return None

    def put(self, key: str, value: Any) -> None:
        """Store `value`, which is JSON-serializable apart from tensors. A failed write only calls `warn`."""
        tensors: dict[str, Tensor] = {}
        addresses = set()

        def encode_tensor(tensor: Any) -> dict[str, Any]:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"cannot serialize a value of type {type(tensor).__name__}")
            contiguous = tensor.detach().permute(order := get_memory_order(tensor)).cpu().contiguous()
            address = contiguous.untyped_storage().data_ptr()
            # safetensors rejects tensors that share storage.
            tensors[str(len(tensors))] = contiguous.clone() if address in addresses else contiguous
            addresses.add(address)
            return {"$tensor": len(tensors) - 1, "order": order}

        partial_path = self.directory / f"{uuid.uuid4().hex}{_PARTIAL_SUFFIX}"
        try:
            text = json.dumps(value, default=encode_tensor)
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
            self._ensure_private_directory()
            self._evict_entries(len(text) + sum(tensor.nbytes + 128 for tensor in tensors.values()) + 256)
            header = {
                "format": FORMAT,
                "value": text,
                "checksum": compute_fingerprint(key, text, list(tensors.values())),
            }
            safetensors.torch.save_file(tensors, partial_path, header)
            partial_path.replace(self.directory / f"{key}{_SUFFIX}")
        except (OSError, SafetensorError, TypeError) as error:
            logger.debug("Cache write failed for key %s: %s", key, error)
            if self.warn:
                self.warn(f"Cache write to {self.directory} failed, so a resumed run will repeat work: {error}")
            self.warn = None
        finally:
            with suppress(OSError):
                partial_path.unlink()

    def _ensure_private_directory(self) -> None:
        directory_stat = self.directory.stat()
        if not hasattr(os, "getuid"):  # Windows has no POSIX owners; the ACL of the user's profile applies
            return
        if directory_stat.st_uid != os.getuid():
            raise PermissionError("the cache directory is owned by another user")
        if directory_stat.st_mode & 0o077:
            self.directory.chmod(0o700)

    def _evict_entries(self, required_bytes: int) -> None:
        entries = []
        with os.scandir(self.directory) as listing:
            for entry in listing:
                with suppress(FileNotFoundError):  # evicted by a concurrent run
                    if _CACHE_FILE_PATTERN.fullmatch(entry.name):
                        entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
        used_bytes = sum(size for _, size, _ in entries)
        # Half of the available disk space is reserved for the output files.
        max_bytes = min(self.max_bytes, (used_bytes + shutil.disk_usage(self.directory).free) // 2)
        if required_bytes > max_bytes:
            raise OSError(
                f"the entry needs {required_bytes:,} bytes, but SLIMC_CACHE_SIZE and the disk allow {max_bytes:,}"
            )
        for _, size, name in sorted(entries):
            if used_bytes + required_bytes <= max_bytes:
                break
            logger.debug("Evicting cache entry %s (%d bytes)", name, size)
            (self.directory / name).unlink(missing_ok=True)
            used_bytes -= size


def _decode_tensor(entry: dict[str, Any], tensors: list[Tensor]) -> Any:
    if "$tensor" not in entry:
        return entry
    order = entry["order"]
    return tensors[entry["$tensor"]].permute([order.index(axis) for axis in range(len(order))])
