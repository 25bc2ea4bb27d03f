"""Encoding of raw label strings as model output indices or regression targets."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal

import torch

from slimc.data.layouts import ImageListing
from slimc.data.numeric_labels import check_numeric_labels, normalize_numbers
from slimc.errors import InputError
from slimc.utils.text import format_truncated_list

MAX_CLASS_NUMBER = 100_000
_MAX_CLASSES_IN_NOTE = 20


def encode_labels(
    listings: Sequence[ImageListing], class_names: Sequence[str] | None, notes: list[str], *, regression: bool = False
) -> tuple[list[torch.Tensor | None], list[str] | None]:
    """Return the label tensor of each listing, and the class names in output order.

    The first labelled listing determines the class order. With `regression`, integers are targets rather than classes.
    """
    labelled = [listing for listing in listings if listing.labels is not None]
    names = None if class_names is None else [str(name) for name in class_names]
    if not labelled:
        return [None] * len(listings), names
    raw_labels = sorted({label for listing in labelled for label in listing.labels or ()})
    values: dict[str, int] | dict[str, float]
    if labelled[0].class_directories:
        values, names = _encode_by_name(raw_labels, labelled[0].class_directories, names, notes)
    elif names is not None and set(raw_labels) <= set(names):
        values, names = _encode_by_name(raw_labels, raw_labels, names, notes)
    elif (numbers := normalize_numbers(raw_labels)) is not None:
        if regression or not all(float(number).is_integer() for number in numbers.values()):
            values, names = _parse_regression_targets(numbers, notes), None
        else:
            values, names = _encode_by_number(numbers, names, notes)
    else:
        if names is None:
            _check_label_typos(raw_labels)
        values, names = _encode_by_name(raw_labels, raw_labels, names, notes)
    labels = [
        None if listing.labels is None else torch.tensor([values[label] for label in listing.labels])
        for listing in listings
    ]
    return labels, names


def _encode_by_name(
    raw_labels: list[str], data_classes: list[str], names: list[str] | None, notes: list[str]
) -> tuple[dict[str, int], list[str]]:
    order = names or data_classes
    if (
        names
        and len(names) == len(data_classes)
        and not set(map(normalize_class_name, names)) & set(map(normalize_class_name, data_classes))
    ):
        order = data_classes  # such as ImageNet's n01440764 for "tench"
        notes.append("No label matches a class name, so the names were assigned to the labels in lexicographic order.")
    duplicates = [name for name, count in Counter(order).items() if count > 1 and name in raw_labels]
    if duplicates:
        raise InputError(
            f"The class names contain duplicates: {format_truncated_list(duplicates)}. "
            "List each name once in --classes."
        )
    normalized_indices = {normalize_class_name(name): class_index for class_index, name in enumerate(order)}
    exact_indices = {name: class_index for class_index, name in enumerate(order)}
    if unknown := [label for label in raw_labels if normalize_class_name(label) not in normalized_indices]:
        raise InputError(
            f"The data has labels that are not among the classes {format_truncated_list(order)}: "
            f"{format_truncated_list(unknown)}. "
            "Rename or remove them, or list all of the model's classes in output order with --classes."
        )
    mapping = [f"{class_index}={name}" for class_index, name in enumerate(order)]
    source = "in lexicographic order (override with --classes)" if order is data_classes else "in the order given"
    notes.append(f"Classes {source}: {format_truncated_list(mapping, _MAX_CLASSES_IN_NOTE)}.")
    return {
        label: exact_indices.get(label, normalized_indices[normalize_class_name(label)]) for label in raw_labels
    }, names or data_classes


def _encode_by_number(
    spellings: dict[str, str], names: list[str] | None, notes: list[str]
) -> tuple[dict[str, int], list[str]]:
    numbers = {label: int(Decimal(spelling)) for label, spelling in spellings.items()}
    distinct = sorted(set(numbers.values()))
    if names is not None and distinct[0] >= 0 and distinct[-1] < len(names):
        notes.append("The labels are output indices.")
        return numbers, names
    if names is None and distinct[0] == 0 and distinct[-1] < MAX_CLASS_NUMBER:
        notes.append("The labels are output indices.")
        return numbers, [str(number) for number in range(distinct[-1] + 1)]
    if names is not None and len(names) != len(distinct):
        raise InputError(
            f"The labels range from {distinct[0]} to {distinct[-1]}, but there are {len(names)} classes. "
            "Number them from 0, or list the labels in output order with --classes."
        )
    rank = {number: class_index for class_index, number in enumerate(distinct)}
    mapping = [f"{class_index}={number}" for number, class_index in rank.items()]
    notes.append(
        f"Classes in numeric order (override with --classes): {format_truncated_list(mapping, _MAX_CLASSES_IN_NOTE)}."
    )
    return {label: rank[number] for label, number in numbers.items()}, names or list(map(str, distinct))


def _parse_regression_targets(spellings: dict[str, str], notes: list[str]) -> dict[str, float]:
    targets = {label: float(spelling) for label, spelling in spellings.items()}
    if overflowing := [label for label, target in targets.items() if abs(target) > torch.finfo(torch.float32).max]:
        raise InputError(f"The label {overflowing[0]!r} is outside the range of float32. Correct it.")
    notes.append(f"The labels are regression targets from {min(targets.values()):g} to {max(targets.values()):g}.")
    return targets


def _check_label_typos(raw_labels: list[str]) -> None:
    """Raise InputError for a likely typo, which would become an extra class and shift all later indices."""
    check_numeric_labels(raw_labels)
    seen: dict[str, str] = {}
    for label in raw_labels:
        other = seen.setdefault(normalize_class_name(label), label)
        if other != label:
            raise InputError(
                f"The labels {other!r} and {label!r} may be one class or two. "
                "Use one spelling, or list the model's classes with --classes."
            )


def normalize_class_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").rstrip(".,;").split())
