"""Compare one case: build or reuse the baseline and slimc files, evaluate them, and time them interleaved."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.baselines.quantizers import prepare_quantized_file
from benchmarks.baselines.screening import FULL_RESOLUTION, RESIZED, PruningBaseline
from benchmarks.cases import OriginalModel
from benchmarks.compiles import CompileResult, Conditions, run_slimc
from benchmarks.onnx_files import compute_correct_mask, export_onnx, load_or_compute_logits
from benchmarks.ratios import Ratio, ScoredFile, compute_speedup
from benchmarks.timing import time_files

BASELINES = ("defaults", "nncf", "pruning", "resized")
"""The optional baselines. Float and the tuned quantizer always run."""
VARIANTS = {"default": (), "keep-resolution": ("--keep-resolution",)}

# Each ratio's slimc variant and baseline.
RATIOS = {
    "Against the pruning baseline": ("default", "pruning"),
    "The same with --keep-resolution": ("keep-resolution", "pruning"),
    "Against the resized pruning baseline": ("default", "resized"),
    "Against float": ("default", "float"),
}
# The resized baseline's settings include the full-resolution ones.
CURVES = {"float": ("float",), "pruning": ("tuned", "pruning"), "resized": ("tuned", "pruning", "resized")}


@dataclass(frozen=True)
class Run:
    variant: str
    half: int
    compile: CompileResult
    scored: ScoredFile
    held_out: np.ndarray

    def compute_accuracy(self, file: ScoredFile) -> float:
        """Return the accuracy of `file` on the images held out from this run."""
        return float(100 * file.correct[self.held_out].mean())


@dataclass(frozen=True)
class Comparison:
    original: OriginalModel
    baselines: dict[str, ScoredFile]
    """Keyed by `BASELINE` or `BASELINE/SETTING`."""
    runs: list[Run]

    def get_points(self, baselines: Sequence[str]) -> list[ScoredFile]:
        return [scored for name, scored in self.baselines.items() if name.partition("/")[0] in baselines]

    def get_curve(self, baseline: str) -> list[ScoredFile]:
        """Return the points of `baseline`, with the float model if the tuned quantizer makes it slower."""
        keeps_float = baseline != "float" and self.baselines["float"].latency.ms < self.baselines["tuned"].latency.ms
        return self.get_points([*CURVES[baseline], *["float"] * keeps_float])

    def compute_drop(self, run: Run) -> float:
        return run.compute_accuracy(self.baselines["float"]) - run.compute_accuracy(run.scored)

    def compute_ratios(self) -> dict[str, Ratio]:
        ratios = {}
        for measure, (variant, baseline) in RATIOS.items():
            runs = [run for run in self.runs if run.variant == variant]
            if runs and self.get_points([baseline]):
                scored, held_out = [run.scored for run in runs], [run.held_out for run in runs]
                ratios[measure] = compute_speedup(scored, held_out, self.get_curve(baseline))
        return ratios

    def as_json(self) -> dict[str, Any]:
        return {
            "peers": {
                name: {"latency": asdict(scored.latency), "accuracy": scored.accuracy}
                for name, scored in self.baselines.items()
            },
            "runs": [
                {
                    "variant": run.variant,
                    "half": run.half,
                    "status": run.compile.report["status"],
                    "latency": asdict(run.scored.latency),
                    "accuracy": run.compute_accuracy(run.scored),
                    "drop": self.compute_drop(run),
                    "seconds": run.compile.seconds,
                    "peak_gb": run.compile.peak_gb,
                }
                for run in self.runs
            ],
        }


def compare_case(
    original: OriginalModel,
    conditions: Conditions,
    baselines: Sequence[str],
    variants: Sequence[str],
    halves: Sequence[int],
) -> Comparison:
    data = original.data
    baseline_files = _prepare_baseline_files(original, conditions, baselines)
    compiles = {
        (variant, half): run_slimc(
            original, conditions, f"{variant}-half{half}", data.prepare_directory(half), VARIANTS[variant]
        )
        for variant in variants
        for half in halves
    }
    files = baseline_files | {key: result.file for key, result in compiles.items()}
    scored = {
        key: ScoredFile(latency, compute_correct_mask(load_or_compute_logits(files[key], data.val), data.val))
        for key, latency in time_files(files, conditions.timing_seconds, conditions.threads).items()
    }
    runs = [Run(*key, result, scored[key], data.get_held_out_indices(half=key[1])) for key, result in compiles.items()]
    return Comparison(original, {name: scored[name] for name in baseline_files}, runs)


def _prepare_baseline_files(
    original: OriginalModel, conditions: Conditions, baselines: Sequence[str]
) -> dict[str, Path]:
    data, source = original.data, prepare_float_file(original)
    files = {"float": source}
    for quantizer in ("defaults", "nncf", "tuned"):
        if quantizer == "tuned" or quantizer in baselines:
            files[quantizer] = prepare_quantized_file(source, quantizer, data.train)

    accuracy = 100 * compute_correct_mask(load_or_compute_logits(source, data.val), data.val).mean()
    searches = {"pruning": FULL_RESOLUTION} | ({"resized": RESIZED} if original.case.reference else {})
    for name, settings in searches.items():
        if name in baselines:
            directory = original.directory / conditions.resource_tag / name
            baseline = PruningBaseline(
                original.load_model(), data.train, data.val, accuracy, conditions.seconds, directory
            )
            files |= {f"{name}/{setting.name}": file for setting, file in baseline.train_finalists(settings).items()}
    return files


def prepare_float_file(original: OriginalModel) -> Path:
    path = original.directory / "float.onnx"
    if not path.exists():
        export_onnx(original.load_model(), original.data.size, path)
    return path
