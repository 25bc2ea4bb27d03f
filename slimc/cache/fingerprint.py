"""Content hashes for cache keys. A value of an unsupported type raises `FingerprintError`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch
import xxhash
from pydantic import BaseModel
from torch import Tensor
from torch.utils import data as torch_data

from slimc.data import DataSplits
from slimc.ir.graph import Graph


class FingerprintError(Exception):
    """A value cannot be hashed, so changes to it are undetectable. The message is the name of the value."""


def is_slimc_instance(value: object) -> bool:
    return type(value).__module__.startswith("slimc.")


def get_memory_order(tensor: Tensor) -> list[int]:
    """Return the axis permutation that makes a dense `tensor` contiguous without a copy."""
    return sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)


def compute_fingerprint(*values: Any) -> str:
    hasher = xxhash.xxh3_128()
    for chunk in _iter_chunks(values):
        hasher.update(chunk.encode(errors="backslashreplace") + b"\0" if isinstance(chunk, str) else chunk)
    return hasher.hexdigest()


def _iter_chunks(value: Any) -> Iterator[Any]:
    value_type = type(value)
    yield value_type.__name__
    match value:
        case None | bool() | int() | float() | str() | Enum() | range() | np.generic() | torch.dtype():
            yield repr(value)
        case bytes():
            yield from (str(len(value)), value)
        case Tensor() if value.layout is torch.strided:
            yield f"{value.dtype} {value.shape} {(order := get_memory_order(value))}"
            yield value.detach().permute(order).cpu().contiguous().view(-1).view(torch.uint8).numpy()
        case np.ndarray() if not value.dtype.hasobject:
            yield from (f"{value.dtype} {value.shape}", np.ascontiguousarray(value))
        case Mapping() if value_type.__module__ in ("builtins", "collections"):
            yield from _iter_chunks(list(value.items()))
        case list() | tuple():
            yield str(len(value))
            for item in value:
                yield from _iter_chunks(item)
        case Graph():
            yield from _iter_graph_chunks(value)
        case BaseModel() if is_slimc_instance(value):
            yield value.model_dump_json()
        case _ if is_dataclass(value) and is_slimc_instance(value):
            yield from _iter_chunks([getattr(value, field.name) for field in fields(value)])
        case _ if value_type.__module__.startswith("torchvision.transforms."):
            yield from _iter_chunks((value_type.__module__, vars(value)))
        case set() if not value:  # every nn.Module has an empty set of non-persistent buffers
            pass
        case _:
            raise FingerprintError(getattr(value, "__name__", value_type.__name__))


def _iter_graph_chunks(graph: Graph) -> Iterator[Any]:
    yield repr((graph.signature, graph.implementations, graph.history))
    for node in graph.nodes:
        target = getattr(node.target, "__name__", node.target)
        yield repr((node.name, target, node.args, node.kwargs, node.meta.get("scope")))
    for name, module in graph.module.named_modules():
        if name:  # public attributes hold layer options and quantization parameters
            yield repr((name, type(module), sorted(item for item in vars(module).items() if item[0][0] != "_")))
    yield from _iter_chunks(graph.module.state_dict())


def get_data_identity(source: Any, data: DataSplits) -> Any:
    """Return the value to fingerprint for `data`, which was opened from `source`."""
    return (_hash_file_stats(data.files), data.file_labels) if data.files else _unwrap_data_source(source)


def _unwrap_data_source(source: Any) -> Any:
    """Return the contents of `source` if it is a known torch container, and otherwise `source` itself."""
    value_type = type(source)
    if value_type in (tuple, list) and len(source) == 2:
        return [_unwrap_data_source(part) for part in source]
    if value_type is torch_data.TensorDataset:
        return source.tensors
    if value_type is torch_data.Subset:
        return _unwrap_data_source(source.dataset), source.indices
    if value_type is torch_data.DataLoader and source.collate_fn is torch_data.default_collate:
        sampler: Any = source.batch_sampler.sampler if type(source.batch_sampler) is torch_data.BatchSampler else None
        if type(sampler) in (torch_data.SequentialSampler, torch_data.RandomSampler):
            return _unwrap_data_source(source.dataset), len(sampler.data_source)
    if f"{value_type.__module__}.{value_type.__name__}" == "torchvision.datasets.folder.ImageFolder":
        paths, labels = zip(*source.samples, strict=True)
        if source.loader.__module__ == value_type.__module__:
            return _hash_file_stats(paths), labels, source.transform, source.target_transform
    return source


def _hash_file_stats(paths: Sequence[str]) -> str:
    """Hash the path, size, mtime and ctime of each file in `paths`.

    Hashing the contents would take as long as an epoch, and every write to a file updates its ctime.
    """
    hasher = xxhash.xxh3_128()
    for path in paths:
        with suppress(OSError):  # an unreadable file is not part of the dataset either
            file_stat = os.stat(path)  # noqa: PTH116 - constructing a Path costs more than os.stat
            hasher.update(os.fsencode(f"{path} {file_stat.st_size} {file_stat.st_mtime_ns} {file_stat.st_ctime_ns}\0"))
    return hasher.hexdigest()
