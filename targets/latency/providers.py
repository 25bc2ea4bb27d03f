"""Latency providers: measurement on the host or a board, and estimation from a cost model."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import onnx

from slimc.errors import InputError
from slimc.ir.array_error import compute_array_error
from slimc.targets.cost_model import fitting
from slimc.targets.cost_model.features import CostModel, extract_kernels
from slimc.targets.cost_model.throughput import estimate_cost_model
from slimc.targets.latency.ssh_device import AGENT_SOURCE, DeviceConnectionError, SshDevice
from slimc.targets.lowering import nms
from slimc.targets.runtime import agent, sessions
from slimc.targets.runtime.node_name_map import NodeNameMap
from slimc.targets.spec import Calibration, Machine, Target, get_max_opset, resolve_target

logger = logging.getLogger(__name__)

__all__ = [
    "DeviceConnectionError",
    "Latency",
    "LatencyProvider",
    "LayerTime",
    "ModelExecutionError",
    "open_latency_provider",
]

type LatencySource = Literal["measured", "estimated"]
type InputFeed = dict[str, np.ndarray]
type InputShapes = dict[str, tuple[int, ...]]
SUSTAINED_SECONDS, SUSTAINED_WINDOWS, THROTTLED_RATIO = 10.0, 9, 1.1
OUTPUT_TOLERANCE = 0.02  # fraction of an output's range; allows for rounding ties in float operators
# Assumed tail latency of an estimate: percentile -> multiple of the median.
ESTIMATED_TAIL = {50: 1.0, 90: 1.1, 99: 1.3, 100: 1.5}


class ModelExecutionError(InputError):
    """onnxruntime failed to load or run a model."""


@dataclass(frozen=True)
class Latency:
    """`ms` is at the requested percentile. `low_ms` to `high_ms` is its 95% interval, or an estimate's range."""

    ms: float
    median_ms: float
    p90_ms: float
    p99_ms: float
    runs: int
    low_ms: float
    high_ms: float
    source: LatencySource


@dataclass(frozen=True)
class LayerTime:
    name: str
    op: str
    ms: float


def select_timings(runs: np.ndarray, percentile: float) -> np.ndarray:
    """Select from rows of (turn, wall ms, CPU ms): wall time if `percentile` > 50, otherwise CPU time."""
    return runs[:, 1 if percentile > 50 else 2]


def summarize_runs(runs: np.ndarray, percentile: float) -> Latency:
    def get_percentile(point: float) -> float:
        return float(np.percentile(select_timings(runs, point), point))

    turn_count = len(np.unique(runs[:, 0]))  # the effective sample size: runs within a turn are correlated
    half_width = 1.96 * math.sqrt(percentile * (100 - percentile) / turn_count)
    low, high = np.percentile(
        select_timings(runs, percentile), np.clip([percentile - half_width, percentile + half_width], 0, 100)
    )
    return Latency(
        get_percentile(percentile),
        get_percentile(50),
        get_percentile(90),
        get_percentile(99),
        len(runs),
        float(low),
        float(high),
        "measured",
    )


class LatencyProvider(ABC):
    """A source of latencies for a target. Use it as a context manager to close a board's connection."""

    target: Target
    source: LatencySource

    @property
    @abstractmethod
    def machine(self) -> dict[str, Any]:
        """The machine that the latencies apply to: at least architecture, cpu, threads and onnxruntime."""

    @abstractmethod
    def get_latencies(
        self, models: Sequence[bytes], seconds: float, percentile: float = 50, inputs: InputFeed | None = None
    ) -> list[Latency]:
        """Return the batch-1 latency of each model, from about `seconds` of interleaved runs after warm-up.

        `inputs` defaults to random values, which affects the latency only of models with NMS.
        """

    @abstractmethod
    def profile_layers(self, model: bytes) -> list[LayerTime]:
        """Return the time of each node of the fused graph. Nodes that onnxruntime inserted may share a name."""

    @abstractmethod
    def get_cost_model(self) -> CostModel: ...

    def validate_on_device(
        self, model: bytes, inputs: dict[str, np.ndarray], seconds: float = SUSTAINED_SECONDS
    ) -> dict[str, Any] | None:
        """Check outputs, memory and throttling over `seconds` on the board. Return None without a board."""
        return None

    def create_fallback(self) -> LatencyProvider:
        """Return a provider that estimates for the same target, for use after `DeviceConnectionError`."""
        return self

    def close(self) -> None:  # noqa: B027  (only a board has anything to close)
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class EstimatedLatencyProvider(LatencyProvider):
    source = "estimated"

    def __init__(self, target: Target) -> None:
        self.target = target
        if target.calibration and target.calibration.machine.threads == target.threads:
            self._cost_model = fitting.create_cost_model(target.calibration)
            self._machine = {**target.calibration.machine.model_dump(), "basis": "calibration"}
        elif target.core:
            self._cost_model = estimate_cost_model(target.core, target.threads)
            self._machine = {
                "architecture": target.architecture,
                "cpu": f"{target.core.name} at {target.core.clock_ghz:g} GHz",
                "threads": target.threads,
                "onnxruntime": target.onnxruntime,
                "basis": "throughput",
            }
        elif target.calibration:
            raise InputError(
                f"Target {target.name} was calibrated with --threads {target.calibration.machine.threads}, "
                f"not {target.threads}. Use that many, or calibrate again."
            )
        else:
            raise InputError(
                f"Target {target.name} cannot be measured on this machine and has no [core] table to estimate from. "
                "Add one (see `slimc targets arm64`), or give --board."
            )

    @property
    def machine(self) -> dict[str, Any]:
        return self._machine

    def get_latencies(
        self, models: Sequence[bytes], seconds: float, percentile: float = 50, inputs: InputFeed | None = None
    ) -> list[Latency]:
        tail = np.interp([percentile, 50, 90, 99], list(ESTIMATED_TAIL), list(ESTIMATED_TAIL.values()))
        latencies = []
        for model in models:
            ms, median, p90, p99 = (tail * self._cost_model.predict_model_ms(onnx.load_from_string(model))).tolist()
            low, high = (ms * factor for factor in self._cost_model.spread)
            latencies.append(Latency(ms, median, p90, p99, 0, low, high, self.source))
        return latencies

    def profile_layers(self, model: bytes) -> list[LayerTime]:
        kernels = extract_kernels(onnx.load_from_string(model))
        return [LayerTime(kernel.name, kernel.op, self._cost_model.predict_kernel_ms(kernel)) for kernel in kernels]

    def get_cost_model(self) -> CostModel:
        return self._cost_model


class MeasuredLatencyProvider(LatencyProvider):
    """Measures on `board`, or in this process if `board` is None."""

    source = "measured"

    def __init__(self, target: Target, board: str | None = None) -> None:
        self.target, self._device = target, SshDevice(board) if board else None
        self._calibration: Calibration | None = None
        try:
            self._description = self._send_request(
                "describe_machine", saturation_model=sessions.build_saturation_test_model()
            )
        except BaseException:
            self.close()
            raise

    @property
    def measured_on(self) -> Machine:
        return Machine(**self._description | {"threads": self.target.threads})

    @property
    def machine(self) -> dict[str, Any]:
        return self.measured_on.model_dump() | ({"board": self._device.url} if self._device else {})

    def require_match(self) -> None:
        """Raise `InputError` if the machine cannot run the target's models correctly."""
        self._raise_on_mismatch(_describe_mismatch(self.target, self.measured_on))

    def require_enough_cores(self) -> None:
        """Raise `InputError` if the target's threads would have to share cores."""
        self._raise_on_mismatch(_describe_core_shortage(self.target, self.measured_on))

    def require_core_type(self) -> None:
        """Raise `InputError` if the target names an Arm core and the machine has a core of any other type."""
        target, cpu = self.target, self.measured_on.cpu
        if target.any_cpu or target.calibration or not target.core:
            return
        if target.core.name in agent.ARM_PARTS.values() and cpu != target.core.name:
            self._raise_on_mismatch(
                f"has {cpu} cores, but target {target.name} has {target.core.name}. Use --target {target.architecture}"
            )

    def _raise_on_mismatch(self, problem: str | None) -> None:
        if problem:
            self.close()
            raise InputError(f"{f'The board {self._device.url}' if self._device else 'This machine'} {problem}.")

    def _send_request(self, call: str, **arguments: Any) -> Any:
        arguments["threads"] = self.target.threads
        reply = (self._device or agent).handle_request(call, arguments)
        if "error" in reply:
            location = self._device.url if self._device else "this machine"
            if reply.get("is_storage_error"):
                raise sessions.TemporaryStorageError(f"On {location}: {reply['error']}")
            raise ModelExecutionError(f"onnxruntime cannot run the model on {location}: {reply['error']}")
        return reply["result"]

    def benchmark_interleaved(
        self,
        models: Sequence[bytes],
        seconds: float,
        inputs: InputFeed | None = None,
        shapes: Sequence[InputShapes] | None = None,
    ) -> list[np.ndarray]:
        """Return rows of (turn, wall ms, CPU ms) for each model, from new sessions."""
        return self._send_request(
            "benchmark_interleaved", models=list(models), seconds=seconds, inputs=inputs, shapes=shapes
        )

    def get_latencies(
        self, models: Sequence[bytes], seconds: float, percentile: float = 50, inputs: InputFeed | None = None
    ) -> list[Latency]:
        return [summarize_runs(runs, percentile) for runs in self.benchmark_interleaved(models, seconds, inputs)]

    def profile_layers(self, model: bytes, runs: int = 5, shapes: InputShapes | None = None) -> list[LayerTime]:
        names = NodeNameMap(onnx.load_from_string(model))
        rows = self._send_request("profile_model", model=names.tagged.SerializeToString(), runs=runs, shapes=shapes)
        return [LayerTime(names.get_original_name(name), op, ms) for name, op, ms in rows]

    def get_cost_model(self) -> CostModel:
        if self._calibration is None:
            stored = self.target.calibration
            usable = stored if stored and stored.machine.is_timing_equivalent(self.measured_on) else None
            self._calibration = usable or fitting.load_or_fit_calibration(self)
        return fitting.create_cost_model(self._calibration)

    def validate_on_device(
        self, model: bytes, inputs: dict[str, np.ndarray], seconds: float = SUSTAINED_SECONDS
    ) -> dict[str, Any] | None:
        if not self._device:
            return None
        cold_start = self._send_request(
            "measure_cold_start_in_subprocess", source=AGENT_SOURCE, model=model, inputs=inputs
        )
        expected = sessions.open_evaluation_session(model, self.target).run(None, inputs)
        error = _compute_output_error(onnx.load_from_string(model), cold_start.pop("outputs"), expected)
        windows = self._send_request(
            "measure_sustained_latency", model=model, seconds=seconds, windows=SUSTAINED_WINDOWS
        )
        start, *_, end = (float(np.median(third)) for third in np.array_split(windows, 3))
        return {
            "outputs_match": error <= OUTPUT_TOLERANCE,
            "output_error": error,
            **cold_start,
            "sustained_seconds": seconds,
            "sustained_ms": windows,
            "slowdown": end / start,
            "throttles": end / start > THROTTLED_RATIO,
        }

    def create_fallback(self) -> LatencyProvider:
        generic = resolve_target(self.target.architecture)
        overrides = {
            "calibration": self._calibration or self.target.calibration,
            "core": self.target.core or generic.core,
        }
        return EstimatedLatencyProvider(self.target.model_copy(update=overrides))

    def close(self) -> None:
        if self._device:
            self._device.close()


def _compute_output_error(
    model: onnx.ModelProto, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]
) -> float:
    if list(model.graph.output) == nms.DETECTION_OUTPUTS:
        # A rounding tie can reorder detections or add a low-scoring one, so compare only the sorted scores.
        scores = [outputs[1] for outputs in (actual, expected)]
        count = 1 + max(map(len, scores))
        return float(np.abs(np.subtract(*(np.pad(values, (0, count - len(values))) for values in scores))).max())
    return max(_compute_clamped_error(*pair) for pair in zip(actual, expected, strict=True))


def _compute_clamped_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the maximum absolute error relative to the range of `expected`, clamped to 1."""
    if actual.shape != expected.shape:
        return 1.0
    if np.array_equal(actual, expected, equal_nan=True):
        return 0.0
    return float(np.fmin(compute_array_error(actual.astype(float), expected.astype(float)), 1.0))


def _describe_core_shortage(target: Target, machine: Machine) -> str | None:
    if machine.cores >= target.threads:
        return None
    return (
        f"has {machine.cores} usable core{'s' * (machine.cores > 1)} for {target.threads} threads. "
        "Lower --threads, or raise the CPU affinity (taskset) or CPU quota of the process"
    )


def _describe_mismatch(target: Target, machine: Machine) -> str | None:
    """Return why `machine` cannot run models for `target` correctly, or None if it can."""
    if machine.architecture != target.architecture:
        return f"is {machine.architecture}, but target {target.name} is {target.architecture}. Give a matching --target"
    if target.vnni and not machine.vnni:
        return f"has no VNNI, which target {target.name} relies on. Use --target x86-64"
    if shortage := _describe_core_shortage(target, machine):
        return shortage
    if get_max_opset(machine.onnxruntime) < target.opset:
        return (
            f"has onnxruntime {machine.onnxruntime}, which cannot load opset {target.opset}. "
            f'Upgrade it, or set onnxruntime = "{machine.onnxruntime}" in a target file'
        )
    return None


def _can_represent_target(machine: Machine, target: Target) -> bool:
    """Return whether timings on `machine` are valid for `target`."""
    if mismatch := _describe_mismatch(target, machine):
        logger.debug("The host %s", mismatch)
        return False
    if target.calibration:
        return machine.cpu == target.calibration.machine.cpu
    return target.any_cpu or not target.core or machine.cpu == target.core.name


def open_latency_provider(target: Target, board: str | None = None) -> LatencyProvider:
    """Return the first available provider: `board`, the host, the target's calibration, its core's throughput."""
    if (
        not board
        and target != resolve_target("host", target.threads)
        and not _can_represent_target(sessions.describe_host(target.threads), target)
    ):
        logger.debug("Estimating latency: the host does not match target %s", target.name)
        return EstimatedLatencyProvider(target)
    provider = MeasuredLatencyProvider(target, board)
    provider.require_match()
    provider.require_core_type()
    logger.debug("Measuring latency for target %s on %s", target.name, provider.measured_on)
    return provider
