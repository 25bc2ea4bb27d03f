"""The public API: `compile`, `Result` and `load`."""

import hashlib
import io
import json
import logging
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from slimc.distributed.process_group import ProcessGroup, init_process_group
from slimc.driver.compile import CompileOutputs, run_compilation
from slimc.driver.output_directory import (
    REPORT_FILENAME,
    check_output_directory,
    hash_file,
    read_file_hashes,
    write_output_directory,
)
from slimc.errors import InputError, summarize_error
from slimc.ir import serialization
from slimc.ir.graph import Graph
from slimc.passes.plan_file import as_toml
from slimc.plan import Plan
from slimc.report.export_result import INT8_MODEL_FILE, PARETO_FILE_PATTERN
from slimc.report.html_report import render_changed_predictions, render_html
from slimc.report.redaction import redact_paths
from slimc.report.summary import format_summary
from slimc.utils.files import MAX_DOCUMENT_BYTES, read_bytes
from slimc.utils.log_suppression import suppress_logs
from slimc.utils.torch_state import isolate_torch_state

logger = logging.getLogger(__name__)

FLOAT_MODEL_FILE, EXPORTED_PROGRAM_FILE = "model.onnx", "model.pt2"
STUDENT_GRAPH_FILE, STUDENT_WEIGHTS_FILE, PLAN_FILE = "student.json", "student.safetensors", "plan.toml"
HTML_REPORT_FILE, CHANGED_PREDICTIONS_FILE, TRAINING_LOG_FILE = (
    "report.html",
    "changed_predictions.html",
    "training.jsonl",
)
OUTPUT_FILES = (
    INT8_MODEL_FILE,
    FLOAT_MODEL_FILE,
    EXPORTED_PROGRAM_FILE,
    STUDENT_GRAPH_FILE,
    STUDENT_WEIGHTS_FILE,
    PLAN_FILE,
    HTML_REPORT_FILE,
    CHANGED_PREDICTIONS_FILE,
    TRAINING_LOG_FILE,
    REPORT_FILENAME,
)


class Student(nn.Module):
    """The compiled float model, with the original's inputs and outputs. Its layers are under `network`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.network, self._layout = graph.copy().module, graph.signature.output_layout
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:
        outputs = self.network(*inputs)

        def unflatten_outputs(layout: Any) -> Any:
            if isinstance(layout, dict):
                return {key: unflatten_outputs(item) for key, item in layout.items()}
            if isinstance(layout, list):
                return tuple(map(unflatten_outputs, layout))
            return None if layout is None else outputs[layout]

        return unflatten_outputs(self._layout)


@dataclass(frozen=True)
class Result(CompileOutputs):
    """The report and the models of one compile."""

    def __repr__(self) -> str:
        return f"Result(status={self.report['status']!r}, latency_ms={self.report['latency']['ms']:.3g})"

    @property
    def passed(self) -> bool:
        """Whether the status is `met`, or `unverified` under a plan that is not strict."""
        return self.report["status"] in (("met",) if self.report["strict"] else ("met", "unverified"))

    @cached_property
    @isolate_torch_state()
    def model(self) -> nn.Module:
        return Student(self.student)

    def summary(self) -> str:
        """Return the comparison table, the notes and the status as text."""
        return format_summary(self.report)

    @isolate_torch_state()
    def save(self, folder: str | Path) -> Path:
        """Write every output file to `folder`. A previous result is replaced only after all new files are complete."""
        folder = Path(folder).expanduser()
        if not self.is_writer:
            return folder
        layout, tensors = serialization.serialize_graph(self.student)
        weights = safetensors.torch.save(tensors)
        layout |= {"weights_sha256": hashlib.sha256(weights).hexdigest()}  # for a copy that lacks the report
        contents = {
            INT8_MODEL_FILE: self.int8_onnx,
            FLOAT_MODEL_FILE: self.float_onnx,
            STUDENT_GRAPH_FILE: json.dumps(layout).encode(),
            STUDENT_WEIGHTS_FILE: weights,
            PLAN_FILE: as_toml(self.report["plan"], "The passes of one compile, with every choice resolved.").encode(),
            TRAINING_LOG_FILE: "".join(f"{json.dumps(entry)}\n" for entry in self.report["training"]).encode(),
            **self.pareto_files,
        }
        try:
            contents[EXPORTED_PROGRAM_FILE] = self._serialize_exported_program()
        except Exception as error:  # the other files do not depend on torch.export
            logger.debug("Cannot export the student as a program", exc_info=True)
            notes = {"notes": [f"{EXPORTED_PROGRAM_FILE} was not written: {summarize_error(error)}"]}
            self.report["notes"] += [
                note for note in redact_paths(notes, self.input_files)["notes"] if note not in self.report["notes"]
            ]
        pages = {HTML_REPORT_FILE: render_html(self.report)}
        if (changed := self.report["accuracy"]["changed"]) and changed["count"]:
            pages[CHANGED_PREDICTIONS_FILE] = render_changed_predictions(self.report, self.thumbnails)
        contents |= {name: page.encode(errors="xmlcharrefreplace") for name, page in pages.items()}
        files = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
        contents[REPORT_FILENAME] = (
            json.dumps(self.report | {"files": files}, indent=2, allow_nan=False).encode() + b"\n"
        )
        write_output_directory(folder, contents, self.input_files)
        return folder

    def _serialize_exported_program(self) -> bytes:
        inputs = tuple(torch.zeros(2, *size[1:]) for size in self.student.signature.input_shapes)
        file = io.BytesIO()
        with suppress_logs():
            sizes = (tuple({0: torch.export.Dim.AUTO} for _ in inputs),)
            program = torch.export.export(Student(self.student), inputs, dynamic_shapes=sizes)
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)  # contains local file paths
            torch.export.save(program, file)
        return file.getvalue()


def compile(
    model: nn.Module | str | Path, plan: Plan | None = None, *, started: float | None = None, fresh: bool = False
) -> Result:
    """Compile a module, a model file or a pretrained name. `model` is never modified.

    `started` is the `time.monotonic` value at which the time limit began; by default, now. `fresh` ignores the cache.
    """
    started = started or time.monotonic()
    with init_process_group() as process_group:
        return compile_in_process_group(process_group, model, Plan() if plan is None else plan, started, fresh)


def compile_in_process_group(
    process_group: ProcessGroup, model: nn.Module | str | Path, plan: Plan, started: float, fresh: bool
) -> Result:
    """Like `compile`, for a caller that has already initialized `process_group`."""
    return Result(**vars(run_compilation(process_group, model, plan, started, fresh)))


def check_output_files(output_directory: Path, inputs: tuple[Path, ...]) -> None:
    """Raise InputError if saving would fail, or would overwrite one of `inputs` or a file that slimc did not write."""
    existing = (path.relative_to(output_directory) for path in output_directory.glob(PARETO_FILE_PATTERN.format("*")))
    pareto_names = PARETO_FILE_PATTERN.format("01"), *(path.as_posix() for path in existing)
    check_output_directory(output_directory, (*OUTPUT_FILES, *pareto_names), inputs)


def _read_json(path: Path) -> Any:
    return json.loads(read_bytes(path, "file", MAX_DOCUMENT_BYTES))


def _check_student_hashes(output_directory: Path, weights_hash: str | None) -> None:
    """Raise ValueError if a student file differs from `weights_hash` or from its hash in report.json."""
    hashes = read_file_hashes(output_directory / REPORT_FILENAME)
    for name, expected in (
        (STUDENT_GRAPH_FILE, hashes.get(STUDENT_GRAPH_FILE)),
        (STUDENT_WEIGHTS_FILE, weights_hash or hashes.get(STUDENT_WEIGHTS_FILE)),
    ):
        if expected is not None and hash_file(output_directory / name) != expected:
            raise ValueError(f"{name} is damaged or was edited: it does not match its SHA-256 hash")


@isolate_torch_state()
def load(folder: str | Path) -> nn.Module:
    """Load the float student from the output directory `folder`, as a trainable module in eval mode."""
    folder = Path(folder).expanduser()
    try:
        layout = _read_json(folder / STUDENT_GRAPH_FILE)
        if layout["format"] != serialization.FORMAT_VERSION:
            raise InputError(
                f"{folder / STUDENT_GRAPH_FILE} has format {layout['format']}, from a newer slimc. Upgrade slimc."
            )
        _check_student_hashes(folder, layout.get("weights_sha256"))
        return Student(
            serialization.deserialize_graph(layout, safetensors.torch.load_file(folder / STUDENT_WEIGHTS_FILE))
        )
    except InputError:
        raise
    except (OSError, LookupError, TypeError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{folder} does not contain a complete slimc result ({error}). Restore it or compile again."
        ) from error
