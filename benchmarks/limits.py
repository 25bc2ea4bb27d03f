"""Latency budget compliance, and the scaling of memory and front-end time.

Budgets are a half and a quarter of the tuned quantizer's latency, so the model always has to be pruned. The output
files are retimed here, in a different process from the one that compiled them. For memory, ResNet-50 is compiled again
with every training image listed ten times.
"""

import json
import time
from dataclasses import dataclass

from benchmarks.baselines.quantizers import prepare_quantized_file
from benchmarks.cases import OriginalModel
from benchmarks.comparison import prepare_float_file
from benchmarks.compiles import Conditions, run_slimc
from benchmarks.timing import time_files
from slimc.frontend.capture import capture_model
from slimc.ir.groups import find_groups
from slimc.targets.lowering.onnx_lowering import lower_to_onnx
from slimc.targets.spec import resolve_target

BUDGET_FRACTIONS = (0.5, 0.25)
TIMING_NOISE = 0.05
DATA_GROWTH = 10
SCALING_CASE = "flowers-resnet50"


@dataclass(frozen=True)
class Budget:
    case: str
    budget_ms: float
    status: str
    reported_ms: float
    retimed_ms: float

    @property
    def reported_met(self) -> bool:
        """Whether the reported latency is within the budget. `status` also depends on accuracy."""
        return self.reported_ms <= self.budget_ms

    @property
    def is_met(self) -> bool:
        return self.retimed_ms <= self.budget_ms * (1 + TIMING_NOISE)

    @property
    def unused_fraction(self) -> float:
        return max(1 - self.retimed_ms / self.budget_ms, 0)


@dataclass(frozen=True)
class Scaling:
    front_end_seconds: float
    peak_gb: float
    grown_peak_gb: float


def load_or_measure_budgets(original: OriginalModel, conditions: Conditions) -> list[float]:
    """Return the budgets in ms. They are cached, so that a resumed run checks files against their own budgets."""
    cache_path = original.directory / f"budgets-{conditions.threads}thread.json"
    if not cache_path.exists():
        tuned = prepare_quantized_file(prepare_float_file(original), "tuned", original.data.train)
        tuned_ms = time_files({"tuned": tuned}, conditions.timing_seconds, conditions.threads)["tuned"].ms
        cache_path.write_text(json.dumps([round(fraction * tuned_ms, 3) for fraction in BUDGET_FRACTIONS]))
    return json.loads(cache_path.read_text())


def check_budgets(original: OriginalModel, conditions: Conditions) -> list[Budget]:
    compiles = {
        ms: run_slimc(
            original, conditions, f"budget-{ms}ms", original.data.prepare_directory(0), ["--latency-ms", str(ms)]
        )
        for ms in load_or_measure_budgets(original, conditions)
    }
    retimed = time_files(
        {ms: result.file for ms, result in compiles.items()}, conditions.timing_seconds, conditions.threads
    )
    return [
        Budget(original.case.name, ms, result.report["status"], result.report["latency"]["ms"], retimed[ms].ms)
        for ms, result in compiles.items()
    ]


def check_scaling(original: OriginalModel, conditions: Conditions) -> Scaling:
    plain, grown = (
        run_slimc(original, conditions, name, original.data.prepare_directory(0, copies))
        for name, copies in (("default-half0", 1), (f"data-x{DATA_GROWTH}", DATA_GROWTH))
    )
    return Scaling(_measure_front_end_seconds(original), plain.peak_gb, grown.peak_gb)


def _measure_front_end_seconds(original: OriginalModel) -> float:
    model, size, target = original.load_model(), original.data.size, resolve_target("host")
    start = time.monotonic()
    graph = capture_model(model, [(1, 3, size, size)])
    find_groups(graph)
    lower_to_onnx(graph, target)
    return time.monotonic() - start
