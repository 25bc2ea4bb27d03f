"""Bilinear resizing without antialiasing, in the arithmetic of OpenCV's INTER_LINEAR."""

import numpy as np

_WEIGHT_SCALE = 2**11  # OpenCV's fixed-point unit for 8-bit images


def resize_linear(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize an HW or HWC array of uint8 or float32 `pixels` to `size` (width, height)."""
    columns, column_fractions = _compute_taps(pixels.shape[1], size[0])
    rows, row_fractions = _compute_taps(pixels.shape[0], size[1])
    column_fractions[columns[0] == columns[1]] = 0
    channel_axes = (1,) * (pixels.ndim - 2)
    column_weights = np.stack([1 - column_fractions, column_fractions]).reshape(2, -1, *channel_axes)
    row_weights = np.stack([1 - row_fractions, row_fractions]).reshape(2, -1, 1, *channel_axes)
    if is_fixed_point := pixels.dtype == np.uint8:
        column_weights, row_weights = (
            np.rint(weights * _WEIGHT_SCALE).astype(np.int32) for weights in (column_weights, row_weights)
        )
    upper, lower = (
        lines.take(columns[0], 1) * column_weights[0] + lines.take(columns[1], 1) * column_weights[1]
        for lines in (pixels[rows[0]], pixels[rows[1]])
    )
    if not is_fixed_point:
        return upper * row_weights[0] + lower * row_weights[1]
    return (((row_weights[0] * (upper >> 4) >> 16) + (row_weights[1] * (lower >> 4) >> 16) + 2) >> 2).astype(np.uint8)


def _compute_taps(source_length: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the two source indices of each output position, and the weight of the second."""
    positions = ((np.arange(length) + 0.5) * (source_length / length) - 0.5).astype(np.float32)
    first = np.floor(positions)
    return np.stack([first, first + 1]).clip(0, source_length - 1).astype(np.intp), positions - first
