"""int8 with no pruning: slimc against float and onnxruntime's tuned quantizer, on seven ImageNet models.

Each model is downloaded from timm and gets a second, linear head, fitted on the frozen features of 1,000 flowers
training images. Every file carries both heads, so all do the same work, and they are timed in alternation on one
thread at batch 1 and 224 pixels.

slimc runs its `quantize` plan. It validates on 400 training images that the head was not fitted on, and gets the
rest to train on. The tuned quantizer calibrates on that rest too. So no step sees flowers' `val`, on which two things
are measured: the flowers head's accuracy, and the error of the 1000-way logits, as root-mean-square difference from
the float file over the spread of the float logits.
"""

import logging
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean

import click

import slimc
from benchmarks import options, two_heads
from benchmarks.baselines.quantizers import prepare_quantized_file
from benchmarks.images import Images
from benchmarks.onnx_files import compute_correct_mask, compute_logit_error, export_onnx, load_or_compute_logits
from benchmarks.output import configure_logging, format_markdown_table, write_results
from benchmarks.timing import describe_machine, time_files

logger = logging.getLogger("benchmarks.quantization")

MODELS = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "mobilenetv3": "mobilenetv3_large_100.ra_in1k",
    "efficientnet": "efficientnet_b0.ra_in1k",
    "convnext": "convnext_atto.d2_in1k",
    "vit": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}
SIZE = 224
HEAD_IMAGES = 1000
VALIDATION_IMAGES = 400
COMPILE_SECONDS = 90


@dataclass(frozen=True)
class Measurement:
    ms: float
    accuracy: float
    logit_error: float


Results = dict[str, dict[str, Measurement]]
"""By model, then by `float`, `tuned` or `slimc`."""


@dataclass(frozen=True)
class Subject:
    name: str
    directory: Path
    train: Images
    val: Images
    held_out: Images

    def prepare_baseline_files(self) -> dict[str, Path]:
        original = self.directory / "float.onnx"
        if not original.exists():
            logger.info("%s: fitting the flowers head", self.name)
            two_heads.fit_head(self.name, self.train.sample_images(HEAD_IMAGES), self.directory)
            export_onnx(two_heads.load_model(self.directory), SIZE, original)
        return {"float": original, "tuned": prepare_quantized_file(original, "tuned", self.train)}

    def prepare_slimc_file(self, seconds: float, recompile: bool) -> Path:
        directory = self.directory / f"slimc-{seconds:g}s"
        file = directory / "model.int8.onnx"
        if recompile or not file.exists():
            shutil.rmtree(directory, ignore_errors=True)
            plan = slimc.Plan(data=(self.train, self.val), passes="quantize", time=f"{seconds:g}s")
            start = time.monotonic()
            slimc.compile(two_heads.load_model(self.directory), plan).save(directory)
            logger.info("%s: compiled in %.0f s", self.name, time.monotonic() - start)
        return file

    def measure_files(self, files: dict[str, Path], timing_seconds: float) -> dict[str, Measurement]:
        logits = {tool: load_or_compute_logits(file, self.held_out) for tool, file in files.items()}
        flowers, imagenet = slice(two_heads.FLOWER_CLASSES), slice(two_heads.FLOWER_CLASSES, None)
        return {
            tool: Measurement(
                latency.ms,
                float(100 * compute_correct_mask(logits[tool][:, flowers], self.held_out).mean()),
                compute_logit_error(logits[tool][:, imagenet], logits["float"][:, imagenet]),
            )
            for tool, latency in time_files(files, timing_seconds).items()
        }


def run_benchmark(
    flowers: Path, work: Path, models: Sequence[str], seconds: float | None, timing_seconds: float, recompile: bool
) -> Results:
    """Measure each of `models`. If `seconds` is None, only the baselines run."""
    pool, held_out = Images.load(flowers / "train", SIZE).shuffle_images(), Images.load(flowers / "val", SIZE)
    splits = (
        pool.select_subset(range(VALIDATION_IMAGES, len(pool))),
        pool.select_subset(range(VALIDATION_IMAGES)),
        held_out,
    )
    results = {}
    for model in models:
        name = MODELS[model]
        subject = Subject(
            name, work / "quantization" / name, *(two_heads.apply_model_normalization(name, s) for s in splits)
        )
        files = subject.prepare_baseline_files()
        if seconds is not None:
            files["slimc"] = subject.prepare_slimc_file(seconds, recompile)
        results[model] = subject.measure_files(files, timing_seconds)
        logger.info("%s: %s", name, results[model])
    return results


def format_summary(results: Results) -> str:
    def compute_speedups(baseline: str) -> list[float]:
        return [tools[baseline].ms / tools["slimc"].ms for tools in results.values()]

    max_drop = max(tools["float"].accuracy - tools["slimc"].accuracy for tools in results.values())
    return (
        f"{geometric_mean(compute_speedups('tuned')):.2f}x the tuned quantizer over {len(results)} models, "
        f"least {min(compute_speedups('tuned')):.2f}x; least against float {min(compute_speedups('float')):.2f}x; "
        f"most accuracy lost {max_drop:.1f} points"
    )


def format_table(results: Results) -> str:
    rows = []
    for model, tools in results.items():
        row = {"Model": MODELS[model].partition(".")[0]} | {f"{tool} ms": f"{m.ms:.2f}" for tool, m in tools.items()}
        if "slimc" in tools:
            row["Against tuned"] = f"{tools['tuned'].ms / tools['slimc'].ms:.2f}x"
        row |= {f"{tool} accuracy": f"{m.accuracy:.1f}" for tool, m in tools.items()}
        row |= {f"{tool} logit error": f"{m.logit_error:.1%}" for tool, m in tools.items() if tool != "float"}
        rows.append(row)
    return format_markdown_table(rows)


def as_json(results: Results) -> dict[str, dict[str, dict[str, float]]]:
    return {model: {tool: asdict(m) for tool, m in tools.items()} for model, tools in results.items()}


@click.command(help=__doc__, epilog=options.FLOWERS_SOURCE, context_settings={"show_default": True})
@options.flowers(required=True)
@options.work
@options.create_selection_option("--models", MODELS, "The models to run.")
@click.option("--time", "seconds", type=options.Seconds(), default=COMPILE_SECONDS, help="slimc's time for a model.")
@click.option("--peers-only", is_flag=True, help="Prepare and measure everything but slimc's files.")
@options.timing
@options.recompile
def main(
    flowers: Path,
    work: Path,
    models: list[str],
    seconds: float,
    peers_only: bool,
    timing_seconds: float,
    recompile: bool,
) -> None:
    configure_logging()
    results = run_benchmark(flowers, work, models, None if peers_only else seconds, timing_seconds, recompile)
    sections = [format_table(results)] if peers_only else [format_table(results), format_summary(results)]
    write_results(
        work / "results" / "quantization", sections, {"machine": describe_machine(), "models": as_json(results)}
    )


if __name__ == "__main__":
    main()
