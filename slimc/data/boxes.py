"""Box labels: one (left, top, right, bottom, class, kind) row per object, padded with rows of class -1."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from slimc.errors import InputError

COLUMN_COUNT = 6
CLASS, KIND = 4, 5
PLAIN, DIFFICULT, CROWD = 0, 1, 2  # evaluation ignores DIFFICULT and CROWD objects, whether detected or missed
MAX_OBJECTS = 1000  # per image


@dataclass
class ImageObjects:
    """The objects of one image, in the coordinates of its annotation file."""

    reference_size: tuple[float, float] | None = None  # (width, height) that `corners` use; None: the image size
    corners: list[tuple[float, ...]] = field(default_factory=list)
    classes: list[Hashable] = field(default_factory=list)
    kinds: list[int] = field(default_factory=list)

    def add_object(self, corners: tuple[float, ...], key: Hashable, kind: int = PLAIN) -> None:
        self.corners.append(corners)
        self.classes.append(key)
        self.kinds.append(kind)


def filter_valid_boxes(rows: np.ndarray, image: str) -> np.ndarray:
    """Return `rows` without duplicate, non-finite and zero-area boxes. `image` names the image in errors."""
    if len(rows) > MAX_OBJECTS:
        raise InputError(f"{image} has {len(rows):,} objects, over the limit of {MAX_OBJECTS:,}. Split it into tiles.")
    return np.unique(rows[np.isfinite(rows).all(1) & (rows[:, 2:4] > rows[:, :2]).all(1)], axis=0)


def pad_boxes(rows: np.ndarray, row_count: int) -> Tensor:
    result = torch.zeros(row_count, COLUMN_COUNT)
    result[:, CLASS] = -1
    result[: len(rows)] = torch.from_numpy(rows)
    return result
