"""Division of one or two data sources into splits that share no duplicate or near-duplicate sample."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slimc.data.duplicates import label_components, link_near_duplicates
from slimc.errors import InputError

VALIDATION_FRACTION = 0.2
MAX_VALIDATION_SAMPLES = 5000
MIN_SCANNED_SAMPLES = 256
MAX_SCANNED_SAMPLES = 50_000
_SCAN_BLOCK_SIZE = 16  # consecutive samples, so that a partial scan has neighbouring frames
_FULL_SCAN_DUPLICATE_FRACTION = 0.02
_MIN_TRAINING_FRACTION = 0.1


class Contents(NamedTuple):
    """One entry per sample in each field. `keys`, which may be empty, are equal for identical samples."""

    signatures: np.ndarray
    classes: np.ndarray
    keys: Sequence[Hashable] = ()


@dataclass(frozen=True)
class SplitSource:
    """The samples of one source, before splitting."""

    keys: Sequence[Hashable]  # one per sample; equal for samples that are known to be identical without reading them
    classes: np.ndarray | None  # for stratification
    read_contents: Callable[[np.ndarray], Contents]
    scan_limit: int  # the number of samples that `read_contents` reads in a few seconds


class Selection(NamedTuple):
    """The samples at `indices` of the source at `source_index`, and their near-duplicate groups."""

    source_index: int
    indices: np.ndarray
    groups: np.ndarray

    def select_subset(self, subset: np.ndarray) -> Selection:
        return Selection(self.source_index, self.indices[subset], self.groups[subset])


def select_splits(
    sources: Sequence[SplitSource], seed: int, notes: list[str], evidence: list[str], *, has_test: bool = False
) -> tuple[Selection, Selection, Selection | None]:
    """Return the training, validation and test samples.

    `sources` is one source to divide, or a training source and a held-out source. The latter is the test split if
    `has_test`, and otherwise the validation split.
    """
    selections = [
        Selection(index, np.arange(len(groups)), groups) for index, groups in enumerate(_find_groups(sources, evidence))
    ]
    train, val, test = selections[0], None, None
    if len(selections) == 2:
        train, held_out = _remove_overlap(train, selections[1], "test" if has_test else "validation", evidence)
        val, test = (None, held_out) if has_test else (held_out, None)
    if val is None:
        classes = sources[train.source_index].classes
        subsets = split_holdout(train.groups, None if classes is None else classes[train.indices], seed, notes)
        train, val = map(train.select_subset, subsets)
        evidence.append(
            "The validation samples were held out from the training data. If the original was trained on them, its "
            "score is higher than on new data, and the drop is relative to that score."
        )
    if (group_count := len(np.unique(val.groups))) < len(val.groups):
        evidence.append(
            f"Near-duplicates count as one sample, so the {len(val.groups):,} validation samples count as "
            f"{group_count:,}."
        )
    return train, val, test


def split_holdout(
    groups: np.ndarray, classes: np.ndarray | None, seed: int, notes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Split the indices of `groups` into training and validation indices, stratified by `classes` if given.

    Each group stays on one side, unless there is only one.
    """
    sample_count = len(groups)
    if sample_count < 2:
        raise InputError(
            f"The data has {sample_count} distinct sample(s). slimc needs at least 2: "
            "one for training and one for validation."
        )
    if (groups == groups[0]).all():
        groups = np.arange(sample_count)
    _, first_indices, sizes = np.unique(groups, return_index=True, return_counts=True)
    target_count = min(sample_count * VALIDATION_FRACTION, MAX_VALIDATION_SAMPLES)
    is_eligible = sizes <= max(2 * target_count, int(sizes.min()))  # a dominant group is trained on
    order = np.random.default_rng(seed % 2**64).permutation(first_indices[is_eligible])
    if classes is not None:
        order = order[np.argsort(classes[order], kind="stable")]
    group_count = max(1, min(round(target_count / sizes[is_eligible].mean()), len(order) // 2))
    # Evenly spaced ranks in the class-sorted order keep each class's proportion to within one group.
    val_ranks = ((np.arange(group_count) + 0.5) * len(order) / group_count).astype(np.int64)
    is_val = np.isin(groups, groups[order[val_ranks]])
    notes.append(f"Held out {is_val.sum()} of {sample_count} samples for validation, chosen with seed {seed}.")
    return np.flatnonzero(~is_val), np.flatnonzero(is_val)


def _remove_overlap(
    train: Selection, held_out: Selection, split_name: str, evidence: list[str]
) -> tuple[Selection, Selection | None]:
    """Return `train` without the groups of `held_out`, and `held_out`; or only `held_out` if too little remains."""
    remaining = train.select_subset(~np.isin(train.groups, held_out.groups))
    train_count, remaining_count = len(train.indices), len(remaining.indices)
    overlap = (
        f"{train_count - remaining_count:,} of {train_count:,} training samples are duplicates or near-duplicates of "
        f"{split_name} samples"
    )
    if remaining_count < min(_MIN_TRAINING_FRACTION * train_count, len(held_out.indices)):
        evidence.append(f"The splits overlap: {overlap}, so the {split_name} data was split in two instead.")
        return held_out, None
    if remaining_count < train_count:
        evidence.append(f"{overlap}, and were not trained on.")
    return remaining, held_out


def _find_groups(sources: Sequence[SplitSource], evidence: list[str]) -> list[np.ndarray]:
    """Return the group of each sample of each source. Large data is scanned in full only if a part has duplicates."""
    counts = np.array([len(source.keys) for source in sources])
    limits = np.clip([source.scan_limit for source in sources], MIN_SCANNED_SAMPLES, MAX_SCANNED_SAMPLES)
    costs = counts / limits
    shares = np.maximum(1 - (costs.sum() - costs), 1 / len(sources))  # a source gets what the other does not need
    scanned = list(map(_sample_blocks, counts.tolist(), np.ceil(limits * shares).astype(int).tolist(), strict=True))
    groups = _compare_samples(sources, scanned)
    scanned_count = sum(map(len, scanned))
    if scanned_count == counts.sum():
        return groups
    sizes = np.bincount(np.concatenate(groups))
    fractions = [
        (sizes[source_groups[indices]] > 1).mean() for source_groups, indices in zip(groups, scanned, strict=True)
    ]
    if max(fractions) > _FULL_SCAN_DUPLICATE_FRACTION:
        return _compare_samples(sources, [np.arange(count) for count in counts])
    evidence.append(
        f"{scanned_count:,} of {counts.sum():,} samples were compared by content, and at most "
        f"{_FULL_SCAN_DUPLICATE_FRACTION:.0%} of them resemble another."
    )
    return groups


def _sample_blocks(sample_count: int, limit: int) -> np.ndarray:
    if sample_count <= limit:
        return np.arange(sample_count)
    blocks = np.random.default_rng(0).permutation(sample_count // _SCAN_BLOCK_SIZE)[: limit // _SCAN_BLOCK_SIZE]
    return (np.sort(blocks)[:, None] * _SCAN_BLOCK_SIZE + np.arange(_SCAN_BLOCK_SIZE)).ravel()


def _compare_samples(sources: Sequence[SplitSource], scanned: Sequence[np.ndarray]) -> list[np.ndarray]:
    offsets = np.cumsum([0, *(len(source.keys) for source in sources)])
    contents = merge_contents([source.read_contents(indices) for source, indices in zip(sources, scanned, strict=True)])
    positions = np.concatenate([indices + offset for indices, offset in zip(scanned, offsets, strict=False)])
    pairs = [
        _link_equal_keys(key for source in sources for key in source.keys),
        positions[_link_equal_keys(contents.keys)],
        positions[link_near_duplicates(contents.signatures, contents.classes)],
    ]
    return np.split(label_components(offsets[-1], np.concatenate(pairs)), offsets[1:-1])


def merge_contents(parts: Sequence[Contents]) -> Contents:
    signatures, classes, keys = zip(*parts, strict=True)
    return Contents(np.concatenate(signatures), np.concatenate(classes), [key for part in keys for key in part])


def _link_equal_keys(keys: Iterable[Hashable]) -> np.ndarray:
    first_indices: dict[Hashable, int] = {}
    pairs = [
        (first, index) for index, key in enumerate(keys) if (first := first_indices.setdefault(key, index)) != index
    ]
    return np.array(pairs, np.int64).reshape(-1, 2)
