"""Splits defined by list files: YOLO data.yaml and Pascal VOC ImageSets."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import pydantic
import yaml

from slimc.data.file_matching import find_path_ignoring_case, normalize_filename
from slimc.data.image_files import find_images, is_image_name, list_directory
from slimc.data.layouts import ImageListing
from slimc.data.split_names import parse_split_name
from slimc.errors import InputError
from slimc.utils.files import read_lines, read_text
from slimc.utils.text import format_truncated_list

YAML_SUFFIXES = (".yaml", ".yml")
MAX_YAML_BYTES = 2**20
MAX_LIST_BYTES = 128 * 2**20
type _CandidatePath = tuple[Path, tuple[str, ...]]  # a base directory, and path components relative to it


class DataYaml(pydantic.BaseModel):
    """The paths and class names of a data.yaml. Other keys, including `download`, are ignored."""

    file: Path
    path: str = ""
    train: str | list[str] = ""
    val: str | list[str] = pydantic.Field("", validation_alias=pydantic.AliasChoices("val", "valid", "validation"))
    test: str | list[str] = ""
    names: list[str] | dict[int, str] = []

    @classmethod
    def find_in(cls, source: Path) -> DataYaml | None:
        """Parse `source` if it is a YAML file, or else the YAML file in that directory that defines classes."""
        if not source.is_dir():
            return (
                cls._from_mapping(source, _read_yaml_mapping(source))
                if source.name.lower().endswith(YAML_SUFFIXES)
                else None
            )
        files = [source / name for name in list_directory(source)[1] if name.lower().endswith(YAML_SUFFIXES)]
        files = [file for file in files if file.stem.lower() in ("data", "dataset")][:1] or files
        mappings = {file: keys for file in files if {"names", "nc"} & set(keys := _read_yaml_mapping(file))}
        if len(mappings) > 1:
            raise InputError(
                f"{format_truncated_list(list(mappings))} all describe a dataset. Pass one of them as --data."
            )
        return next((cls._from_mapping(*pair) for pair in mappings.items()), None)

    @classmethod
    def _from_mapping(cls, file: Path, keys: dict[str, Any]) -> DataYaml:
        try:
            return cls.model_validate(
                {key: value for key, value in keys.items() if value not in ("", "null", "~")} | {"file": file}
            )
        except pydantic.ValidationError as error:
            raise InputError(f"{file} has an invalid value for '{error.errors()[0]['loc'][0]}'.") from None

    @property
    def class_names(self) -> dict[int, str]:
        return dict(enumerate(self.names)) if isinstance(self.names, list) else dict(sorted(self.names.items()))

    def list_splits(self) -> list[ImageListing]:
        splits = (self.train, False), (self.val or self.test, not self.val)
        return [ImageListing(self._list_images(entries), is_test=is_test) for entries, is_test in splits if entries]

    def _list_images(self, entries: str | list[str]) -> list[str]:
        entries = [entries] if isinstance(entries, str) else entries
        return [image for entry in entries for image in self._list_entry_images(entry)]

    def _list_entry_images(self, entry: str) -> list[str]:
        candidates = list(self._list_candidate_paths(entry, self.file.parent))
        # Paths written on Windows may differ in case from the directory names.
        case_insensitive_matches = (
            find_path_ignoring_case(base, *parts)
            for base, parts in candidates
            if os.path.isdir(base)  # noqa: PTH112
        )
        path = _find_first_existing(candidates) or next(filter(None, case_insensitive_matches), None)
        if path is None:
            raise InputError(
                f"{self.file} names {entry}, which does not exist. Use paths relative to the file's directory."
            )
        if path.is_dir():
            images = list(find_images(path))
        else:  # missing images are reported later, by validation
            lines = read_lines(path, "image list", MAX_LIST_BYTES)
            images = [
                str(_find_first_existing(self._list_candidate_paths(line, path.parent)) or path.parent / line)
                for _, line in lines
            ]
        if not images:
            raise InputError(f"{self.file} names {entry}, which contains no images.")
        return images

    def _list_candidate_paths(self, entry: str, base_directory: Path) -> Iterator[_CandidatePath]:
        """Yield the candidate locations of `entry`, including its suffixes, since it may be another machine's path."""
        parts, root = (PurePosixPath(text.replace("\\", "/")).parts for text in (entry, self.path))
        directory = self.file.parent
        parent_directory = directory.parent if directory.name not in ("", "..") else directory.resolve().parent
        bases = (
            (directory.joinpath(*root), base_directory)
            if base_directory == directory
            else (base_directory, directory.joinpath(*root))
        )
        # A final component such as "images" does not identify a split, so it is not tried alone.
        suffix_count = len(parts) if parts and parse_split_name(parts[-1]) else max(1, len(parts) - 1)
        return (
            (base, parts[start:])
            for start in range(suffix_count)
            for base in (*bases, parent_directory.joinpath(*root))
        )


def _find_first_existing(candidates: Iterable[_CandidatePath]) -> Path | None:
    paths = (base.joinpath(*parts) for base, parts in candidates)
    return next(filter(os.path.exists, paths), None)  # Path.exists raises on long names


def _read_yaml_mapping(file: Path) -> dict[str, Any]:
    try:  # BaseLoader constructs only strings, lists and mappings, so a class named "no" stays a string
        content = yaml.load(read_text(file, "dataset file", MAX_YAML_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    return {key.lower(): value for key, value in content.items()} if isinstance(content, dict) else {}


def read_listed_splits(source: Path, image_set: str, notes: list[str]) -> list[ImageListing]:
    """Return the images of the one or two splits that a list file defines, or [] if there is no such file.

    `image_set` is the subdirectory of VOC's ImageSets: "Main" or "Segmentation".
    """
    if (data_yaml := DataYaml.find_in(source)) and (splits := data_yaml.list_splits()):
        notes.append(f"Read the splits from {data_yaml.file}.")
        return splits
    if not source.is_dir():
        return []
    roots = [root for root in (source, *list_directory(source)[0]) if find_path_ignoring_case(root, "ImageSets")]
    return _read_voc_image_sets(roots[0], image_set, notes) if roots[:1] == [source] or len(roots) == 1 else []


def _read_voc_image_sets(root: Path, image_set: str, notes: list[str]) -> list[ImageListing]:
    directory, images = (
        find_path_ignoring_case(root, "ImageSets", image_set) or find_path_ignoring_case(root, "ImageSets"),
        find_path_ignoring_case(root, "JPEGImages"),
    )
    if directory is None or images is None:
        return []
    for names in (("train", "val"), ("trainval", "test"), ("train", "test"), ("trainval",), ("train",)):
        if len(files := [file for name in names if (file := find_path_ignoring_case(directory, f"{name}.txt"))]) == len(
            names
        ):
            break
    else:
        return []
    by_stem = {normalize_filename(Path(path).stem): path for path in find_images(images)}
    splits = []
    for file in files:
        stems = [line.strip() for _, line in read_lines(file, "image list", MAX_LIST_BYTES)]
        stems = [Path(stem).stem if is_image_name(stem) else stem for stem in stems]
        splits.append([by_stem[normalize_filename(stem)] for stem in stems if normalize_filename(stem) in by_stem])
        if not splits[-1]:
            raise InputError(f"{file} names no image in {images}. Expected one image name per line.")
        if missing := [stem for stem in stems if normalize_filename(stem) not in by_stem]:
            notes.append(
                f"Skipped {len(missing)} line(s) of {file} that name no image: {format_truncated_list(missing)}."
            )
    notes.append(f"Read the splits from {' and '.join(map(str, files))}.")
    return [ImageListing(paths, is_test=name == "test") for paths, name in zip(splits, names, strict=True)]
