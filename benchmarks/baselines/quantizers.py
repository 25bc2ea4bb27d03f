"""Post-training quantizers: onnxruntime's with its defaults and tuned, and NNCF's.

All calibrate on training images. Tuned means uint8 activations, per-channel int8 weights over the full range, and
the calibration method (min-max, entropy, or the 99.999th or 99.99th percentile) whose logits are closest to the float
file's on other training images. For a detector, segmenter or OCR model, nodes outside the layers stay in float, and
the method is chosen by the task's metric.
"""

import contextlib
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime.quantization import (
    CalibrationDataReader,
    CalibrationMethod,
    QuantType,
    quant_pre_process,
    quantize_static,
)

from benchmarks.images import Images
from benchmarks.onnx_files import build_input_feeds, compute_logit_error, compute_logits

# The histogram methods hold every activation of every calibration image in memory.
CALIBRATION_IMAGES = 32
SELECTION_IMAGES = 96

Feeds = list[dict[str, np.ndarray]]
Calibration = tuple[CalibrationMethod, dict[str, float]]
MIN_MAX: Calibration = (CalibrationMethod.MinMax, {})
CALIBRATIONS: list[Calibration] = [
    MIN_MAX,
    (CalibrationMethod.Entropy, {}),
    (CalibrationMethod.Percentile, {"CalibPercentile": 99.999}),
    (CalibrationMethod.Percentile, {"CalibPercentile": 99.99}),
]


def quantize_with_defaults(source: Path, target: Path, train: Images) -> None:
    with _preprocess_model(source) as prepared:
        _quantize_file(prepared, target, _build_calibration_feeds(train))


def quantize_tuned(
    source: Path, target: Path, train: Images, calibrations: Sequence[Calibration] = CALIBRATIONS
) -> None:
    with _preprocess_model(source) as prepared:
        # A Resize at the input is cheapest in float, ahead of the first QuantizeLinear.
        resizes = [node.name for node in onnx.load(prepared).graph.node if node.op_type == "Resize"]
        candidates = _quantize_candidates(prepared, _build_calibration_feeds(train), calibrations, resizes)
        shutil.copyfile(
            _select_closest_candidate(candidates, source, train.sample_images(SELECTION_IMAGES, seed=1)), target
        )


def quantize_layers_tuned(source: Path, target: Path, samples: Feeds, metric: Callable[[Path], float]) -> None:
    """Quantize `source`, leaving preprocessing, decoding and NMS in float so that boxes and scores share no scale."""
    with _preprocess_model(source) as prepared:
        graph = onnx.load(prepared).graph
        inside = _find_quantizable_nodes(graph)
        outside = [node.name for node in graph.node if node.name not in inside]
        # Naming the types keeps the calibrator from collecting tensors whose size depends on the image.
        types = sorted({node.op_type for node in graph.node if node.name in inside})
        candidates = _quantize_candidates(prepared, samples, CALIBRATIONS, outside, op_types_to_quantize=types)
        shutil.copyfile(max(candidates, key=metric), target)


def _find_quantizable_nodes(graph: onnx.GraphProto) -> set[str]:
    """Return the convolutions and the nodes between them. A single-filter Conv is YOLO's box decoding: excluded."""
    filters = {tensor.name: tensor.dims[0] for tensor in graph.initializer if tensor.dims}
    layers = {node.name for node in graph.node if node.op_type == "Conv" and filters.get(node.input[1]) != 1}

    def find_reachable(steps: list[tuple[str, Sequence[str], Sequence[str]]]) -> set[str]:
        names, tensors = set(), set()
        for name, sources, destinations in steps:
            if name in layers or tensors.intersection(sources):
                names.add(name)
                tensors.update(filter(None, destinations))
        return names

    after = find_reachable([(node.name, node.input, node.output) for node in graph.node])
    return after & find_reachable([(node.name, node.output, node.input) for node in reversed(graph.node)])


def _quantize_candidates(
    prepared: Path, samples: Feeds, calibrations: Sequence[Calibration], excluded_nodes: list[str], **options: Any
) -> list[Path]:
    candidates = [prepared.with_name(f"{index}.onnx") for index in range(len(calibrations))]
    for candidate, (method, extra_options) in zip(candidates, calibrations, strict=True):
        _quantize_file(
            prepared,
            candidate,
            samples,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            per_channel=True,
            calibrate_method=method,
            nodes_to_exclude=excluded_nodes,
            extra_options=extra_options,
            **options,
        )
    return candidates


def quantize_with_nncf(source: Path, target: Path, train: Images) -> None:
    os.environ.setdefault("NNCF_CI", "1")  # Turns its telemetry off.
    import nncf

    with _preprocess_model(source) as prepared:
        onnx.save(nncf.quantize(onnx.load(prepared), nncf.Dataset(build_input_feeds(train.sample_images(300)))), target)


QUANTIZERS = {"defaults": quantize_with_defaults, "tuned": quantize_tuned, "nncf": quantize_with_nncf}


def prepare_quantized_file(source: Path, quantizer: str, train: Images) -> Path:
    """Return the path of `source` quantized by `quantizer`, cached beside `source`."""
    target = source.with_suffix(f".{quantizer}.onnx")
    if not target.exists():
        QUANTIZERS[quantizer](source, target, train)
    return target


class _FeedReader(CalibrationDataReader):
    def __init__(self, samples: Feeds) -> None:
        self._feeds = iter(samples)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


@contextlib.contextmanager
def _preprocess_model(source: Path) -> Iterator[Path]:
    """Yield a temporary copy of `source` with onnxruntime's recommended preprocessing applied."""
    with tempfile.TemporaryDirectory() as directory:
        prepared = Path(directory, "prepared.onnx")
        quant_pre_process(source, prepared, skip_symbolic_shape=True)
        yield prepared


def _build_calibration_feeds(train: Images) -> Feeds:
    return build_input_feeds(train.sample_images(CALIBRATION_IMAGES))


def _quantize_file(source: Path, target: Path, samples: Feeds, **options: Any) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        quantize_static(source, target, _FeedReader(samples), **options)


def _select_closest_candidate(candidates: list[Path], source: Path, images: Images) -> Path:
    if len(candidates) == 1:
        return candidates[0]
    reference = compute_logits(source, images)
    return min(candidates, key=lambda candidate: compute_logit_error(compute_logits(candidate, images), reference))
