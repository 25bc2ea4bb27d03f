"""Latency prediction from kernel sizes.

onnxruntime selects a code path for each kernel from its channel counts and the instruction set. Latency is linear in
that path's features: multiply-adds padded to the vector width, values written, weights read. Padding and path selection
make it a step function of width. The coefficients come from timings (fitting.py) or peak rates (throughput.py).

Calibrated target files store the path and term names, and an unknown term costs 0, so do not rename them.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx

from slimc.targets.cost_model.kernels import Kernel, extract_kernels
from slimc.targets.spec import Instructions

__all__ = ["CostModel", "Kernel", "extract_features", "extract_kernels"]

CORE_CACHE_BYTES, SHARED_CACHE_BYTES = 2**20, 2**22  # approximate capacity available for weights
# (input multiple, output multiple) that the direct int8 convolution needs.
DIRECT_MULTIPLES = {"avx2": (4, 8), "avx512": (4, 4), "neon": (8, 8), "dotprod": (4, 16)}


def _round_up(count: int, block: int) -> int:
    return -(-count // block) * block


def _compute_evicted_fraction(kernel: Kernel) -> float:
    """Return the fraction of the weights of `kernel` that is evicted from the per-core cache between runs."""
    return 1 - CORE_CACHE_BYTES / max(CORE_CACHE_BYTES, kernel.model_bytes)


def _is_direct(kernel: Kernel, instructions: Instructions) -> bool:
    inputs, outputs = DIRECT_MULTIPLES[instructions]
    if kernel.groups > 1 or kernel.in_channels % inputs or kernel.out_channels % outputs:
        return False
    if instructions.startswith("avx"):
        return kernel.out_channels >= 16
    return kernel.in_channels >= 64 and kernel.window > 1


def _extract_depthwise_features(kernel: Kernel, instructions: Instructions) -> tuple[str, dict[str, float]]:
    width, taps = kernel.out_channels, kernel.pixels * kernel.window
    aligned = width % (16 if instructions.startswith("avx") else 8) == 0
    return "depthwise" if aligned or not kernel.integer else "ragged-depthwise", {
        "depthwise_macs": taps * _round_up(width, 16),
        "depthwise_macs_by_64": taps * _round_up(width, 64),
        "ragged_macs": taps * (width % 8),
        "taps": taps,
        "far_weights": kernel.window * width * _compute_evicted_fraction(kernel),
        "outputs": kernel.pixels * width,
    }


def _extract_dense_features(kernel: Kernel, instructions: Instructions) -> tuple[str, dict[str, float]]:
    groups, pixels = kernel.groups, kernel.pixels
    depth, width = kernel.window * max(1, kernel.in_channels // groups), max(1, kernel.out_channels // groups)
    weights = groups * depth * width * (1 if kernel.integer else 4)
    terms = {
        "outputs": pixels * groups * _round_up(width, 16),
        "weights": weights,
        "far_weights": weights * _compute_evicted_fraction(kernel),
        "cold_calls": _compute_evicted_fraction(kernel),
        "streamed_weights": max(0, weights - SHARED_CACHE_BYTES),
    }
    if kernel.integer and kernel.kind == "conv" and _is_direct(kernel, instructions):
        rows = _round_up(pixels, 6 if instructions == "avx512" else 4)
        return "direct", {
            **terms,
            "macs": rows * depth * _round_up(width, 16),
            "macs_by_32": rows * depth * _round_up(width, 32),
            "macs_by_64": rows * depth * _round_up(width, 64),
            "tap_blocks": pixels * kernel.window * _round_up(width, 64) / 64,
            "output_blocks": pixels * _round_up(width, 64) / 64,
        }
    copied = pixels * groups if kernel.window > 1 or groups > 1 else 0  # rows that go through im2col
    return "gemm" if kernel.kind == "conv" else "linear", {
        **terms,
        "macs": pixels * groups * _round_up(depth, 4) * _round_up(width, 16),
        "packed": pixels * groups * depth,
        "rows": pixels * groups,
        "ragged_rows": pixels * groups * (width % 16 > 0),
        "copied": copied * depth,
        "copies": copied * (kernel.window if groups > 1 else kernel.window**0.5),
        "groups": groups,
    }


def _extract_pointwise_features(kernel: Kernel) -> tuple[str, dict[str, float]]:
    width = kernel.out_channels
    values = kernel.pixels * width
    terms: dict[str, float] = {"values": values * kernel.window}
    if kernel.kind == "matmul":
        terms = {"macs": values * kernel.window, "outputs": values}
    if kernel.kind in ("matmul", "add", "mul", "concat", "copy", "gather", "softmax", "norm"):
        terms["spans"] = values / max(1, kernel.span or width)
    if kernel.kind in ("max-pool", "average-pool"):
        terms |= {"outputs": values, "taps": kernel.pixels * kernel.window}
    if kernel.kind == "concat":
        terms["rescaled"] = values * kernel.rescaled
    if kernel.kind in ("transpose", "max-pool", "global-pool"):  # channels beyond the last vector use a scalar loop
        terms["ragged_values"] = kernel.pixels * kernel.window * (width % 8)
    return kernel.kind, terms


def extract_features(kernel: Kernel, instructions: Instructions) -> tuple[str, dict[str, float]]:
    """Return the name of the code path that `kernel` takes, and its features by term name."""
    if kernel.kind == "conv" and 1 < kernel.groups == kernel.in_channels == kernel.out_channels:
        path, terms = _extract_depthwise_features(kernel, instructions)
    elif kernel.kind in ("conv", "linear"):
        path, terms = _extract_dense_features(kernel, instructions)
    else:
        path, terms = _extract_pointwise_features(kernel)
    terms["calls"] = 1
    integer = kernel.integer and path != "fold"  # older onnxruntime versions have only a float kernel
    return f"{'int8' if integer else 'float'}-{path}", terms


@dataclass(frozen=True)
class CostModel:
    """`coefficients` are ms per unit, by path and term. `spread` is the expected range of actual / predicted."""

    instructions: Instructions
    coefficients: Mapping[str, Mapping[str, float]]
    spread: tuple[float, float]

    def predict_kernel_ms(self, kernel: Kernel) -> float:
        path, terms = extract_features(kernel, self.instructions)
        path_coefficients = self.coefficients.get(path) or self.coefficients.get("float-other", {})
        return sum(coefficient * terms.get(term, 0) for term, coefficient in path_coefficients.items())

    def predict_model_ms(self, model: onnx.ModelProto) -> float:
        return sum(map(self.predict_kernel_ms, extract_kernels(model)))
