"""Matching of image files to their annotation files."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from slimc.data.image_files import is_image_name, list_directory

IMAGE_DIRECTORIES = {"images", "image", "imgs", "img", "jpegimages"}
MASK_DIRECTORIES = ("masks", "mask", "labels", "label", "annotations", "annot", "segmentationclass", "gt")
_MAX_SEARCH_LEVELS = 3  # ancestor directories of an image to search for a parallel annotation directory


def normalize_filename(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


class PathSuffixIndex:
    """Finds the paths that have the most trailing directory names in common with a path from another machine."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._by_suffix: dict[tuple[str, ...], list[str]] = {}
        for path in paths:
            for suffix in _list_directory_suffixes(path):
                self._by_suffix.setdefault(suffix, []).append(path)

    def find_paths(self, listed_path: str) -> list[str]:
        return next(filter(None, map(self._by_suffix.get, _list_directory_suffixes(listed_path))), [])


def _list_directory_suffixes(path: str) -> list[tuple[str, ...]]:
    """Return the suffixes of the directory names in `path`, from all names to none."""
    names = Path(normalize_filename(path)).parent.parts
    return [names[start:] for start in range(len(names) + 1)]


def find_path_ignoring_case(directory: Path, *names: str) -> Path | None:
    """Resolve the path components `names` under `directory` case-insensitively; return None if one is missing."""
    for name in names:
        subdirectories, files = list_directory(directory) if directory.is_dir() else ([], [])
        found = next(
            (
                entry
                for entry in (*(subdirectory.name for subdirectory in subdirectories), *files)
                if normalize_filename(entry) == normalize_filename(name)
            ),
            None,
        )
        if found is None:
            return None
        directory /= found
    return directory


def find_annotation_files(
    images: Sequence[str],
    directory_names: Sequence[str],
    get_image_stems: Callable[[str], Sequence[str]],
    search_image_directory: bool,
) -> dict[str, Path]:
    """Map each image that has an annotation file to that file.

    `get_image_stems` returns the image stems that a file name could annotate, best match first. The search covers
    parallel directories, such as labels/val for images/val or val_labels for val, and then, if
    `search_image_directory`, the image's own directory.
    """

    index_subdirectories = cache(_index_subdirectories)  # thousands of directories may share a parent

    @cache
    def match_directory(directory: Path) -> dict[str, Path]:
        for candidate in (
            *_find_annotation_directories(directory, directory_names, index_subdirectories),
            *([directory] if search_image_directory else []),
        ):
            if files := {name: stems for name in list_directory(candidate)[1] if (stems := get_image_stems(name))}:
                paired = _match_files_to_images(list(filter(is_image_name, list_directory(directory)[1])), files)
                return {image: candidate / name for image, name in paired.items()}
        return {}

    found = {image: match_directory(Path(image).absolute().parent).get(Path(image).name) for image in images}
    return {image: path for image, path in found.items() if path is not None}


def _match_files_to_images(images: Sequence[str], files: dict[str, Sequence[str]]) -> dict[str, str]:
    """Map image names to file names. A file that matches one image exactly is excluded from inexact matching."""
    names = {image: (Path(image).stem, image) for image in images}  # a.txt, or else a.jpg.txt
    exact = {stems[0]: file for file, stems in reversed(files.items())}
    reserved_names = {name for image_names in names.values() for name in image_names}
    unmatched = [
        (*pair, file) for file, stems in files.items() if stems[0] not in reserved_names for pair in enumerate(stems)
    ]
    normalized = {normalize_filename(stem): file for _, stem, file in sorted(unmatched, reverse=True)}
    found = {
        image: exact.get(stem)
        or exact.get(name)
        or normalized.get(normalize_filename(stem))
        or normalized.get(normalize_filename(name))
        for image, (stem, name) in names.items()
    }
    return {image: file for image, file in found.items() if file}


def list_annotation_directory_names(directory: str, names: Sequence[str]) -> list[str]:
    """Return the candidate names of the annotation directory that is a sibling of the image `directory`."""
    normalized_name = normalize_filename(directory)
    if normalized_name in IMAGE_DIRECTORIES:
        return list(names)
    prefix = re.sub(r"[ _-](images?|imgs?)$", "", normalized_name)
    return [prefix + separator + name for name in names for separator in ("_", "-", "") if prefix]


def _index_subdirectories(directory: Path) -> dict[str, Path]:
    """Return the subdirectories by normalized name, or {} if `directory` is not readable.

    The search includes ancestors of the data directory, for which the user may lack read permission.
    """
    return (
        {normalize_filename(path.name): path for path in reversed(list_directory(directory)[0])}
        if os.access(directory, os.R_OK)
        else {}
    )


def _find_annotation_directories(
    directory: Path, names: Sequence[str], index_subdirectories: Callable[[Path], dict[str, Path]]
) -> Iterator[Path]:
    for level in (directory, *directory.parents)[:_MAX_SEARCH_LEVELS]:
        for name in list_annotation_directory_names(level.name, names):
            found: Path | None = level.parent
            for part in (name, *directory.relative_to(level).parts):
                found = found and index_subdirectories(found).get(normalize_filename(part))
            if found is not None:
                yield found
