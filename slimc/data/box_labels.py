"""Conversion of box annotations to labels, in the model's class indices and input coordinates."""

from collections.abc import Hashable, Sequence

import numpy as np

from slimc.data.box_files import BoxAnnotations
from slimc.data.boxes import COLUMN_COUNT, filter_valid_boxes
from slimc.data.classes import normalize_class_name
from slimc.data.geometry import has_same_aspect_ratio
from slimc.data.image_files import read_oriented_size
from slimc.data.image_transform import ImageInput
from slimc.errors import InputError
from slimc.utils.text import format_truncated_list


class UnrelatedClassesError(InputError):
    """The classes of the annotations match the model's neither by name nor by count."""


def map_class_indices(
    boxes: BoxAnnotations, names: Sequence[str] | None, classes: range, notes: list[str]
) -> dict[Hashable, int]:
    """Map each dataset class to a model class index, or raise UnrelatedClassesError.

    `names` are the model's class names by index, and `classes` is the range of its foreground indices.
    """
    used = {key for objects in boxes.objects.values() for key in objects.classes}
    name_matches = _match_classes_by_name(boxes.names, names or (), classes)
    if name_matches and used <= set(name_matches):
        return name_matches
    in_order: dict[Hashable, int] = dict(enumerate(classes))
    if boxes.format == "YOLO" and len(boxes.names) in (0, len(classes)) and name_matches.items() <= in_order.items():
        if (max_index := max(used, default=0)) >= len(classes):  # type: ignore[type-var, operator]
            raise InputError(
                f"The labels have the class {max_index}, but the model has {len(classes)} classes. "
                "Class indices start at 0."
            )
        return in_order
    if used & set(name_matches) or (name_matches and len(boxes.names) == len(classes)):
        unknown = [boxes.names.get(key, key) for key in sorted(used - set(name_matches), key=str)]
        raise InputError(
            f"The data has classes that are not among the model's {format_truncated_list(names or ())}: "
            f"{format_truncated_list(unknown)}. "
            "Rename or remove them, or list all of the model's classes in output order with --classes."
        )
    for keys in (list(boxes.names), [key for key in boxes.names if key in used]):
        if len(keys) == len(classes) and boxes.format != "YOLO":
            order = [f"{index}={boxes.names[key]}" for key, index in zip(keys, classes, strict=True)]
            notes.append(f"Classes in dataset order (override with --classes): {format_truncated_list(order, 20)}.")
            return dict(zip(keys, classes, strict=True))
    if boxes.format == "COCO" and classes.stop == max(boxes.names) + 1 and used <= set(classes):  # type: ignore[type-var, operator]
        notes.append("The COCO category ids are used as the model's class indices.")
        return {index: index for index in classes}
    raise UnrelatedClassesError(
        f"The data has {len(boxes.names)} classes and the model {len(classes)}. "
        "List all of the model's classes in order with --classes."
    )


def _match_classes_by_name(
    data_names: dict[Hashable, str], names: Sequence[str], classes: range
) -> dict[Hashable, int]:
    """Map dataset classes to model indices by name. An exact match takes precedence: a and A may be distinct."""
    model_classes = [(names[index], index) for index in reversed(classes) if names]
    exact_indices, normalized_indices = (
        dict(model_classes),
        {normalize_class_name(name): index for name, index in model_classes},
    )
    normalized_names = {key: (name, normalize_class_name(name)) for key, name in data_names.items()}
    return {
        key: exact_indices.get(name, normalized_indices[normalized_name])
        for key, (name, normalized_name) in normalized_names.items()
        if normalized_name in normalized_indices
    }


def transform_annotations(
    boxes: BoxAnnotations, class_indices: dict[Hashable, int], image_input: ImageInput, notes: list[str]
) -> dict[str, np.ndarray]:
    """Return the box rows of each image in input coordinates, after the image's resize transform."""
    rows, size_mismatches, dropped_count = {}, [], 0
    for path, objects in boxes.objects.items():
        size = read_oriented_size(path)[::-1]
        reference_size = objects.reference_size or size
        if reference_size != (1, 1) and not has_same_aspect_ratio(reference_size, size):
            size_mismatches.append(f"{path} is {size[0]}x{size[1]}, not {reference_size[0]:g}x{reference_size[1]:g}")
            continue
        corners = np.reshape(objects.corners, (-1, 4)) * np.tile(np.divide(size, reference_size), 2)
        classes = [class_indices[key] for key in objects.classes]
        table = np.column_stack([image_input.compute_transform(size).transform_boxes(corners), classes, objects.kinds])
        rows[path] = filter_valid_boxes(table.reshape(-1, COLUMN_COUNT), path)
        dropped_count += len(table) - len(rows[path])
    if not rows:
        raise InputError(
            f"The aspect ratio of every image differs from its annotation: {format_truncated_list(size_mismatches, 3)}."
        )
    if size_mismatches:
        notes.append(
            f"Skipped the boxes of {len(size_mismatches)} image(s) whose aspect ratio differs from the annotation: "
            f"{format_truncated_list(size_mismatches)}."
        )
    if dropped_count:
        notes.append(f"Skipped {dropped_count} box(es) that are duplicates or have zero area in the input.")
    return rows
