"""Short vectors that summarize the content of samples, for near-duplicate detection."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from slimc.data.image_files import InvalidImageError, decode_image, read_oriented_size

SIGNATURE_SIZE = 128
_THUMBNAIL_SIDE = 16
_MAX_POOLED_VALUES = 4096
_MIN_POOLED_VALUES = 32  # with fewer values, independent samples are often close by chance
# Decoding costs, in the time of one pixel of a lossless file (about 8 ns). A reduced-size JPEG costs by its length.
_FILE_COST, _JPEG_BYTE_COST, _SCAN_BUDGET = 100_000, 5, 2**30
_PROBE_FILE_COUNT = 16
_MIN_CONTRAST = 1e-4  # relative to the magnitude of the values; below it, the variation is rounding error


def compute_signatures(inputs: Sequence[Tensor]) -> np.ndarray:
    """Return one signature per sample of a batch, which has one tensor per model input.

    A signature is a random projection, which preserves distances, of the downsampled values minus each channel's mean.
    It is zero for a sample that is constant or has too few values to compare.
    """
    pooled = [_downsample_batch(values) for values in inputs]
    magnitudes = torch.cat([values.flatten(1) for values in pooled], 1).norm(dim=1, keepdim=True)
    centered = torch.cat([(values - values.mean(2, keepdim=True)).flatten(1) for values in pooled], 1)
    is_comparable = centered.norm(dim=1, keepdim=True) > _MIN_CONTRAST * magnitudes
    is_comparable &= centered.shape[1] >= _MIN_POOLED_VALUES
    return torch.where(is_comparable, centered, 0).numpy() @ _create_projection(centered.shape[1])


def compute_file_signatures(paths: Sequence[str]) -> np.ndarray:
    """Return the signature of each image file. It is zero for a file that cannot be decoded."""
    thumbnails = np.zeros((len(paths), _THUMBNAIL_SIDE, _THUMBNAIL_SIDE, 3), np.float32)
    for thumbnail, path in zip(thumbnails, paths, strict=True):
        try:
            image = decode_image(path, _THUMBNAIL_SIDE)
        except InvalidImageError:  # reported when the sample is read
            continue
        if image.mode not in ("L", "RGB"):
            image = image.convert("F" if image.mode.startswith(("I", "F")) else "RGB")
        thumbnail[:] = np.atleast_3d(np.asarray(image.resize(thumbnail.shape[:2], Image.Resampling.BOX)))
    return compute_signatures([torch.from_numpy(thumbnails).permute(0, 3, 1, 2)])


def estimate_scan_limit(paths: Sequence[str]) -> int:
    """Return how many of `paths` decode in about ten seconds. It is not timed, so that the splits are reproducible."""
    probed = paths[:: math.ceil(len(paths) / _PROBE_FILE_COUNT)]
    cost = _FILE_COST * len(probed)
    for path in probed:
        with suppress(InvalidImageError, OSError):
            is_jpeg = path.lower().endswith((".jpg", ".jpeg", ".jfif"))
            cost += _JPEG_BYTE_COST * Path(path).stat().st_size if is_jpeg else math.prod(read_oriented_size(path))
    return _SCAN_BUDGET * len(probed) // cost


def _downsample_batch(values: Tensor) -> Tensor:
    """Return `values` as (sample, channel, position), averaged down to at most `_MAX_POOLED_VALUES` per sample."""
    if values.dim() == 4 and min(values.shape[2:]) > 4:
        height, width = (min(side, _THUMBNAIL_SIDE) for side in values.shape[2:])
        values = F.adaptive_avg_pool2d(values, (height, width))
    has_channels = values.dim() > 2 and values.shape[1] <= min(math.prod(values.shape[2:]), _MIN_POOLED_VALUES)
    values = values.reshape(len(values), values.shape[1] if has_channels else 1, -1)
    length = _MAX_POOLED_VALUES // values.shape[1]
    return F.adaptive_avg_pool1d(values, length) if values.shape[2] > length else values


@cache
def _create_projection(value_count: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((value_count, SIGNATURE_SIZE), np.float32)
