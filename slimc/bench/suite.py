"""Benchmark cases, from one ONNX file or a TOML suite."""

from pathlib import Path
from typing import Any, Literal

import onnx
from google.protobuf.message import DecodeError
from pydantic import Field, PositiveFloat, PositiveInt, ValidationError

from slimc.errors import InputError
from slimc.utils.files import StrictModel, read_document

MAX_MODEL_BYTES = 2**31 - 1  # protobuf's limit


class Limits(StrictModel):
    latency_ms: PositiveFloat | None = None
    max_regression: float = Field(5.0, gt=-100)  # percent; a negative value requires a speedup
    percentile: float = Field(50.0, ge=1, le=99.9)
    input_shapes: tuple[tuple[PositiveInt, ...], ...] = ()  # one for each input, in graph order


class Case(Limits):
    name: str = ""
    model: Path
    against: Path | None = None


class Suite(Limits):
    """Limits at the top level apply to every case that does not set its own."""

    format: Literal[1]
    case: list[Case] = Field(min_length=1)


def load_cases(path: Path, against: Path | None, limits: dict[str, Any]) -> list[Case]:
    """Return the cases of the suite or ONNX file at `path`. The command-line `limits` override a suite's."""
    try:
        Limits(**limits)
    except ValidationError as error:
        problem = error.errors()[0]
        option = str(problem["loc"][0]).replace("input_shapes", "input_shape").replace("_", "-")
        raise InputError(f"--{option}: {problem['msg']}.") from error
    if path.suffix.lower() != ".toml":
        cases = [Case(name=path.name, model=path, against=against, **limits)]
    elif against:
        raise InputError("--against is for a single file. In a suite, give each case its own `against`.")
    else:
        cases = _load_suite_cases(path, limits)
    for file in (file for case in cases for file in (case.model, case.against) if file):
        if not file.is_file():
            raise InputError(f"There is no model file at {file}. Check the path.")
    return cases


def _load_suite_cases(path: Path, limits: dict[str, Any]) -> list[Case]:
    suite = read_document(path, Suite, "suite", "TOML")
    shared = suite.model_dump(include=set(Limits.model_fields), exclude_unset=True)
    cases: dict[str, Case] = {}
    for case in suite.case:
        name = case.name or case.model.as_posix()
        if name in cases:
            raise InputError(f"The suite {path} has two cases called {name!r}. Give each its own `name`.")
        files = {"model": path.parent / case.model, "against": case.against and path.parent / case.against}
        cases[name] = case.model_copy(
            update=shared | case.model_dump(exclude_unset=True) | limits | files | {"name": name}
        )
    return list(cases.values())


def read_model(path: Path) -> bytes:
    """Return the serialized model at `path`, with any external weights embedded."""
    size_error = InputError(f"{path} is larger than 2 GiB, the most that slimc bench can time.")
    try:
        model = onnx.load(path, format="protobuf") if path.stat().st_size <= MAX_MODEL_BYTES else None
    except (OSError, DecodeError) as error:
        raise InputError(f"Cannot read {path} as an ONNX model: {error}") from error
    except (ValueError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"Cannot read the external data of {path}: {str(error).rstrip('.')}. Restore the complete data file."
        ) from error
    if model is None:
        raise size_error
    if not model.graph.output:
        raise InputError(f"{path} holds no ONNX graph. Give an .onnx file or a .toml suite.")
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > MAX_MODEL_BYTES:
        raise size_error
    return model.SerializeToString()
