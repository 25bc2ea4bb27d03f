"""Training and validation splits from image files on disk."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from slimc.data.classes import encode_labels
from slimc.data.duplicates import get_class_indices
from slimc.data.image_files import InvalidImageError, decode_image, find_images, read_oriented_size, validate_image
from slimc.data.image_transform import ImageInput, ImageReader, LabelReader
from slimc.data.layouts import ImageListing, list_images, list_single_split
from slimc.data.listed_splits import YAML_SUFFIXES, read_listed_splits
from slimc.data.samples import DataSplits, Samples, UnreadableSampleError
from slimc.data.signatures import compute_file_signatures, estimate_scan_limit
from slimc.data.splitting import Contents, Selection, SplitSource, select_splits
from slimc.data.texts import encode_texts
from slimc.errors import InputError
from slimc.utils.text import format_truncated_list

logger = logging.getLogger(__name__)

MAX_VALIDATED_FILES = 100_000
TEST_AS_VALIDATION_EVIDENCE = "Only the test split has labels, so it both selected and scored the model."
_MAX_LISTED_INVALID_FILES = 50
_PROBE_FILE_COUNT = 64
_SCAN_BATCH_SIZE = 1024


@dataclass(frozen=True)
class ImageFiles:
    """Validated image files. Byte-identical files have equal `content_keys`, and near-duplicates equal `groups`."""

    paths: list[str]
    labels: Tensor | None
    content_keys: list[object]
    groups: np.ndarray

    def select_subset(self, indices: Sequence[int] | np.ndarray) -> ImageFiles:
        selected = np.array(indices, dtype=np.int64)
        return ImageFiles(
            [self.paths[i] for i in selected],
            None if self.labels is None else self.labels[selected],
            [self.content_keys[i] for i in selected],
            self.groups[selected],
        )

    def read_contents(self, indices: np.ndarray) -> Contents:
        batches = batched((self.paths[i] for i in indices), _SCAN_BATCH_SIZE, strict=False)
        signatures = np.concatenate([compute_file_signatures(paths) for paths in batches])
        return Contents(signatures, get_class_indices(self.labels, len(self.paths))[indices])

    def to_split_source(self) -> SplitSource:
        classes = None if self.labels is None or self.labels.dim() > 1 else self.labels.numpy()
        return SplitSource(self.content_keys, classes, self.read_contents, estimate_scan_limit(self.paths))


def open_image_directory(
    sources: Sequence[Path],
    image_input: ImageInput,
    class_names: Sequence[str] | None,
    seed: int,
    cache_bytes: int,
    text_labels: bool = False,
    regression: bool = False,
) -> DataSplits:
    """Open `sources`: either one directory or label table, or one for training and one for validation.

    With `text_labels`, the labels are encoded as strings rather than as classes.
    """
    notes: list[str] = []
    evidence: list[str] = []
    listings = _list_splits(sources, notes)
    labels, names = (
        (_encode_texts(listings), None)
        if text_labels
        else encode_labels(listings, class_names, notes, regression=regression)
    )
    if listings[-1].is_test and labels[0] is None and labels[-1] is not None:
        evidence.append(TEST_AS_VALIDATION_EVIDENCE)
        listings[-1] = replace(listings[-1], is_test=False)
    train, val, test = split_files(listings, labels, seed, notes, evidence)
    # The validation split is read most often, so its cache is allocated first.
    val_bytes = min(cache_bytes // 2, len(val.paths) * image_input.channels * image_input.height * image_input.width)
    return DataSplits(
        train=create_file_samples(train, image_input, cache_bytes - val_bytes, notes),
        val=create_file_samples(val, image_input, val_bytes, notes),
        kind="unlabelled" if val.labels is None else "labelled",
        class_names=names,
        preprocessing=image_input.preprocessing,
        notes=notes,
        files=train.paths + val.paths + (test.paths if test else []),
        file_labels=(train.labels, val.labels, test.labels if test else None),
        test=create_file_samples(test, image_input, 0, notes) if test else None,
        evidence=evidence,
        label_error=listings[0].label_error,
    )


def _encode_texts(listings: Sequence[ImageListing]) -> list[Tensor | None]:
    """Encode the text labels of each listing. Only label tables provide text; directory names are not used."""
    if any(listing.class_directories for listing in listings):
        return [None] * len(listings)
    return [
        encode_texts(listing.labels, max(map(len, listing.labels))) if listing.labels else None for listing in listings
    ]


def split_files(
    listings: Sequence[ImageListing], labels: Sequence[Tensor | None], seed: int, notes: list[str], evidence: list[str]
) -> tuple[ImageFiles, ImageFiles, ImageFiles | None]:
    """Validate the files and return independent training, validation and test sets."""
    splits = [_validate_files(listing, label, notes) for listing, label in zip(listings, labels, strict=True)]
    _resolve_key_collisions(splits)
    if len(splits) == 1:
        splits = [_remove_identical_files(splits[0], notes)]
    sources = [files.to_split_source() for files in splits]
    train, val, test = select_splits(sources, seed, notes, evidence, has_test=listings[-1].is_test)

    def select_files(selection: Selection) -> ImageFiles:
        return replace(splits[selection.source_index].select_subset(selection.indices), groups=selection.groups)

    return select_files(train), select_files(val), None if test is None else select_files(test)


def list_unlabelled_splits(sources: Sequence[Path], image_set: str, notes: list[str]) -> list[ImageListing]:
    """Return the images of one or two splits. A source may be a directory, a data.yaml or a COCO file."""
    if len(sources) == 2:
        return [list_single_split(source, notes, use_tables=False) for source in sources]
    (source,) = sources
    if splits := read_listed_splits(source, image_set, notes):
        return splits
    if _is_annotation_file(source):  # in the COCO layout, annotations/ is a sibling of the image directories
        source = source.parent if any(find_images(source.parent)) else source.absolute().parent.parent
    return [listing for listing in list_images(source, notes, use_tables=False) if listing is not None]


def _is_annotation_file(source: Path) -> bool:
    return source.name.lower().endswith((*YAML_SUFFIXES, ".json")) and source.is_file()


def probe_file_image_sizes(sources: Sequence[Path]) -> set[tuple[int, int]]:
    """Return the distinct (height, width) sizes of an evenly spaced sample of the image files."""
    sizes = set()
    try:
        splits = _list_splits(sources, [])
    except InputError as error:  # a data.yaml may list other directories; otherwise open_data reports the error
        logger.debug("Probing image sizes without labels: %s", error)
        splits = list_unlabelled_splits(sources, "Main", [])
    for listing in splits:
        for path in listing.paths[:: max(1, len(listing.paths) // _PROBE_FILE_COUNT)]:
            try:
                sizes.add(read_oriented_size(path))
            except InvalidImageError as error:  # open_data reports the file
                logger.debug("Cannot read the size of %s: %s", path, error)
    return sizes


def _list_splits(sources: Sequence[Path], notes: list[str]) -> list[ImageListing]:
    if len(sources) == 1 and _is_annotation_file(sources[0]):
        return [
            ImageListing(split.paths, is_test=split.is_test) for split in list_unlabelled_splits(sources, "Main", notes)
        ]
    if len(sources) == 1:
        train, val = list_images(sources[0], notes)
    else:
        train, val = list_single_split(sources[0], notes), list_single_split(sources[1], notes)
    if val is None:
        return [train]
    if val.labels is None and train.labels is not None:
        # In isolation, a split with a single class directory is listed as unlabelled images.
        directory_names = [Path(path).parent.name for path in val.paths]
        if set(directory_names) <= set(train.class_directories):
            return [train, replace(val, labels=directory_names)]
        notes.append("The held-out images have no labels, so validation uses part of the training images instead.")
        return [train]
    return [train, val]


def _validate_files(listing: ImageListing, labels: Tensor | None, notes: list[str]) -> ImageFiles:
    content_keys: list[object] = []
    invalid: dict[int, str] = {}
    for index, path in enumerate(listing.paths):
        try:
            content_keys.append(validate_image(path) if index < MAX_VALIDATED_FILES else path)
        except InvalidImageError as error:
            content_keys.append(None)
            invalid[index] = f"{path} ({error})"
    invalid_summary = format_truncated_list(list(invalid.values()), _MAX_LISTED_INVALID_FILES)
    if len(invalid) == len(listing.paths):
        raise InputError(
            f"No usable image is left after skipping {invalid_summary}. Replace the files, or change --data."
        )
    if invalid:
        notes.append(f"Skipped {len(invalid)} unusable image(s): {invalid_summary}.")
    if len(listing.paths) > MAX_VALIDATED_FILES:
        notes.append(f"Checked the first {MAX_VALIDATED_FILES:,} of {len(listing.paths):,} files before starting.")
    return ImageFiles(listing.paths, labels, content_keys, np.arange(len(content_keys))).select_subset(
        [i for i in range(len(content_keys)) if i not in invalid]
    )


def _resolve_key_collisions(splits: list[ImageFiles]) -> None:
    """Replace colliding content keys with SHA-256 digests: files of equal size and tail may still differ."""
    counts = Counter(content_key for files in splits for content_key in files.content_keys)
    for files in splits:
        for index, content_key in enumerate(files.content_keys):
            if counts[content_key] > 1 and isinstance(content_key, int):
                with Path(files.paths[index]).open("rb") as file:
                    files.content_keys[index] = hashlib.file_digest(file, "sha256").digest()


def _remove_identical_files(files: ImageFiles, notes: list[str]) -> ImageFiles:
    distinct = sorted({content_key: index for index, content_key in enumerate(files.content_keys)}.values())
    if len(distinct) < len(files.paths):
        notes.append(f"{len(files.paths) - len(distinct)} image(s) are duplicates and were excluded.")
    return files.select_subset(distinct)


def create_file_samples(
    files: ImageFiles,
    image_input: ImageInput,
    cache_bytes: int,
    notes: list[str],
    read_spatial_labels: LabelReader | None = None,
) -> Samples:
    """Return samples that decode `files` on demand.

    `read_spatial_labels` returns boxes or masks computed from the full image size, so it disables reduced-size JPEG
    decoding.
    """
    paths = files.paths
    failed: dict[int, InvalidImageError] = {}

    def load_image(position: int) -> Image.Image:
        if position not in failed:
            try:
                return decode_image(paths[position], None if read_spatial_labels else image_input.draft_side)
            except InvalidImageError as error:
                failed[position] = InvalidImageError(f"{paths[position]} ({error})")
                notes.append(f"Could not read {failed[position]} during the run; substituted another image.")
        raise UnreadableSampleError(position) from failed[position]

    read_labels = read_spatial_labels if files.labels is None else files.labels.__getitem__
    return Samples(
        ImageReader(load_image, read_labels, image_input, cache_bytes), range(len(paths)), groups=files.groups
    )
