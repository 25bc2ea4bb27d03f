"""A detector, a segmenter, an OCR model and SSDlite: slimc against the float file and the tuned quantizer.

slimc gets the training and validation images, `--max-drop 1` and the time. The tuned quantizer calibrates on training
images, and its method is chosen on the validation images. Every file is scored on test images that neither saw, except
on CamVid, which has none. Intervals are from a paired bootstrap over the images. Each case's files are timed afresh on
every run, in alternation, at batch 1 and on a real image, since the time of NMS depends on it.

Everything else is cached in the work directory. Run it on an idle machine, as training is bounded by the clock.
"""

import json
import logging
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx
import torch

from benchmarks import options
from benchmarks.baselines.quantizers import CALIBRATION_IMAGES, quantize_layers_tuned
from benchmarks.output import configure_logging, format_markdown_table, write_results
from benchmarks.tasks import teachers
from benchmarks.tasks.case import Case
from benchmarks.timing import describe_machine
from slimc.targets.latency.providers import Latency, open_latency_provider
from slimc.targets.spec import resolve_target

logger = logging.getLogger("benchmarks.tasks")

MAX_DROP = 1
RESAMPLES = 1000
FLOAT, TUNED, SLIMC = "Float", "Tuned quantizer", "slimc"


def build_input_feeds(file: Path, images: list[torch.Tensor]) -> list[dict[str, np.ndarray]]:
    name = onnx.load(file).graph.input[0].name
    return [{name: image[None].numpy()} for image in images]


def prepare_baseline_files(case: Case) -> dict[str, Path]:
    original, tuned = case.directory / "float.onnx", case.directory / "tuned.onnx"
    if not original.exists():
        case.export_onnx(original)
    if not tuned.exists():
        logger.info("Tuning onnxruntime's quantizer")
        images = case.load_inputs("train")
        indices = np.random.default_rng(0).permutation(len(images))[:CALIBRATION_IMAGES]
        samples = build_input_feeds(original, [images[index] for index in indices])
        quantize_layers_tuned(
            original, tuned, samples, lambda file: case.compute_metric(case.compute_records(file, "val"))
        )
    return {FLOAT: original, TUNED: tuned}


def measure_latencies(case: Case, files: dict[str, Path], seconds_each: float) -> dict[str, Latency]:
    (sample,) = build_input_feeds(files[FLOAT], [case.load_inputs(case.scored_split)[0]])
    with open_latency_provider(resolve_target("host", 1)) as provider:
        contents = [file.read_bytes() for file in files.values()]
        return dict(zip(files, provider.get_latencies(contents, seconds_each * len(files), inputs=sample), strict=True))


def compile_case(case: Case, run: str, seconds: float, budget_ms: float | None, recompile: bool) -> Path:
    output_directory = case.directory / run
    if recompile or not (output_directory / "report.json").exists():
        command = [sys.executable, "-m", "slimc", "compile", str(case.weights), *case.options, "--fresh"]
        command += [
            "--data",
            str(case.prepare_data_directory()),
            "--max-drop",
            str(MAX_DROP),
            "--time",
            f"{seconds:g}s",
        ]
        command += ["--latency-ms", f"{budget_ms:.3g}"] if budget_ms else []
        logger.info("%s", shlex.join(command))
        shutil.rmtree(output_directory, ignore_errors=True)
        with Path(f"{output_directory}.log").open("w") as stream:
            status = subprocess.call([*command, "-o", str(output_directory)], stdout=stream, stderr=stream)
        if not (output_directory / "report.json").exists():  # a missed budget still writes a model
            raise click.ClickException(f"slimc failed with status {status}; see {output_directory}.log")
    return output_directory


def compare_files(case: Case, files: dict[str, Path], timing_seconds: float) -> dict[str, dict[str, Any]]:
    times = measure_latencies(case, files, timing_seconds)
    records = {name: case.compute_records(file, case.scored_split) for name, file in files.items()}
    image_count = len(records[FLOAT])
    resamples = np.random.default_rng(0).integers(image_count, size=(RESAMPLES, image_count))
    resampled = {
        name: np.array([case.compute_metric([file_records[index] for index in resample]) for resample in resamples])
        for name, file_records in records.items()
    }
    return {
        name: {
            "ms": times[name].ms,
            "speedup": times[FLOAT].ms / times[name].ms,
            "speedup_over_tuned": times[TUNED].ms / times[name].ms,
            "bytes": file.stat().st_size,
            "images": image_count,
            "metric": case.compute_metric(records[name]),
            "drop": case.compute_metric(records[FLOAT]) - case.compute_metric(records[name]),
            "drop_interval": np.percentile(resampled[FLOAT] - resampled[name], [2.5, 97.5]).tolist(),
        }
        for name, file in files.items()
    }


def format_table(name: str, case: Case, results: dict[str, dict[str, Any]]) -> str:
    rows = [
        {
            name: method,
            "ms": f"{result['ms']:.3g}",
            "Against float": f"{result['speedup']:.2f}x",
            "Against tuned": f"{result['speedup_over_tuned']:.2f}x",
            "MB": f"{result['bytes'] / 1e6:.2f}",
            f"{case.metric_name}, {result['images']} {case.scored_split} images": f"{result['metric']:.1f}",
            "Points lost (95%)": "{:.1f} ({:.1f} to {:.1f})".format(result["drop"], *result["drop_interval"]),
        }
        for method, result in results.items()
    ]
    return format_markdown_table(rows)


@click.command(help=__doc__, epilog=teachers.SOURCES, context_settings={"show_default": True})
@teachers.bccd
@teachers.camvid
@options.work
@teachers.cases
@click.option("--time", "seconds", type=options.Seconds(), default="15m", help="For each compile.")
@click.option(
    "--speedup",
    type=click.FloatRange(min=1),
    help="Give slimc the float file's latency over this as --latency-ms. Default: the fastest within the limit.",
)
@options.timing
@options.recompile
def main(
    work: Path,
    cases: list[str],
    seconds: float,
    speedup: float | None,
    timing_seconds: float,
    recompile: bool,
    **sources: Path | None,
) -> None:
    configure_logging()
    run = f"slimc-{seconds:g}s-{torch.get_num_threads()}core" + (f"-{speedup:g}x" if speedup else "")
    tables, results = [], {}
    for name, case in teachers.prepare_cases(cases, sources, work):
        files = prepare_baseline_files(case)
        budget_ms = speedup and measure_latencies(case, files, timing_seconds)[FLOAT].ms / speedup
        output_directory = compile_case(case, run, seconds, budget_ms, recompile)
        compared = compare_files(case, files | {SLIMC: output_directory / "model.int8.onnx"}, timing_seconds)
        results[name] = {
            "status": json.loads((output_directory / "report.json").read_text())["status"],
            "files": compared,
        }
        tables.append(format_table(name, case, compared))
    write_results(
        work / "results" / f"{run}-{'-'.join(cases)}", tables, {"machine": describe_machine(), "cases": results}
    )


if __name__ == "__main__":
    main()
