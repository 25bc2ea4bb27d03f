"""Adapters for datasets, data loaders, iterables and tensors passed in Python."""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain, islice
from numbers import Integral
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image
from torch.utils import data as torch_data

from slimc.data.duplicates import get_class_indices
from slimc.data.items import ItemConverter, is_array, split_inputs_and_label
from slimc.data.samples import Batch, DataSplits, SampleReader, Samples, Shape, check_finite_values
from slimc.data.signatures import compute_signatures
from slimc.data.splitting import MAX_SCANNED_SAMPLES, Contents, SplitSource, merge_contents, select_splits
from slimc.data.streams import StreamReader
from slimc.errors import InputError

logger = logging.getLogger(__name__)

_PROBE_ITEM_COUNT = 16
_SCAN_BATCH_VALUES = 2**20
_MAX_SCANNED_VALUES = 2**28  # of a dataset that is not in memory: about 1,800 images of 224x224
_MAX_SAMPLER_EPOCHS = 8  # bounds the iteration of an infinite sampler
_WHOLE_DATASET_SAMPLERS = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.DistributedSampler,
)


@dataclass(frozen=True)
class _SourceView:
    """The samples at `positions` of `origin`, the dataset underlying any Subset or DataLoader wrappers."""

    reader: SampleReader
    positions: np.ndarray
    origin: Any
    loader: torch_data.DataLoader | None = None

    def to_samples(self) -> Samples:
        return Samples(self.reader, self.positions)


class _IndexedReader:
    def __init__(self, fetch_batch: Callable[[Sequence[int]], Batch], positions: np.ndarray, source_name: str) -> None:
        self._fetch_batch, self._source_name = fetch_batch, source_name
        probed = np.resize(positions[:: max(1, len(positions) // _PROBE_ITEM_COUNT)], _PROBE_ITEM_COUNT).tolist()
        random_state = torch.get_rng_state()
        first, second = fetch_batch(probed), fetch_batch(probed)
        self.labelled = first.labels is not None
        # A low-probability transform may leave both reads equal, but it still advances the RNG.
        consumed_rng = not torch.equal(random_state, torch.get_rng_state())
        self.repeatable = not consumed_rng and all(map(torch.equal, first.inputs, second.inputs, strict=True))

    def read_batch(self, positions: Sequence[int]) -> Batch:
        batch = self._fetch_batch(positions)
        if self.labelled and batch.labels is None:
            raise InputError(
                "Some samples have no label, or a label of a different shape. All labels must have the same shape."
            )
        if len(batch.inputs[0]) != len(positions):
            raise InputError(
                f"The loader's collate_fn returned {len(batch.inputs[0])} samples for {len(positions)} items. "
                "Pass iter(loader) to use its batches unchanged."
            )
        check_finite_values(batch, positions, self._source_name)
        return batch


def open_python_data(
    sources: Sequence[Any], converter: ItemConverter, class_names: Sequence[str] | None, seed: int
) -> DataSplits:
    """Open `sources`: either one source to split, or a training source and a validation source."""
    notes: list[str] = []
    evidence: list[str] = []
    if len(sources) == 2 and sources[0] is sources[1]:
        sources = sources[:1]
    with torch.random.fork_rng(devices=[]):  # shuffling loaders must give the same samples for the same seed
        torch.default_generator.manual_seed(seed % 2**64)
        source_names = ["data"] if len(sources) == 1 else ["training data", "validation data"]
        views = [
            _open_source(source, converter, name, notes) for source, name in zip(sources, source_names, strict=True)
        ]
        train, val = _create_disjoint_splits(views, converter, seed, notes, evidence)
    label_error = converter.dropped_labels and (
        f"The labels are {converter.dropped_labels}, not one tensor for each sample. Return class indices or tensors "
        "of one shape, or set the task that they are for."
    )
    if not val.repeatable:
        notes.append(
            "The validation data has random transforms, so scores vary. Pass a separate validation set without them."
        )
    names = class_names if class_names is not None else getattr(views[0].origin, "classes", None)
    return DataSplits(
        train=train,
        val=val,
        kind="labelled" if val.labelled else "unlabelled",
        class_names=[str(name) for name in names] if isinstance(names, Iterable) else None,
        preprocessing=converter.applied_preprocessing,
        notes=notes,
        evidence=evidence,
        label_error=label_error,
    )


def probe_python_image_sizes(source: Any) -> set[tuple[int, int]]:
    return {size for (image,) in _peek_inputs(source, 1) if (size := _get_image_size(image))}


def probe_python_tensor_shapes(source: Any, input_count: int) -> list[Shape] | None:
    """Return the input shapes at batch size 1 if the first few items are float tensors of equal shapes.

    Return None for a plain list, whose elements could be samples or batches.
    """
    is_batched = getattr(source, "batch_sampler", None) is not None or _is_arrays(source)
    if not is_batched and not isinstance(source, torch_data.Dataset):
        return None
    shapes = set()
    for inputs in _peek_inputs(source, input_count):
        if not all(is_array(x) and "float" in str(x.dtype) and (is_batched or x.ndim < 4) for x in inputs):
            return None
        shapes.add(tuple((1, *x.shape[is_batched:]) for x in inputs))
    return list(shapes.pop()) if len(shapes) == 1 else None


def _is_arrays(source: Any) -> bool:
    return is_array(source) or (isinstance(source, tuple) and all(map(is_array, source)))


def _peek_inputs(source: Any, input_count: int) -> list[list[Any]]:
    """Return the inputs of the first few items or batches; [] for an iterator, which peeking would consume."""
    if isinstance(source, Iterator):
        return []
    if isinstance(source, torch_data.DataLoader) and source.batch_sampler is not None and _is_map_style(source.dataset):
        elements: Iterable[Any] = (source.collate_fn([item]) for item in _peek_items(source.dataset))
    else:
        elements = [source] if _is_arrays(source) else _peek_items(source)
    try:
        with torch.random.fork_rng(devices=[]):
            return [split_inputs_and_label(element, input_count)[0] for element in elements]
    except (InputError, LookupError) as error:  # open_data reports the error
        logger.debug("Cannot probe the inputs of a %s: %s", type(source).__name__, error)
        return []


def _peek_items(source: Any) -> Iterator[Any]:
    if _is_map_style(source):
        yield from (source[index] for index in range(min(len(source), _PROBE_ITEM_COUNT)))
    elif isinstance(source, Iterable):
        yield from islice(source, 1)


def _get_image_size(image: Any) -> tuple[int, int] | None:
    if isinstance(image, Image.Image):
        return image.height, image.width
    if image.ndim < 3:
        return None
    channels_last = image.shape[-3] > 4 >= image.shape[-1]
    height, width = image.shape[-3:-1] if channels_last else image.shape[-2:]
    return height, width


def _open_source(source: Any, converter: ItemConverter, source_name: str, notes: list[str]) -> _SourceView:
    if _is_columns(source, converter):
        return _open_columns(source, converter, source_name)
    loader = source if isinstance(source, torch_data.DataLoader) else None
    dataset: Any = source if loader is None else loader.dataset
    if _is_map_style(dataset):
        if len(dataset) == 0:
            raise InputError("The dataset is empty. Check its directory and filters.")
        positions = np.arange(len(dataset)) if loader is None else _find_sampled_positions(loader)
        if positions is not None and not (loader is None and converter.is_batch(dataset[0])):
            return _open_dataset(dataset, positions, loader, converter, source_name)
        if loader is None:
            source = (dataset[index] for index in range(len(dataset)))
    if not isinstance(source, Iterable) or isinstance(source, Mapping | str):
        raise InputError(
            f"Cannot use a {type(source).__name__} as data. "
            "Pass a directory, a Dataset, a DataLoader or tensors, or a (train, val) pair of them."
        )
    logger.debug("Copying a %s to a temporary file: it has no random access", type(source).__name__)
    reader = StreamReader(source, converter, source_name, notes)
    if reader.sample_count == 0:
        raise InputError("The data yields no samples. If it is an iterator, pass one that is not exhausted.")
    return _SourceView(
        reader, np.arange(reader.sample_count), dataset if loader is not None and not _is_map_style(dataset) else reader
    )


def _is_map_style(dataset: Any) -> bool:
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return indexable and not isinstance(dataset, torch_data.IterableDataset | Mapping | str)


def _is_columns(source: Any, converter: ItemConverter) -> bool:
    """Return whether `source` is one array per input, and optionally one of labels, rather than a list of items."""
    if isinstance(source, tuple | list) and source and all(map(is_array, source)):
        same_shape = all(column.shape[1:] == source[0].shape[1:] for column in source)
        return isinstance(source, tuple) or not same_shape
    return is_array(source)


def _open_columns(source: Any, converter: ItemConverter, source_name: str) -> _SourceView:
    columns = [source] if is_array(source) else list(source)
    lengths = {len(column) if column.ndim else 0 for column in columns}
    if len(lengths) > 1 or 0 in lengths:
        shapes = ", ".join(str(tuple(column.shape)) for column in columns)
        raise InputError(f"The data's tensors have the shapes {shapes}. Each needs one row for every sample.")
    positions = np.arange(lengths.pop())

    def fetch_batch(batch_positions: Sequence[int]) -> Batch:
        return converter.convert_batch([column[list(batch_positions)] for column in columns])

    origin = torch_data.TensorDataset()
    origin.tensors = tuple(columns)
    return _SourceView(_IndexedReader(fetch_batch, positions, source_name), positions, origin)


def _open_dataset(
    dataset: Any,
    positions: np.ndarray,
    loader: torch_data.DataLoader | None,
    converter: ItemConverter,
    source_name: str,
) -> _SourceView:
    while type(dataset) is torch_data.Subset:
        positions = np.asarray(dataset.indices, dtype=np.int64)[positions] % len(dataset.dataset)  # type: ignore[arg-type]
        dataset = dataset.dataset
    collate = None if loader is None or loader.collate_fn is torch_data.default_collate else loader.collate_fn

    def fetch_batch(batch_positions: Sequence[int]) -> Batch:
        items = [dataset[position] for position in batch_positions]
        return converter.convert_items(items) if collate is None else converter.convert_batch(collate(items))

    positions = np.unique(positions)
    return _SourceView(_IndexedReader(fetch_batch, positions, source_name), positions, dataset, loader)


def _find_sampled_positions(loader: torch_data.DataLoader) -> np.ndarray | None:
    """Return the dataset indices that `loader` visits, or None if they are known only by iterating over it."""
    if loader.batch_sampler is None:
        return None
    item_count = len(loader.dataset)  # type: ignore[arg-type]
    sampler: Any = loader.batch_sampler
    sampler = sampler.sampler if type(sampler) is torch_data.BatchSampler else chain.from_iterable(sampler)
    if type(sampler) in _WHOLE_DATASET_SAMPLERS:
        return np.arange(len(getattr(sampler, "data_source", range(item_count))))
    if type(sampler) is torch_data.WeightedRandomSampler:
        return np.flatnonzero(sampler.weights.numpy())
    keys = {key.item() if is_array(key) else key for key in islice(sampler, _MAX_SAMPLER_EPOCHS * item_count)}
    return np.array(sorted(keys)) if keys and all(isinstance(key, Integral) for key in keys) else None


def _create_disjoint_splits(
    views: list[_SourceView], converter: ItemConverter, seed: int, notes: list[str], evidence: list[str]
) -> tuple[Samples, Samples]:
    compared = [_remove_augmentation(views[0], views[-1], converter), *views[1:]]
    if not all(view.reader.repeatable for view in compared):
        evidence.append("The data has random transforms, so repeated samples may be undetected.")
    sample_values = sum(math.prod(shape[1:]) for shape in converter.shapes)
    sources = []
    for view, compared_view in zip(views, compared, strict=True):
        is_shared = _has_same_origin(view.origin, views[0].origin)
        is_loaded = isinstance(view.reader, StreamReader) or isinstance(view.origin, torch_data.TensorDataset)
        sources.append(
            SplitSource(
                keys=(view.positions if is_shared else -1 - view.positions).tolist(),
                classes=_get_known_classes(view),
                read_contents=partial(_read_contents, compared_view.to_samples(), sample_values),
                scan_limit=MAX_SCANNED_SAMPLES if is_loaded else _MAX_SCANNED_VALUES // sample_values,
            )
        )
    train, val = (
        views[source_index].to_samples().select_subset(indices).assign_groups(groups)
        for source_index, indices, groups in select_splits(sources, seed, notes, evidence)[:2]
    )
    return train, val


def _remove_augmentation(train: _SourceView, val: _SourceView, converter: ItemConverter) -> _SourceView:
    """Return `train` with the transforms of `val`, if both are datasets of one torchvision-style class."""
    if train is val or type(train.origin) is not type(val.origin) or not hasattr(train.origin, "transform"):
        return train
    dataset = copy.copy(train.origin)
    for name in {"transform", "transforms"} & set(getattr(val.origin, "__dict__", ())):
        setattr(dataset, name, getattr(val.origin, name))
    return _open_dataset(dataset, train.positions, val.loader, converter, "training data")


def _read_contents(samples: Samples, sample_values: int, indices: np.ndarray) -> Contents:
    parts = []
    for batch_indices in batched(indices.tolist(), max(1, _SCAN_BATCH_VALUES // sample_values), strict=False):
        batch = samples.read_batch(batch_indices)
        values = torch.cat([tensor.reshape(len(tensor), -1) for tensor in batch.inputs], dim=1).contiguous().numpy()
        classes = get_class_indices(batch.labels, len(values))
        parts.append(Contents(compute_signatures(batch.inputs), classes, list(map(xxhash.xxh3_128_digest, values))))
    return merge_contents(parts)


def _has_same_origin(first: Any, second: Any) -> bool:
    if isinstance(first, torch_data.TensorDataset) and isinstance(second, torch_data.TensorDataset):
        return first.tensors[0] is second.tensors[0]
    # A manual split commonly uses two ImageFolders over one directory, each with its own transform.
    files = getattr(first, "samples", None), getattr(second, "samples", None)
    return first is second or (all(isinstance(file_list, list) for file_list in files) and _has_same_files(*files))


def _has_same_files(first: Any, second: Any) -> bool:
    return bool(first) and isinstance(first[0], tuple) and isinstance(first[0][0], str) and first == second


def _get_known_classes(view: _SourceView) -> np.ndarray | None:
    """Return the class of each sample, or None if that would require reading the samples."""
    origin = view.origin
    targets = origin.tensors[-1] if isinstance(origin, torch_data.TensorDataset) else getattr(origin, "targets", None)
    if isinstance(targets, torch.Tensor):
        targets = targets.tolist() if targets.ndim == 1 else None
    if not isinstance(targets, list | np.ndarray) or len(targets) <= view.positions.max():
        return None
    return np.array(targets)[view.positions] if all(isinstance(target, Integral) for target in targets) else None
