"""Data-free compilation: the accuracy drop on real images of models compiled without `--data`.

The classifiers are those of `benchmarks.quantization` with their flowers head alone, saved whole with `torch.save`. The
other models are those of `benchmarks.tasks`. slimc gets `--target arm64 --latency-ms 25` and no image. Files are run
so as to give the target's values, and intervals are from a paired bootstrap over the images.

`--step` adds a step that slimc does not take by default: `prune` removes 10% of the channels, refits and distils on
synthetic images, and `resolution` computes at 6/7 of the input size.
"""

import json
import logging
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import numpy as np
import onnx
import torch

from benchmarks import options, two_heads
from benchmarks.images import Images
from benchmarks.output import configure_logging, format_markdown_table, write_results
from benchmarks.quantization import HEAD_IMAGES, MODELS, SIZE, VALIDATION_IMAGES
from benchmarks.tasks import teachers
from benchmarks.tasks.case import Case
from benchmarks.timing import describe_machine
from slimc.passes.plan_file import as_toml, read_plan
from slimc.targets.runtime.batch_inference import create_ort_runner
from slimc.targets.runtime.sessions import open_evaluation_session
from slimc.targets.spec import resolve_target

logger = logging.getLogger("benchmarks.data_free")

TARGET, BUDGET_MS = "arm64", 25
STEPS = "bare", "prune", "resolution"
PRUNE = "--prune", "0.1", "--time", "60s"
RESOLUTION = 6 / 7
RESAMPLES = 1000


@dataclass(frozen=True)
class Subject:
    name: str
    model: Path
    options: Sequence[str]  # extra options for `slimc compile`
    size: tuple[int, int]
    metric_name: str
    original_records: Sequence[Any]  # a record for each image
    compute_records: Callable[[Path], Sequence[Any]]
    compute_metric: Callable[[Sequence[Any]], float]


def prepare_classifiers(names: Sequence[str], flowers: Path, work: Path) -> Iterator[Subject]:
    held_out = Images.load(flowers / "val", SIZE)
    for name in names:
        weights = work / "quantization" / MODELS[name]
        if not (weights / two_heads.FLOWERS_MODEL).exists():
            pool = Images.load(flowers / "train", SIZE).shuffle_images()
            head_images = pool.select_subset(range(VALIDATION_IMAGES, len(pool))).sample_images(HEAD_IMAGES)
            two_heads.fit_head(weights.name, two_heads.apply_model_normalization(weights.name, head_images), weights)
        yield prepare_classifier(
            name, weights, two_heads.apply_model_normalization(weights.name, held_out), work / "data-free" / name
        )


def prepare_classifier(name: str, weights: Path, images: Images, directory: Path) -> Subject:
    def compute_correct_mask(run: Callable[[torch.Tensor], torch.Tensor]) -> np.ndarray:
        return np.concatenate([(run(inputs).argmax(1) == labels).numpy() for inputs, labels in images.iter_batches(8)])

    def compute_records(file: Path) -> np.ndarray:
        run = create_ort_runner(onnx.load(file), resolve_target(TARGET, None))
        return compute_correct_mask(lambda inputs: run([inputs])[0])

    model_path, cache_path = directory / "model.pt", directory / "original.npy"
    if not cache_path.exists():
        model = two_heads.load_model(weights).model
        directory.mkdir(parents=True, exist_ok=True)
        torch.save(model, model_path)
        with torch.no_grad():
            np.save(cache_path, compute_correct_mask(model))
    return Subject(
        name,
        model_path,
        (),
        (SIZE, SIZE),
        "top-1",
        np.load(cache_path),
        compute_records,
        lambda values: 100 * np.mean(values),
    )


def prepare_task_model(name: str, case: Case) -> Subject:
    def compute_records(file: Path) -> list[Any]:
        session = open_evaluation_session(file.read_bytes(), resolve_target(TARGET, None))
        with patch("onnxruntime.InferenceSession", return_value=session):  # Ultralytics' validator opens its own
            return case.compute_records(file, case.scored_split)

    if not (original := case.directory / "float.onnx").exists():
        case.export_onnx(original)
    shape = case.load_inputs(case.scored_split)[0].shape
    # A state dict does not record the input shape.
    cli_options = (*case.options, "--input-shape", "x".join(map(str, (1, *shape)))) if case.options else ()
    before = case.compute_records(original, case.scored_split)
    return Subject(
        name, case.weights, cli_options, shape[1:], case.metric_name, before, compute_records, case.compute_metric
    )


def get_step_options(subject: Subject, step: str, directory: Path) -> Sequence[str]:
    if step != "resolution":
        return PRUNE if step == "prune" else ()
    lower = {"name": "lower-resolution", "size": [8 * round(side * RESOLUTION / 8) for side in subject.size]}
    (plan := directory.with_suffix(".toml")).write_text(as_toml([lower, *read_plan("quantize").passes], step))
    return "--plan", str(plan)


def measure_step(subject: Subject, step: str, directory: Path, recompile: bool) -> dict[str, Any]:
    cache_path, log_path = directory.with_suffix(".json"), directory.with_suffix(".log")
    if cache_path.exists() and not recompile:
        return json.loads(cache_path.read_text())
    shutil.rmtree(directory, ignore_errors=True)
    directory.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "slimc", "compile", str(subject.model), *subject.options]
    command += ["--target", TARGET, "--latency-ms", str(BUDGET_MS), *get_step_options(subject, step, directory)]
    logger.info("%s", shlex.join(command))
    start = time.monotonic()
    with log_path.open("w") as stream:
        status = subprocess.call([*command, "--fresh", "-o", str(directory)], stdout=stream, stderr=stream)
    seconds = time.monotonic() - start
    if not (directory / "report.json").exists():  # a missed budget still writes a model
        raise click.ClickException(f"slimc failed with status {status}; see {log_path}")

    report = json.loads((directory / "report.json").read_text())
    before, after = subject.original_records, subject.compute_records(directory / "model.int8.onnx")
    resamples = np.random.default_rng(0).integers(len(before), size=(RESAMPLES, len(before)))
    drops = [
        subject.compute_metric([before[index] for index in resample])
        - subject.compute_metric([after[index] for index in resample])
        for resample in resamples
    ]
    result = {
        "metric": subject.metric_name,
        "images": len(before),
        "original": subject.compute_metric(before),
        "compiled": subject.compute_metric(after),
        "drop_interval": np.percentile(drops, [2.5, 97.5]).tolist(),
        "original_ms": report["latency"]["original_ms"],
        "ms": report["latency"]["ms"],
        "status": report["status"],
        "obstacles": report["obstacles"],
        "seconds": seconds,
    }
    cache_path.write_text(json.dumps(result))
    logger.info("%s", result)
    return result


def format_table(step: str, results: dict[str, dict[str, Any]]) -> str:
    rows = [
        {
            step: name,
            "Metric": f"{result['metric']}, {result['images']} images",
            "Original": f"{result['original']:.1f}",
            "Compiled": f"{result['compiled']:.1f}",
            "Points lost (95%)": "{:z.1f} ({:z.1f} to {:z.1f})".format(
                result["original"] - result["compiled"], *result["drop_interval"]
            ),
            "Estimated ms": f"{result['original_ms']:.1f} to {result['ms']:.1f}",
            "Status": result["status"],
            "Compile": f"{result['seconds']:.0f} s",
        }
        for name, result in results.items()
    ]
    return format_markdown_table(rows)


def prepare_subjects(
    models: list[str], cases: list[str], sources: dict[str, Path | None], work: Path
) -> Iterator[Subject]:
    if models:
        if (flowers := sources["flowers"]) is None:
            raise click.UsageError(f"The classifiers need --flowers.\n\n{options.FLOWERS_SOURCE}")
        yield from prepare_classifiers(models, flowers, work)
    for name, case in teachers.prepare_cases(cases, sources, work / "tasks"):
        yield prepare_task_model(name, case)


@click.command(
    help=__doc__, epilog=f"{options.FLOWERS_SOURCE}\n\n{teachers.SOURCES}", context_settings={"show_default": True}
)
@options.flowers()
@teachers.bccd
@teachers.camvid
@options.work
@options.create_selection_option("--models", MODELS, "The classifiers to run.")
@teachers.cases
@click.option("--step", "steps", type=click.Choice(STEPS), multiple=True, default=["bare"], help="May be repeated.")
@options.recompile
def main(
    work: Path, models: list[str], cases: list[str], steps: Sequence[str], recompile: bool, **sources: Path | None
) -> None:
    configure_logging()
    results: dict[str, dict[str, Any]] = {step: {} for step in steps}
    for subject in prepare_subjects(models, cases, sources, work):
        for step in steps:
            results[step][subject.name] = measure_step(
                subject, step, work / "data-free" / subject.name / step, recompile
            )
    tables = [format_table(step, rows) for step, rows in results.items()]
    write_results(
        work / "results" / f"data-free-{'-'.join(steps)}", tables, {"machine": describe_machine(), "steps": results}
    )


if __name__ == "__main__":
    main()
