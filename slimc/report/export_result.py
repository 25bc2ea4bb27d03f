"""The input of the report: the exported models, their measurements, and a record of the run."""

from dataclasses import dataclass
from typing import Any

from slimc.data import DataSplits
from slimc.evaluation.evaluator import EvaluationResult, Evaluator
from slimc.ir.graph import Graph
from slimc.passes.constraints import Constraints
from slimc.targets.latency.providers import Latency, LayerTime

INT8_MODEL_FILE = "model.int8.onnx"
PARETO_FILE_PATTERN = "pareto/model-{}.int8.onnx"


@dataclass(frozen=True)
class SimulationCheck:
    """The comparison of the int8 file with its fake-quantized PyTorch graph."""

    samples: int
    agreement: float  # in points of the task's agreement metric
    error: float  # root mean square, as a fraction of the output range
    tolerance: float


@dataclass(frozen=True)
class MeasuredFile:
    """A verified int8 file with its validation score and latency."""

    content: bytes
    parameter_count: int
    score: EvaluationResult
    latency: Latency


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    # Models
    original: Graph
    student: Graph
    quantized: Graph
    main_file: MeasuredFile
    pareto_front: dict[str, MeasuredFile]  # by path relative to the output directory, fastest first
    float_file: bytes
    original_bytes: int
    unpruned_int8_file: bytes | None  # the model before unstructured pruning, if the plan has any

    # Measurements
    student_drop: float | None  # of the float student; measured only if the int8 file exceeds `max_drop`
    test_scores: tuple[EvaluationResult, EvaluationResult] | None  # the original's and the file's, on `data.test`
    original_latency: Latency
    layers: list[LayerTime]
    unfused: list[str]  # ONNX nodes that onnxruntime did not fuse into integer kernels
    float_error: float
    simulation: SimulationCheck
    board: dict[str, Any] | None  # results of the checks on the board
    board_lost: str | None  # the connection error, if there was one
    machine: dict[str, Any]

    # Run
    target_name: str
    task_name: str
    data: DataSplits
    evaluator: Evaluator
    constraints: Constraints
    time_limit: float
    curve: list[dict[str, Any]]  # latency and accuracy of each evaluated candidate
    training_log: list[dict[str, Any]]
    training_seconds: float
    training_outcomes: list[tuple[float, float]]  # each candidate's drop before and after training
    notes: list[str]

    @property
    def int8_file(self) -> bytes:
        return self.main_file.content

    @property
    def score(self) -> EvaluationResult:
        return self.main_file.score

    @property
    def latency(self) -> Latency:
        return self.main_file.latency

    @property
    def pareto_files(self) -> dict[str, bytes]:
        return {name: file.content for name, file in self.pareto_front.items()}

    @property
    def is_data_free(self) -> bool:
        return self.data.kind == "synthetic"
