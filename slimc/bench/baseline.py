"""A stored baseline: a directory with timings, and copies of the models so that any machine can remeasure them."""

import contextlib
import hashlib
from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveFloat

from slimc.bench.gate import StoredTimings
from slimc.bench.shapes import ShapedModel, format_shapes
from slimc.bench.suite import MAX_MODEL_BYTES, Case
from slimc.errors import InputError
from slimc.targets.latency.providers import InputShapes, LayerTime
from slimc.targets.spec import Machine
from slimc.utils.files import OutputFile, StrictModel, read_bytes, read_document

INDEX_NAME = "baseline.json"


class BaselineEntry(StrictModel):
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    percentile: float
    rounds: list[PositiveFloat] = Field(min_length=1)
    layers: list[LayerTime]
    input_shapes: InputShapes | None = None

    @property
    def file_name(self) -> str:
        return f"{self.sha256[:16]}.onnx"


class BaselineIndex(StrictModel):
    format: Literal[1]
    machine: Machine
    cases: dict[str, BaselineEntry] = Field(min_length=1)


def compute_digest(model: bytes) -> str:
    return hashlib.sha256(model).hexdigest()


class Baseline:
    def __init__(self, path: Path, cases: list[Case]) -> None:
        self._path = path / INDEX_NAME if path.is_dir() else path
        self._index = read_document(self._path, BaselineIndex, "baseline", "JSON")
        self._entries = self._index.cases
        if len(cases) == len(self._entries) == 1:  # match a single case regardless of its name
            self._entries = {cases[0].name: next(iter(self._entries.values()))}
        if not any(case.name in self._entries for case in cases):
            raise InputError(
                f"The baseline {self._path} has none of these cases; it holds {', '.join(self._entries)}. "
                "Save a new one with --save-baseline."
            )

    def get_reference(self, case: Case, shapes: InputShapes, machine: Machine) -> ShapedModel | StoredTimings | None:
        """Return the stored model, or else its timings if valid for `shapes` and `machine`, or None for a new case."""
        if (entry := self._entries.get(case.name)) is None:
            return None
        model_path = self._path.with_name(entry.file_name)
        if model_path.exists():
            model = read_bytes(model_path, "baseline model", MAX_MODEL_BYTES)
            if compute_digest(model) != entry.sha256:
                raise InputError(
                    f"{model_path} is not the model that the baseline recorded. Restore it or save a new one."
                )
            return ShapedModel.resolve(model, case.input_shapes, f"the baseline model {model_path}")
        if not self._index.machine.is_timing_equivalent(machine):
            problem = f"was measured on another machine ({self._index.machine}; this is {machine})"
        elif entry.percentile != case.percentile:
            problem = f"holds percentile {entry.percentile:g}, not {case.percentile:g}"
        elif entry.input_shapes is None and case.input_shapes:
            problem = "records no input shapes"
        elif entry.input_shapes is not None and list(entry.input_shapes.values()) != list(shapes.values()):
            problem = f"was measured with inputs {format_shapes(entry.input_shapes)}, not {format_shapes(shapes)}"
        else:
            return StoredTimings(entry.rounds, entry.layers)
        raise InputError(
            f"The baseline for {case.name} {problem}, and cannot be timed again because {model_path} is missing. "
            "Restore that file, or save a new baseline here with --save-baseline."
        )


def get_index_file(directory: Path) -> OutputFile:
    return OutputFile(
        directory / INDEX_NAME, "baseline index", lambda content: bool(BaselineIndex.model_validate_json(content))
    )


def _get_model_file(directory: Path, entry: BaselineEntry) -> OutputFile:
    return OutputFile(
        directory / entry.file_name,
        "baseline model",
        lambda content: compute_digest(content) == entry.sha256,
        MAX_MODEL_BYTES,
    )


def save_baseline(directory: Path, machine: Machine, entries: dict[str, tuple[BaselineEntry, bytes]]) -> None:
    """Write the models, then the index, then delete the unmodified models that only the previous index referenced."""
    index_file = get_index_file(directory)
    index_file.check()
    stale: dict[str, BaselineEntry] = {}
    with contextlib.suppress(InputError):
        previous_index = read_document(index_file.path, BaselineIndex, "baseline", "JSON")
        stale = {entry.file_name: entry for entry in previous_index.cases.values()}
    for entry, model in entries.values():
        _get_model_file(directory, entry).write(model)
        stale.pop(entry.file_name, None)
    index = BaselineIndex(format=1, machine=machine, cases={name: entry for name, (entry, _) in entries.items()})
    index_file.write(index.model_dump_json(indent=1) + "\n")
    for entry in stale.values():
        if (model_file := _get_model_file(directory, entry)).is_replaceable():
            model_file.path.unlink(missing_ok=True)
