"""Kill a compile at random times, resume it each time, and compare its model with that of an uninterrupted run.

python -m benchmarks.resume [--kills 10] [--steps 2400] [--search-seconds 45]
"""

import argparse
import hashlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

from slimc.passes.plan_file import as_toml

SIDE = 16
CHECKPOINT_SECONDS = 0.5  # the default of 60 s, scaled from a one-hour run to this one


def write_project(directory: Path) -> None:
    """Write scikit-learn's digits as image files to `directory`, with a small network trained on them."""
    torch.manual_seed(0)
    digits = load_digits()
    small, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    images = nn.functional.interpolate(small, SIDE, mode="bilinear")
    for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        (parent := directory / "images" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * image[0]).byte().numpy()).save(parent / f"{index}.png")
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((1, 32, 2), (32, 64, 2), (64, 64, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for batch in torch.randint(len(images), (200, 32)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    torch.save(model.eval(), directory / "model.pt")


def run_compile(directory: Path, name: str, options: list[str], kill_after: float | None = None) -> tuple[float, bool]:
    """Return the seconds since the first progress line, and whether the run was killed. `name` selects the cache."""
    model = "model.pt", "--data", "images", "--input-shape", f"1,1,{SIDE},{SIDE}", "--mean", "0", "--std", "1"
    settings = {"SLIMC_CACHE": f"{name}-cache", "SLIMC_CHECKPOINT_SECONDS": str(CHECKPOINT_SECONDS)}
    command = sys.executable, "-m", "slimc", "compile", *model, *options, "-o", name
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=directory, env=os.environ | settings, text=True, **streams) as process:
        first, start = process.stderr.readline(), time.monotonic()
        try:
            process.wait(kill_after)
        except subprocess.TimeoutExpired:
            process.kill()
        lines = [first, *process.stderr]
    if process.returncode > 1:
        raise SystemExit("".join(lines))
    seconds, killed = time.monotonic() - start, process.returncode < 0
    resumed = next((line.strip() for line in lines if "from step" in line), "resumed no training checkpoint")
    print(f"{name}: {resumed}; {'killed' if killed else 'finished'} after {seconds:.1f} s", flush=True)
    return seconds, killed


def has_identical_models(directory: Path, *names: str) -> bool:
    digests = [hashlib.sha256((directory / name / "model.int8.onnx").read_bytes()).hexdigest()[:16] for name in names]
    print(dict(zip(names, digests, strict=True)), flush=True)
    return len(set(digests)) == 1


def check_fixed_plan(directory: Path, kill_count: int, steps: int) -> bool:
    passes = [
        {"name": "prune-channels", "ratio": 0.25},
        {"name": "distill", "steps": steps // 2},
        {"name": "prune-channels", "ratio": 0.5},
        {"name": "distill", "steps": steps // 2, "patience": 1000},
        {"name": "calibrate", "forms": {}},
        {"name": "qat", "steps": steps // 5},
    ]
    (directory / "fixed.toml").write_text(as_toml(passes, "A plan of fixed length."))
    options = ["--plan", "fixed.toml"]
    seconds, _ = run_compile(directory, "uninterrupted", options)
    names = ["killed-0"]
    while kill_count:
        if run_compile(directory, names[-1], options, random.uniform(0, seconds / 4))[1]:
            kill_count -= 1
        else:  # the run finished, so the remaining kills need a new run
            names.append(f"killed-{len(names)}")
    run_compile(directory, names[-1], options)
    return has_identical_models(directory, "uninterrupted", *names)


def check_search(directory: Path, seconds: float) -> bool:
    """Check that a resumed search's plan replays to the same model. The search itself depends on the clock."""
    options = ["--time", str(seconds)]
    _, killed = run_compile(directory, "search", options, random.uniform(0.2, 0.35) * seconds)
    run_compile(directory, "search", options)
    print(f"{json.loads((directory / 'search/report.json').read_text())['seconds']:.1f} of {seconds} s were counted")
    run_compile(directory, "replay", [*options, "--plan", "search/plan.toml"])
    return has_identical_models(directory, "search", "replay") and killed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--steps", type=int, default=2400)
    parser.add_argument("--search-seconds", type=float, default=45)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_project(directory := Path(name))
        sys.exit(
            not all(
                [
                    check_fixed_plan(directory, arguments.kills, arguments.steps),
                    check_search(directory, arguments.search_seconds),
                ]
            )
        )


if __name__ == "__main__":
    main()
