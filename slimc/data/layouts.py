"""Detection of a directory's layout: its images, splits and labels."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

from slimc.data.file_matching import (
    IMAGE_DIRECTORIES,
    MASK_DIRECTORIES,
    list_annotation_directory_names,
    normalize_filename,
)
from slimc.data.image_files import IMAGE_SUFFIXES, MAX_DIRECTORY_DEPTH, find_images, is_image_name, list_directory
from slimc.data.label_table import TABLE_SUFFIXES, LabelRow, NotALabelTableError, UnusableLabelsError, read_label_table
from slimc.data.output_detection import is_output_directory
from slimc.data.split_names import SPLITS, parse_split_name
from slimc.errors import InputError
from slimc.utils.text import format_truncated_list

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageListing:
    """Image paths and their raw labels. `class_directories` includes empty directories.

    `is_test` marks a held-out split that the data names as its test split.
    """

    paths: list[str]
    labels: list[str] | None = None
    class_directories: list[str] = field(default_factory=list)
    is_test: bool = False
    label_error: str | None = None  # why a table of labels for these images cannot be used


def list_images(
    source: Path, notes: list[str], _depth: int = 0, *, use_tables: bool = True
) -> tuple[ImageListing, ImageListing | None]:
    """Return the training images under `source`, and its validation images, or else its test images.

    `use_tables=False` is for box and mask datasets: label tables are not read, mask directories are excluded, and
    sibling directories, which may hold the annotations, are not reported as ignored.
    """
    if not source.is_dir():
        return _list_explicit_table(source, notes)
    subdirectories, names = list_directory(source)
    subdirectories = [directory for directory in subdirectories if not is_output_directory(directory)]
    table_paths = [source / name for name in names if use_tables and name.lower().endswith(TABLE_SUFFIXES)]
    label_errors: list[str] = []
    if table_listings := _list_discovered_tables(table_paths, notes, label_errors):
        return table_listings
    train, held_out = _list_directories(source, subdirectories, names, notes, _depth, use_tables=use_tables)
    if label_errors and train.labels is None:
        train = replace(train, label_error=label_errors[0])
    return train, held_out


def _list_directories(
    source: Path, subdirectories: list[Path], names: list[str], notes: list[str], _depth: int, *, use_tables: bool
) -> tuple[ImageListing, ImageListing | None]:
    if not use_tables:
        mask_directory_names = {
            name
            for directory in subdirectories
            for name in list_annotation_directory_names(directory.name, MASK_DIRECTORIES)
        }
        subdirectories = [
            directory for directory in subdirectories if normalize_filename(directory.name) not in mask_directory_names
        ]
    top_level_images = [str(source / name) for name in names if is_image_name(name)]
    image_directories = [directory for directory in subdirectories if any(find_images(directory))]
    if not top_level_images and not image_directories:
        raise InputError(
            f"{source} contains no images. Set --data to a directory of {', '.join(IMAGE_SUFFIXES)} files."
        )
    if _depth > MAX_DIRECTORY_DEPTH:
        logger.debug("Listing %s as unlabelled images: it is nested %d directories deep", source, _depth)
        return ImageListing(list(find_images(source))), None

    by_split = _group_by_split(image_directories)
    # A "train" directory with no subdirectories and no other split is a class (the vehicle).
    if "train" in by_split and (len(by_split) > 1 or list_directory(by_split["train"])[0]):
        train = list_single_split(by_split["train"], notes, _depth + 1, use_tables=use_tables)
        held_out = by_split.get("val") or by_split.get("test")
        if held_out is None:
            return train, None
        is_test = "val" not in by_split
        split_name = "test" if is_test else "validation"
        notes.append(f"Training images are from {by_split['train']}, {split_name} images from {held_out}.")
        return train, replace(list_single_split(held_out, notes, _depth + 1, use_tables=use_tables), is_test=is_test)

    inner = [
        directory for directory in image_directories if directory.name.lower() in IMAGE_DIRECTORIES
    ] or image_directories
    if len(inner) == 1 and not top_level_images:
        if use_tables and (others := [directory.name for directory in subdirectories if directory != inner[0]]):
            notes.append(f"Read the images in {inner[0]} and ignored its siblings {format_truncated_list(others)}.")
        return list_images(inner[0], notes, _depth + 1, use_tables=use_tables)
    return _list_class_directories(subdirectories, top_level_images, notes), None


def list_single_split(source: Path, notes: list[str], _depth: int = 0, *, use_tables: bool = True) -> ImageListing:
    """List a directory or label table that must contain exactly one split."""
    listing, held_out = list_images(source, notes, _depth, use_tables=use_tables)
    if held_out is not None:
        raise InputError(f"{source} is used as one split but contains several. Pass it as the only data source.")
    return listing


def _group_by_split(paths: list[Path]) -> dict[str, Path]:
    by_split: dict[str, Path] = {}
    for split in SPLITS:
        candidates = [path for path in paths if parse_split_name(path.name if path.is_dir() else path.stem) == split]
        candidates = [path for path in candidates if path.stem.lower() == split] or candidates
        if len(candidates) == 1:
            by_split[split] = candidates[0]
        elif candidates and by_split:
            raise InputError(
                f"{format_truncated_list(candidates)} could each be the {split} split. Name the correct one '{split}'."
            )
    return by_split


def _list_class_directories(directories: list[Path], top_level_images: list[str], notes: list[str]) -> ImageListing:
    files = {directory.name: list(find_images(directory)) for directory in directories}
    paths = [path for class_paths in files.values() for path in class_paths]
    if len(top_level_images) >= len(paths) or len(directories) < 2:
        return ImageListing(top_level_images + paths)
    if top_level_images:
        notes.append(
            f"Ignored {len(top_level_images)} image(s) outside the class directories: "
            f"{format_truncated_list(top_level_images)}."
        )
    return ImageListing(paths, [name for name, class_paths in files.items() for _ in class_paths], list(files))


def _list_explicit_table(path: Path, notes: list[str]) -> tuple[ImageListing, ImageListing | None]:
    if not path.exists():
        raise InputError(f"The data {path} does not exist. Set --data to a directory of images.")
    if not path.is_file() or not path.name.lower().endswith((*TABLE_SUFFIXES, ".txt")):
        raise InputError(f"The data {path} is neither a directory nor a CSV file. Set --data to a directory of images.")
    return _split_rows(read_label_table(path, notes, named_by_user=True))


def _list_discovered_tables(
    paths: list[Path], notes: list[str], label_errors: list[str]
) -> tuple[ImageListing, ImageListing | None] | None:
    tables: dict[Path, list[LabelRow]] = {}
    table_notes: dict[Path, list[str]] = {path: [] for path in paths}
    for path in paths:
        try:
            tables[path] = read_label_table(path, table_notes[path], named_by_user=False)
        except NotALabelTableError as error:
            notes.append(f"Ignored a table. {error}")
            if isinstance(error, UnusableLabelsError):
                label_errors.append(str(error))
    if not tables:
        return None
    by_split = _group_by_split(list(tables))
    if len(tables) > 1 and "train" not in by_split:
        raise InputError(f"{format_truncated_list(list(tables))} all contain labels. Pass one of them as --data.")
    train = by_split.get("train") or next(iter(tables))
    notes += table_notes[train]
    held_out = by_split.get("val") or by_split.get("test")
    if held_out is None or held_out == train:
        return _split_rows(tables[train])
    notes += table_notes[held_out]
    return _create_listing(tables[train]), _create_listing(tables[held_out], is_test="val" not in by_split)


def _split_rows(rows: list[LabelRow]) -> tuple[ImageListing, ImageListing | None]:
    train, val, test = ([row for row in rows if row.split == split] for split in SPLITS)
    if not train or not (val or test) or any(row.split is None for row in rows):
        return _create_listing(rows), None
    return _create_listing(train), _create_listing(val or test, is_test=not val)


def _create_listing(rows: list[LabelRow], *, is_test: bool = False) -> ImageListing:
    return ImageListing([row.path for row in rows], [row.label for row in rows], is_test=is_test)
