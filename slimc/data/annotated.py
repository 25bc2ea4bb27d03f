"""Image datasets annotated with boxes or segmentation masks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from slimc.data.box_files import read_boxes, read_coco_splits
from slimc.data.box_labels import UnrelatedClassesError, map_class_indices, transform_annotations
from slimc.data.boxes import pad_boxes
from slimc.data.image_directory import (
    TEST_AS_VALIDATION_EVIDENCE,
    ImageFiles,
    create_file_samples,
    list_unlabelled_splits,
    split_files,
)
from slimc.data.image_files import InvalidImageError, read_oriented_size
from slimc.data.image_transform import ImageInput, memoize_without_eviction
from slimc.data.layouts import ImageListing
from slimc.data.masks import IGNORE_INDEX, are_binary_masks, find_masks, find_sibling_masks, read_mask, transform_mask
from slimc.data.samples import DataSplits, LabelSpec, Samples
from slimc.data.splitting import split_holdout


@dataclass(frozen=True)
class _Annotations:
    """The box or mask labels of one split."""

    labelled_images: set[str]  # paths of the images that have a label
    read_label: Callable[[str], Tensor]
    class_names: list[str] | None = None
    files: Sequence[str] = ()  # the files that `read_label` opens
    error: str | None = None  # why annotations that exist cannot be used


@dataclass(frozen=True)
class AnnotatedFiles:
    sources: Sequence[Path]
    image_input: ImageInput
    label_spec: LabelSpec
    class_names: Sequence[str] | None
    notes: list[str]

    def open_splits(self, seed: int, cache_bytes: int) -> DataSplits:
        """Open the splits, as unlabelled data if no annotations are found.

        Boxes are used only for evaluation, so the training split has no box labels.
        """
        has_masks, notes = self.label_spec.kind == "masks", self.notes
        splits = list_unlabelled_splits(self.sources, "Segmentation" if has_masks else "Main", notes)
        if has_masks:
            splits = list(map(_exclude_masks, splits))
        elif len(splits) == 1:
            splits = read_coco_splits(self.sources[0], splits[0].paths) or splits
        evidence: list[str] = []
        train, val, test = split_files(splits, [None] * len(splits), seed, notes, evidence)
        find_annotations = self._find_mask_annotations if has_masks else self._find_box_annotations
        test_paths = test.paths if test else []
        test_labels = find_annotations(test_paths, train.paths + val.paths, "val") if test else None
        labels = None if test else find_annotations(val.paths, train.paths, "val")
        if labels is None and (test or (len(splits) == 1 and not has_masks)):
            # The validation images were held out automatically, so the training annotations cover them.
            labels = find_annotations(val.paths, train.paths + test_paths, "train")
        if labels is None and (labels := find_annotations(train.paths, val.paths, "train")) and labels.labelled_images:
            notes.append("The held-out images have no labels, so validation uses part of the training images instead.")
            train, val = _hold_out_labelled_files(train, labels.labelled_images, seed, notes)
        if labels is None and test and test_labels:
            evidence.append(TEST_AS_VALIDATION_EVIDENCE)
            val, labels, test = test, test_labels, None
        label_error = labels.error if labels else None
        if labels is not None and not labels.labelled_images:
            labels = None
        if labels is None:
            test_labels = None
        else:
            val = self._select_labelled_files(val, labels, "validation")
            if test and test_labels and test_labels.labelled_images and test_labels.class_names == labels.class_names:
                test = self._select_labelled_files(test, test_labels, "test")
            elif test:
                notes.append("The test images were not used: they lack the labels of the training images.")
                test = test_labels = None
        return DataSplits(
            train=self._create_samples(train, labels if has_masks else None, cache_bytes * 2 // 3),
            val=self._create_samples(val, labels, cache_bytes // 3),
            kind="unlabelled" if labels is None else "labelled",
            class_names=list(self.class_names) if self.class_names else None if labels is None else labels.class_names,
            preprocessing=self.image_input.preprocessing,
            notes=notes,
            files=[*train.paths, *val.paths, *test_paths, *(labels.files if labels else ())],
            test=self._create_samples(test, test_labels, 0) if test else None,
            evidence=evidence,
            label_error=label_error,
        )

    def _select_labelled_files(self, files: ImageFiles, labels: _Annotations, split_name: str) -> ImageFiles:
        indices = [index for index, path in enumerate(files.paths) if path in labels.labelled_images]
        if unlabelled_count := len(files.paths) - len(indices):
            self.notes.append(
                f"{unlabelled_count} {split_name} image(s) have no {self.label_spec.kind} and were excluded."
            )
        return files.select_subset(indices)

    def _create_samples(self, files: ImageFiles, labels: _Annotations | None, cache_bytes: int) -> Samples:
        if labels is None:
            return create_file_samples(files, self.image_input, cache_bytes, self.notes)
        area, channels = self.image_input.height * self.image_input.width, self.image_input.channels
        capacity = cache_bytes // (area * (channels + 2))  # an int16 mask adds 2 bytes per pixel
        read_label = memoize_without_eviction(lambda position: labels.read_label(files.paths[position]), capacity)

        def read_labels(positions: Sequence[int]) -> Tensor:
            return torch.stack([read_label(position) for position in positions])

        return create_file_samples(files, self.image_input, capacity * area * channels, self.notes, read_labels)

    def _find_box_annotations(
        self, images: Sequence[str], other_images: Sequence[str], split: str
    ) -> _Annotations | None:
        source, classes = self.sources[-1 if split == "val" else 0], self.label_spec.classes
        if (boxes := read_boxes(source, images, other_images, split)) is None:
            return None
        if boxes.format == "Pascal VOC" and not self.class_names and len(boxes.names) < len(classes):
            # A rare class may occur only in the training images.
            training_boxes = read_boxes(self.sources[0], other_images, images, "train")
            all_names = (training_boxes.names if training_boxes else {}) | boxes.names
            boxes = replace(boxes, names=dict(sorted(all_names.items(), key=lambda pair: pair[1])))
        try:
            class_indices = map_class_indices(boxes, self.class_names, classes, self.notes)
        except UnrelatedClassesError as error:
            return _Annotations(set(), torch.tensor, error=str(error))
        rows = transform_annotations(boxes, class_indices, self.image_input, self.notes)
        box_count, max_box_count = sum(map(len, rows.values())), max(map(len, rows.values()))
        missing_count = boxes.missing_file_count
        suffix = f"; {missing_count} image(s) without an annotation file have no objects" if missing_count else ""
        self.notes.append(f"Read {box_count} boxes in {boxes.format} format for {len(rows)} images{suffix}.")
        names_by_index = {class_indices[key]: name for key, name in boxes.names.items() if key in class_indices}
        names = [
            names_by_index.get(index, str(index) if index in classes else "background") for index in range(classes.stop)
        ]
        return _Annotations(
            set(rows) if box_count else set(),
            lambda path: pad_boxes(rows[path], max_box_count),
            names if names_by_index else None,
        )

    def _find_mask_annotations(
        self, images: Sequence[str], other_images: Sequence[str], split: str
    ) -> _Annotations | None:
        if not (split_masks := find_masks(images)):
            return None
        files, failed = find_masks(other_images) | split_masks, set()
        is_binary = are_binary_masks(list(files.values()), len(self.label_spec.classes))
        meaning = "white is class 1" if is_binary else f"values from {len(self.label_spec.classes)} up are ignored"
        self.notes.append(f"Found {len(files)} masks, such as {next(iter(split_masks.values()))}; {meaning}.")

        def read_label(path: str) -> Tensor:
            if path in files and path not in failed:
                try:
                    mask, size = read_mask(files[path]), read_oriented_size(path)[::-1]
                    return torch.from_numpy(
                        transform_mask(
                            mask >= 128 if is_binary else mask, size, self.image_input.compute_transform(size)
                        )
                    )
                except InvalidImageError as error:
                    failed.add(path)
                    self.notes.append(f"Could not use the mask {files[path]} ({error}), so its pixels are ignored.")
            return torch.full((self.image_input.height, self.image_input.width), IGNORE_INDEX, dtype=torch.int16)

        return _Annotations(set(split_masks), read_label, files=sorted(map(str, files.values())))


def _exclude_masks(listing: ImageListing) -> ImageListing:
    masks = set(find_sibling_masks(listing.paths).values())
    return replace(listing, paths=[path for path in listing.paths if Path(path) not in masks]) if masks else listing


def _hold_out_labelled_files(
    files: ImageFiles, labelled: set[str], seed: int, notes: list[str]
) -> tuple[ImageFiles, ImageFiles]:
    candidates = np.flatnonzero([path in labelled for path in files.paths])
    val_indices = candidates[split_holdout(files.groups[candidates], None, seed, notes)[1]]
    train_indices = np.flatnonzero(~np.isin(files.groups, files.groups[val_indices]))
    if not len(train_indices):  # all images are in one group
        train_indices = np.setdiff1d(np.arange(len(files.paths)), val_indices)
    return files.select_subset(train_indices), files.select_subset(val_indices)
