"""Segmentation mask labels: a class index or `IGNORE_INDEX` for each input pixel."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from slimc.data.file_matching import MASK_DIRECTORIES, find_annotation_files
from slimc.data.geometry import ResizeTransform, Size, has_same_aspect_ratio
from slimc.data.image_files import InvalidImageError, decode_image, is_image_name, list_directory
from slimc.errors import InputError
from slimc.utils.text import format_truncated_list

logger = logging.getLogger(__name__)

IGNORE_INDEX = -1
_MASK_STEM_SUFFIX = re.compile(r"[ _-](mask|label|labels|l|gt|seg)$", re.IGNORECASE)
_SIBLING_MASK_SUFFIX = "_mask.png"
_PROBE_MASK_COUNTS = (32, 1024)  # the second applies if the first finds one class only, as with rare defects
_MAX_BINARY_MASK_LEVELS = 32  # more grey levels, over much of the area, indicate an image or a depth map


class MaskFormatError(InputError):
    """The mask files do not contain class indices."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason} Save the masks as grey or palette PNG files whose values are class indices.")


def find_masks(images: Sequence[str]) -> dict[str, Path]:
    def get_image_stems(name: str) -> list[str]:
        return [Path(name).stem, _MASK_STEM_SUFFIX.sub("", Path(name).stem)] if is_image_name(name) else []

    return find_sibling_masks(images) | find_annotation_files(
        images, MASK_DIRECTORIES, get_image_stems, search_image_directory=False
    )


def find_sibling_masks(images: Sequence[str]) -> dict[str, Path]:
    """Map images to masks in the same directory, such as a.jpg to a_mask.png."""
    masks = {
        directory / name[: -len(_SIBLING_MASK_SUFFIX)]: directory / name
        for directory in {Path(image).parent for image in images}
        for name in list_directory(directory)[1]
        if name.lower().endswith(_SIBLING_MASK_SUFFIX)
    }
    return {image: masks[stem] for image in images if masks and (stem := Path(image).with_suffix("")) in masks}


def read_mask(path: Path) -> np.ndarray:
    """Return the values of a greyscale mask, or the palette indices of a palette mask."""
    values = np.asarray(mask := decode_image(str(path)))
    if values.ndim == 2:
        return values.astype(np.int32)
    if mask.mode != "LA" and (values[..., 1:3] != values[..., :1]).any():
        raise MaskFormatError(f"The mask {path} is in colour, and the mapping from colours to classes is unknown.")
    return values[..., 0].astype(np.int32)


def are_binary_masks(masks: Sequence[Path], class_count: int) -> bool:
    """Return whether white denotes class 1 of 2 rather than ignored pixels.

    Raise MaskFormatError if the masks are neither binary nor class indices.
    """
    for probe_count in _PROBE_MASK_COUNTS:
        probed = masks[:: max(1, len(masks) // probe_count)]
        counts = _count_mask_values(probed)
        if np.count_nonzero(counts[:class_count]) > 1 or (class_count == 2 and counts[128:].any()):
            break
    midtone_count = counts[32:224].sum() + counts[256:-1].sum()
    if class_count == 2 and np.count_nonzero(counts) > _MAX_BINARY_MASK_LEVELS and midtone_count > counts.sum() / 4:
        raise MaskFormatError(f"The masks, such as {masks[0]}, have shades of grey rather than two classes.")
    lossy = [path for path in probed if path.suffix.lower() in (".jpg", ".jpeg", ".jfif")]
    if class_count == 2 and counts[128:].any() and (lossy or counts[1] <= counts[2:128].sum()):
        return True
    if lossy:
        raise MaskFormatError(f"The mask {lossy[0]} is a JPEG file, whose lossy compression corrupts class indices.")
    if counts[class_count:].any() and np.count_nonzero(counts[:class_count]) < 2:  # at most one class would remain
        raise MaskFormatError(
            f"The masks, such as {masks[0]}, have the values {format_truncated_list(counts.nonzero()[0].tolist())}, "
            "but the "
            f"model's classes are 0 to {class_count - 1}."
        )
    return False


def _count_mask_values(masks: Sequence[Path]) -> np.ndarray:
    counts = np.zeros(2**16, np.int64)
    for path in masks:
        try:
            counts += np.bincount(read_mask(path).ravel(), minlength=len(counts))
        except InvalidImageError as error:  # reported when the sample is read
            logger.debug("Cannot probe the mask %s: %s", path, error)
    return counts


def transform_mask(mask: np.ndarray, image_size: Size, transform: ResizeTransform) -> np.ndarray:
    """Resize `mask` to `image_size` and apply the image's `transform`, with nearest-neighbour interpolation."""
    height, width = mask.shape
    if not has_same_aspect_ratio((width, height), image_size):
        raise InvalidImageError(f"the mask is {width}x{height}, but the image is {image_size[0]}x{image_size[1]}")
    full_size_mask = Image.fromarray(mask.astype(np.int32)).resize(image_size, Image.Resampling.NEAREST)
    return (
        np.asarray(transform.transform_image(full_size_mask, "nearest", IGNORE_INDEX))
        .clip(IGNORE_INDEX, 2**15 - 1)
        .astype(np.int16)
    )
