"""Selection of the reader for a data source."""

import logging
import math
import os
from collections.abc import Sequence
from numbers import Number
from pathlib import Path
from typing import Any

from slimc.data.annotated import AnnotatedFiles
from slimc.data.datasets import open_python_data, probe_python_image_sizes, probe_python_tensor_shapes
from slimc.data.image_directory import open_image_directory, probe_file_image_sizes
from slimc.data.image_transform import CACHE_BYTES, ImageInput
from slimc.data.items import ItemConverter, is_array
from slimc.data.preprocessing import Preprocessing
from slimc.data.samples import DataSplits, LabelSpec, Shape
from slimc.data.synthetic import create_synthetic_data
from slimc.errors import InputError

logger = logging.getLogger(__name__)

MAX_SAMPLE_VALUES = 3 * 4096 * 4096
MAX_DEFAULT_IMAGE_SIDE = 640


def open_data(
    source: Any,
    *,
    input_shapes: Sequence[Shape],
    preprocessing: Preprocessing | None = None,
    class_names: Sequence[str] | None = None,
    seed: int = 0,
    cache_bytes: int = CACHE_BYTES,
    label_spec: LabelSpec | None = None,
    regression: bool = False,
) -> DataSplits:
    """Open a directory, a CSV file, a dataset, a data loader, tensors, or a (train, val) pair of them.

    If `source` is None, generate synthetic images. `input_shapes` include the batch dimension, whose size is ignored.
    `class_names` are in output order. With `regression`, the integers of a label table are targets, not classes.
    """
    shapes = [_validate_shape(tuple(shape)) for shape in input_shapes]
    sources = _unpack_splits(source, shapes)
    paths = _resolve_paths(sources)
    logger.debug("Opening %s: input_shapes=%s, label_spec=%s", paths or type(source).__name__, shapes, label_spec)
    if source is not None and not paths:
        return open_python_data(sources, ItemConverter(shapes, preprocessing, label_spec), class_names, seed)
    if len(shapes) != 1:
        raise InputError(
            f"The model has {len(shapes)} inputs, and slimc reads or generates images for only one. "
            "Pass data for all of them in Python: slimc.Plan(data=dataset), with items (input, input, label)."
        )
    image_input = ImageInput(shapes[0], preprocessing)
    if paths and label_spec is not None and label_spec.kind != "text":
        return AnnotatedFiles(paths, image_input, label_spec, class_names, []).open_splits(seed, cache_bytes)
    if paths:
        return open_image_directory(
            paths,
            image_input,
            class_names,
            seed,
            cache_bytes,
            text_labels=label_spec is not None,
            regression=regression,
        )
    return create_synthetic_data(image_input, class_names, seed, cache_bytes)


def find_common_image_size(source: Any) -> tuple[int, int] | None:
    """Return the (height, width) that all probed images share, unless it exceeds `MAX_DEFAULT_IMAGE_SIDE`."""
    if source is None:
        return None
    sources = _unpack_splits(source, shapes=None)
    paths = _resolve_paths(sources)
    sizes = probe_file_image_sizes(paths) if paths else probe_python_image_sizes(sources[0])
    size = sizes.pop() if len(sizes) == 1 else None
    return size if size and max(size) <= MAX_DEFAULT_IMAGE_SIDE else None


def infer_tensor_shapes(source: Any, input_count: int) -> list[Shape] | None:
    """Return the input shapes at batch size 1, or None unless `source` has float tensors of unambiguous shapes."""
    return probe_python_tensor_shapes(_unpack_splits(source, shapes=None)[0], input_count)


def _validate_shape(shape: Shape) -> Shape:
    if not shape or min(shape[1:], default=1) < 1 or math.prod(shape[1:]) > MAX_SAMPLE_VALUES:
        raise InputError(
            f"The input shape {shape} must have a batch dimension, positive sizes and at most {MAX_SAMPLE_VALUES:,} "
            "values in a sample. Correct --input-shape."
        )
    return shape


def _unpack_splits(source: Any, shapes: Sequence[Shape] | None) -> list[Any]:
    """Return `[train, val]` if `source` is such a pair, else `[source]`."""
    if not isinstance(source, tuple | list) or len(source) != 2:
        return [source]
    first, second = source
    if second is None:
        return [first]
    if is_array(first) and is_array(second):  # could also be two inputs, or inputs and labels
        one_input = shapes is None or (len(shapes) == 1 and first.ndim == len(shapes[0]))
        return [first, second] if one_input and first.shape[1:] == second.shape[1:] else [source]
    is_item = isinstance(first, tuple | list) and len(first) == 2 and isinstance(first[1], Number)
    return [source] if is_item else [first, second]


def _resolve_paths(sources: list[Any]) -> list[Path]:
    paths = [Path(source).expanduser() for source in sources if isinstance(source, str | os.PathLike)]
    if 0 < len(paths) < len(sources):
        raise InputError("The (train, val) pair mixes a path with a Python object. Give two paths or two objects.")
    return paths
