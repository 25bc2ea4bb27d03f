"""The search across seeds and time limits, and how often its selection rule exceeds the accuracy limit."""

from dataclasses import asdict, replace
from pathlib import Path

import click
import numpy as np
import torch

from benchmarks import options
from benchmarks.cases import CASES, OriginalModel
from benchmarks.comparison import prepare_float_file
from benchmarks.compiles import MAX_DROP, CompileResult, Conditions, run_slimc
from benchmarks.datasets import Dataset
from benchmarks.drop_limit import Checkpoint, replay_selection
from benchmarks.images import Images
from benchmarks.onnx_files import load_or_compute_logits
from benchmarks.output import configure_logging, format_markdown_table, write_results
from benchmarks.timing import describe_machine, time_files

VALIDATION_SIZES = (350, 1000)


def load_images(data: Dataset) -> tuple[Images, np.ndarray]:
    """Return all labelled images outside train/, and the indices of those that no run is given."""
    if not (data.root / "test").is_dir():
        return data.val, data.get_held_out_indices(0)
    test = Images.load(data.root / "test", data.size)
    images = replace(test, pixels=data.val.pixels + test.pixels, labels=torch.cat([data.val.labels, test.labels]))
    return images, np.arange(len(data.val), len(images))


def summarize_run(name: str, result: CompileResult, ms: float, unseen_drop: float) -> dict[str, str]:
    report = result.report
    return {
        "Run": name,
        "Status": report["status"],
        "ms": f"{ms:.2f}",
        "Pixels": str(report["resolution"]["inside"][0]),
        "Channels removed": f"{report['channels_removed']:.0%}",
        "Drop: seen": f"{report['accuracy']['drop']:.1f}",
        "bound": f"{report['accuracy']['drop_bound']:.1f}",
        "unseen": f"{unseen_drop:.1f}",
        "Pareto files": str(len(report["pareto"])),
        "Seconds": f"{result.seconds:.0f}",
        "Training": f"{report['training_seconds'] / result.seconds:.0%}",
        "Peak GB": f"{result.peak_gb:.1f}",
    }


@click.command(epilog=options.SOURCES)
@click.option("--case", type=click.Choice(list(CASES)), required=True, help="The case whose architecture to build.")
@click.option(
    "--weights", type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path), required=True
)
@click.option("--data", type=options.DIRECTORY, required=True, help="With train/, val/ and perhaps test/.")
@click.option("--size", default=224, show_default=True, help="The side of the model's input.")
@click.option("--runs", default="5m:0,5m:1,5m:2,3m:0,12m:0", show_default=True, help="Pairs of --time and --seed.")
@click.option("--compile-only", is_flag=True, help="Leave timing and scoring to a later invocation.")
@options.work
@options.timing
@options.recompile
def main(
    case: str,
    weights: Path,
    data: Path,
    size: int,
    runs: str,
    compile_only: bool,
    work: Path,
    timing_seconds: float,
    recompile: bool,
) -> None:
    """Compile one classifier several times, and score each file on images that no run was given.

    Those are test/, or without it every second image of val/.
    """
    configure_logging()
    dataset = Dataset(data, size, work / "data")
    original = OriginalModel(CASES[case], dataset, weights, work)
    directory = dataset.prepare_directory(None if (data / "test").is_dir() else 0)
    results = {}
    for run in runs.split(","):
        duration, seed = run.split(":")
        conditions = Conditions(options.Seconds().convert(duration, None, None), 1, timing_seconds, "", recompile)
        results[run] = run_slimc(original, conditions, f"seed{seed}", directory, ["--seed", seed])
    if compile_only:
        return

    unpruned = run_slimc(original, replace(conditions, seconds=60), "unpruned", directory, ["--plan", "quantize"]).file
    pareto = [run.output_directory / entry["file"] for run in results.values() for entry in run.report["pareto"]]
    float_file = prepare_float_file(original)
    files = [float_file, unpruned, *(result.file for result in results.values()), *pareto]
    by_content = {file.read_bytes(): file for file in files}
    unique_files = {file: by_content[file.read_bytes()] for file in files}
    latencies = time_files({file: file for file in by_content.values()}, timing_seconds)
    images, unseen = load_images(dataset)
    labels = images.labels.numpy()
    measured = {file: Checkpoint(latencies[file].ms, load_or_compute_logits(file, images)) for file in latencies}
    reference = measured[float_file].logits

    rows = []
    for name, result in results.items():
        checkpoint = measured[unique_files[result.file]]
        before, after = ((logits.argmax(1) == labels)[unseen].mean() for logits in (reference, checkpoint.logits))
        rows.append(summarize_run(name, result, checkpoint.ms, 100 * (before - after)))
    fallback = measured[unique_files[unpruned]]
    checkpoints = [measured[file] for file in measured if file not in (float_file, unique_files[unpruned])]
    replays = [
        replay_selection(reference, labels, checkpoints, fallback, MAX_DROP, count) for count in VALIDATION_SIZES
    ]
    replay_rows = [
        {
            "Validation images": str(replay.sample_count),
            "Over the limit: remaining images": f"{replay.remaining_exceedance:.1%}",
            "all images": f"{replay.pool_exceedance:.1%}",
            "Latency against the truth": f"{replay.latency_cost:.2f}x",
        }
        for replay in replays
    ]
    baselines = f"Float: {measured[float_file].ms:.2f} ms. Unpruned int8: {fallback.ms:.2f} ms."
    sections = [baselines, format_markdown_table(rows), f"{len(checkpoints)} checkpoints, {len(labels)} images."]
    record = {"machine": describe_machine(), "runs": rows, "replays": list(map(asdict, replays))}
    write_results(work / "search", [*sections, format_markdown_table(replay_rows)], record)


if __name__ == "__main__":
    main()
