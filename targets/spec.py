"""The target schema, and loading of built-in targets and target files."""

import platform
import re
from pathlib import Path
from typing import Any, Literal, Self

import tomli_w
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from slimc.errors import InputError
from slimc.utils.files import StrictModel, read_document

BUILTIN_DIRECTORY = Path(__file__).parent / "builtin"
MAX_THREADS = 256
# x86 without VNNI sums two uint8 x int8 products in int16, and 2 * 255 * 64 is the largest sum that fits.
PORTABLE_WEIGHT_LIMIT = 64
DEFAULT_OPSET = 17
RUNTIME_VERSION = r"^1\.\d+(\.\d+)?$"
# The first onnxruntime 1.x to load each opset, and the oldest IR version that can carry it.
FIRST_RUNTIME = {13: 6, 14: 8, 15: 9, 16: 11, 17: 12, 18: 14, 19: 15, 20: 17, 21: 18}
IR_VERSIONS = {13: 7, 14: 7, 15: 8, 16: 8, 17: 8, 18: 8, 19: 9, 20: 9, 21: 10}

type Instructions = Literal["avx2", "avx512", "neon", "dotprod"]


class Core(StrictModel):
    """The peak throughput of a CPU core, used to estimate latency without a calibration."""

    name: str
    instructions: Instructions
    clock_ghz: PositiveFloat
    int8_macs_per_cycle: PositiveFloat
    float_macs_per_cycle: PositiveFloat
    memory_gb_per_s: PositiveFloat


class Machine(StrictModel):
    """The hardware and runtime of a measurement. `cpu` and `cores` cover only the CPUs that the process may use."""

    architecture: str
    cpu: str
    cores: int
    instructions: Instructions
    vnni: bool
    threads: int
    onnxruntime: str

    def is_timing_equivalent(self, other: Machine) -> bool:
        return self.model_dump(exclude={"cores"}) == other.model_dump(exclude={"cores"})

    def __str__(self) -> str:
        return f"{self.cpu}, {self.threads} thread{'s' * (self.threads > 1)}, onnxruntime {self.onnxruntime}"


class Calibration(StrictModel):
    """Cost model coefficients fitted on `machine`, keyed by code path and term name."""

    format: Literal[1]
    machine: Machine
    coefficients: dict[str, dict[str, NonNegativeFloat]]


class Target(StrictModel):
    """A machine to compile for. docs/targets.md describes each field."""

    format: Literal[1]
    name: str = Field(min_length=1)
    description: str = ""
    architecture: Literal["x86-64", "arm64"]
    threads: int = Field(1, ge=1, le=MAX_THREADS)
    vnni: bool = False
    activation_type: Literal["uint8", "int8"] = "uint8"
    weight_limit: int = Field(PORTABLE_WEIGHT_LIMIT, ge=1, le=127)
    width_multiple: int = Field(16, ge=1, le=1024)
    onnxruntime: str | None = Field(None, pattern=RUNTIME_VERSION)
    opset: int = Field(DEFAULT_OPSET, ge=min(IR_VERSIONS), le=max(IR_VERSIONS))
    any_cpu: bool = False
    forms: dict[str, str] = Field(default_factory=dict)
    core: Core | None = None
    calibration: Calibration | None = None

    @property
    def ir_version(self) -> int:
        return IR_VERSIONS[self.opset]

    def to_toml(self) -> str:
        # An explicit opset is exact, whereas the default rises to what the model's operators need.
        return tomli_w.dumps(self.model_dump(exclude_none=True, exclude={"opset"} - self.model_fields_set))

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    @model_validator(mode="before")
    @classmethod
    def _derive_defaults(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        arm = fields.get("architecture") == "arm64"
        defaults = {
            "activation_type": "int8" if arm else "uint8",
            "weight_limit": 127 if fields.get("vnni") is True else PORTABLE_WEIGHT_LIMIT,
        }
        if isinstance(version := fields.get("onnxruntime"), str) and re.fullmatch(RUNTIME_VERSION, version):
            defaults["opset"] = min(DEFAULT_OPSET, get_max_opset(version))
        return defaults | fields

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        x86 = self.architecture == "x86-64"
        if x86 and self.weight_limit > PORTABLE_WEIGHT_LIMIT and not self.vnni:
            raise ValueError("a weight_limit above 64 gives wrong results without VNNI; lower it or set vnni = true")
        if x86 and self.activation_type == "int8":
            raise ValueError('x86-64 has no fast kernels for int8 activations; set activation_type = "uint8"')
        if self.onnxruntime and self.opset > get_max_opset(self.onnxruntime):
            raise ValueError(f"onnxruntime {self.onnxruntime} cannot load opset {self.opset}; lower the opset")
        if self.core and x86 != self.core.instructions.startswith("avx"):
            raise ValueError(f"{self.architecture} has no {self.core.instructions} instructions")
        if self.calibration and self.calibration.machine.architecture != self.architecture:
            raise ValueError("the calibration is from another architecture; run `slimc calibrate` again")
        return self


def get_max_opset(onnxruntime: str) -> int:
    minor = int(onnxruntime.split(".")[1])
    if minor < min(FIRST_RUNTIME.values()):
        raise InputError(f"onnxruntime {onnxruntime} has no per-channel quantization; use 1.6 or later")
    return max(opset for opset, first in FIRST_RUNTIME.items() if first <= minor)


def list_builtin_names() -> list[str]:
    return ["host", *sorted(path.stem for path in BUILTIN_DIRECTORY.glob("*.toml"))]


def _create_host_target() -> Target:
    architecture = "arm64" if platform.machine().lower() in ("arm64", "aarch64") else "x86-64"
    fields = {"name": "host", "description": "This machine", "architecture": architecture, "any_cpu": True}
    return Target.model_validate({"format": 1, **fields})


def resolve_target(name_or_path: str | Path | Target, threads: int | None = None) -> Target:
    """Load a built-in target by name, or a TOML file by path. `threads` overrides its thread count."""
    if isinstance(name_or_path, Target):
        target = name_or_path
    elif name_or_path == "host":
        target = _create_host_target()
    elif name_or_path in list_builtin_names():
        target = read_document(BUILTIN_DIRECTORY / f"{name_or_path}.toml", Target, "target", "TOML")
    elif Path(name_or_path).suffix or Path(name_or_path).is_file():
        target = read_document(Path(name_or_path), Target, "target", "TOML")
    else:
        raise InputError(
            f"Unknown target '{name_or_path}'. Give a TOML file or one of: {', '.join(list_builtin_names())}."
        )
    if threads is None:
        return target
    if not 1 <= threads <= MAX_THREADS:
        raise InputError(f"--threads must be between 1 and {MAX_THREADS}, not {threads}.")
    return target.model_copy(update={"threads": threads})
