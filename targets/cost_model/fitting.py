"""Fitting of cost model coefficients to kernel timings, and their on-disk cache."""

import hashlib
import itertools
import logging
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import onnx
import platformdirs

from slimc.errors import InputError
from slimc.targets.cost_model import microbenchmarks
from slimc.targets.cost_model.features import CostModel, Kernel, extract_features, extract_kernels
from slimc.targets.spec import Calibration, Machine, Target
from slimc.utils.files import read_document, write_file_atomically

logger = logging.getLogger(__name__)


QUICK_CALIBRATION_SECONDS = 4.0
SPREAD = (0.8, 1.25)  # docs/targets.md gives the errors measured over the zoo
PROFILED_RUNS = 7
OVERHEAD_LAYER_COUNT = 40
NOISE_MS = 0.004  # the profiler's resolution is 1 microsecond, so shorter timings are mostly noise


class Timing(Protocol):
    @property
    def ms(self) -> float: ...


class NodeTiming(Timing, Protocol):
    @property
    def name(self) -> str: ...

    @property
    def op(self) -> str: ...


class Profiler(Protocol):
    """The measurements that fitting needs. `MeasuredLatencyProvider` implements it."""

    target: Target

    @property
    def measured_on(self) -> Machine: ...

    def get_latencies(self, models: Sequence[bytes], seconds: float) -> Sequence[Timing]: ...

    def profile_layers(self, model: bytes, runs: int) -> Sequence[NodeTiming]: ...


def create_cost_model(calibration: Calibration) -> CostModel:
    return CostModel(calibration.machine.instructions, calibration.coefficients, SPREAD)


def load_or_fit_calibration(profiler: Profiler) -> Calibration:
    """Return the cached calibration of the machine, or fit one if the cache entry is missing or corrupt."""
    try:
        return read_document(_get_cache_path(profiler.measured_on, profiler.target), Calibration, "cost model", "JSON")
    except InputError as error:
        logger.debug("Fitting a new cost model: %s", error)
    return fit_calibration(profiler, QUICK_CALIBRATION_SECONDS)


def fit_calibration(profiler: Profiler, seconds: float) -> Calibration:
    """Run microbenchmarks for about `seconds` (at least one round), then fit and cache the coefficients."""
    samples: dict[str, list[tuple[dict[str, float], float]]] = defaultdict(list)
    overhead_ms = _measure_profiler_overhead_ms(profiler)
    for microbenchmark in _generate_microbenchmarks(profiler.target, seconds):
        for kernel, ms in _measure_kernels(profiler, microbenchmark):
            path, terms = extract_features(kernel, profiler.measured_on.instructions)
            samples[path].append((terms, max(0.0, ms - overhead_ms)))
    if "int8-direct" not in samples:
        raise InputError(f"No int8 convolution could be timed on {profiler.measured_on}. Upgrade onnxruntime there.")
    coefficients = {path: fit_path(rows) for path, rows in sorted(samples.items())}
    calibration = Calibration(format=1, machine=profiler.measured_on, coefficients=coefficients)
    try:
        write_file_atomically(_get_cache_path(profiler.measured_on, profiler.target), calibration.model_dump_json())
    except InputError as error:
        logger.debug("The cost model was not cached: %s", error)
    return calibration


def fit_path(samples: list[tuple[dict[str, float], float]]) -> dict[str, float]:
    """Fit non-negative coefficients to (features, ms) `samples`, minimizing relative error.

    Iterative reweighting limits the influence of outliers.
    """
    from scipy.optimize import nnls  # slow to import, and a cached model never needs it

    terms = list(samples[0][0])
    features = np.array([[amounts[term] for term in terms] for amounts, _ in samples], float)
    times = np.array([ms for _, ms in samples])
    feature_scales = features.max(axis=0).clip(min=1)
    weights = relative = 1 / (times + NOISE_MS)
    for _ in range(5):
        coefficients = (
            nnls(features / feature_scales * weights[:, None], times * weights, maxiter=1000)[0] / feature_scales
        )
        errors = np.abs(features @ coefficients - times) * relative
        weights = relative / np.sqrt(np.maximum(errors, 0.05))
    return {
        term: float(f"{coefficient:.4g}")
        for term, coefficient in zip(terms, coefficients, strict=True)
        if coefficient or term == "calls"
    }


def _generate_microbenchmarks(target: Target, seconds: float) -> Iterator[onnx.ModelProto]:
    deadline = time.monotonic() + seconds
    yield microbenchmarks.build_large_linear(target)
    yield from microbenchmarks.generate_round(target, 0)
    later = itertools.chain.from_iterable(microbenchmarks.generate_round(target, seed) for seed in itertools.count(1))
    yield from itertools.takewhile(lambda _: time.monotonic() < deadline, later)


def _measure_kernels(profiler: Profiler, microbenchmark: onnx.ModelProto) -> list[tuple[Kernel, float]]:
    """Pair kernels with their timings by name, or else by operator and order.

    Nodes that onnxruntime adds share names, and its older versions lose the names of those that they fuse.
    """
    layers = profiler.profile_layers(microbenchmark.SerializeToString(), PROFILED_RUNS)
    kernels = extract_kernels(microbenchmark)
    counts = Counter([layer.name for layer in layers] + [kernel.name for kernel in kernels])
    unique_names = {layer.name for layer in layers if counts[layer.name] == 2} & {kernel.name for kernel in kernels}
    groups: dict[str, tuple[list[Kernel], list[float]]] = defaultdict(lambda: ([], []))
    for kernel in kernels:
        groups[kernel.name if kernel.name in unique_names else kernel.op][0].append(kernel)
    for layer in layers:
        groups[layer.name if layer.name in unique_names else layer.op][1].append(layer.ms)
    return [
        pair
        for group_kernels, times in groups.values()
        if len(group_kernels) == len(times)
        for pair in zip(group_kernels, times, strict=True)
    ]


def _measure_profiler_overhead_ms(profiler: Profiler) -> float:
    chain = microbenchmarks.build_small_conv_chain(profiler.target, OVERHEAD_LAYER_COUNT).SerializeToString()
    profiled = sum(layer.ms for layer in profiler.profile_layers(chain, PROFILED_RUNS))
    return max(0.0, profiled - profiler.get_latencies([chain], 0.02)[0].ms) / OVERHEAD_LAYER_COUNT


def _get_cache_path(machine: Machine, target: Target) -> Path:
    cache_directory = Path(os.environ.get("SLIMC_CACHE") or platformdirs.user_cache_dir("slimc"))
    # The key includes the source code, because coefficients are valid only for the same features and microbenchmarks.
    module_names = ("features", "kernels", "microbenchmarks", "fitting")
    sources = [Path(__file__).with_name(f"{name}.py").read_text() for name in module_names]
    key = [machine.model_dump_json(exclude={"cores"}), target.activation_type, *sources]
    return cache_directory / "cost-models" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:20]}.json"
