"""The relative-error formula. It imports neither torch nor NumPy, so `slimc bench` can use it without loading torch."""

from typing import Any, Literal


def compute_array_error(actual: Any, expected: Any, norm: Literal["max", "rms"] = "max") -> float:
    """Return the `norm` of `actual - expected`, two tensors or two NumPy arrays, divided by the range of `expected`.

    The range has a lower bound, so that a nearly constant output does not inflate the error. For "max" the bound is the
    largest magnitude in `expected`, which extends the range to include zero. For "rms" it is 0.1% of that magnitude.
    """
    difference, magnitude = abs(actual - expected), abs(expected).max()
    if norm == "max":
        error, min_range = difference.max(), max(magnitude, 1e-12)
    else:
        error, min_range = (difference**2).mean() ** 0.5, 1e-3 * magnitude + 1e-12
    return float(error / max(expected.max() - expected.min(), min_range))
