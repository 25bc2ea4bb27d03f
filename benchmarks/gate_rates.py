"""The false positive rate of `slimc bench`, and its detection rate for a 10% slowdown, under background load.

python -m benchmarks.gate_rates [--trials 50]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import click

from slimc.targets.cost_model.onnx_builder import OnnxGraphBuilder
from slimc.targets.latency.providers import LatencyProvider, open_latency_provider
from slimc.targets.spec import resolve_target

MODEL_MS = 5.0
BLOCK_COUNT = 20
# Bursts of arithmetic and of copying, of random lengths, so that the load on core and caches keeps changing.
LOAD_SCRIPT = """
import random, time, numpy as np
matrix, block = np.ones((384, 384), np.float32), np.ones(2**23, np.float32)
while True:
    work, end = random.choice([lambda: matrix @ matrix, block.copy]), time.time() + random.uniform(0.02, 0.6)
    while time.time() < end:
        work()
    time.sleep(random.uniform(0, 0.05))
"""


def build_residual_network(provider: LatencyProvider, side: int, blocks: int) -> bytes:
    builder = OnnxGraphBuilder(provider.target)
    x = builder.add_input(1, 64, side, side, integer=True)
    for index in range(blocks):
        x = builder.add_qdq_op("Add", x, builder.add_conv(x, 64, 3, name=f"block{index}"))
    return builder.build_model(x).SerializeToString()


def write_models(directory: Path) -> None:
    """Write a base model of about `MODEL_MS`, an identical copy, and a model with 10% more blocks."""
    with open_latency_provider(resolve_target("host")) as provider:
        pilot = provider.get_latencies([build_residual_network(provider, 48, BLOCK_COUNT)], 1)[0]
        side = round(48 * (MODEL_MS / pilot.ms) ** 0.5)
        base, slower = (
            build_residual_network(provider, side, blocks) for blocks in (BLOCK_COUNT, BLOCK_COUNT + BLOCK_COUNT // 10)
        )
        first, second = provider.get_latencies([base, slower], 5)
    print(f"{provider.machine}\nbase {first.ms:.2f} ms, slower {second.ms:.2f} ms ({second.ms / first.ms - 1:+.1%})")
    for name, model in (("base", base), ("identical", base), ("slower", slower)):
        (directory / f"{name}.onnx").write_bytes(model)


def run_gate(directory: Path, name: str) -> tuple[str, float]:
    command = [sys.executable, "-m", "slimc", "bench", f"{name}.onnx", "--against", "base.onnx", "--json", "gate.json"]
    start = time.monotonic()
    process = subprocess.run([*command, "--max-regression", "5"], cwd=directory, stdout=subprocess.DEVNULL)
    if process.returncode > 1:
        raise click.ClickException(f"slimc bench failed with status {process.returncode}")
    return json.loads((directory / "gate.json").read_text())["cases"][0]["verdict"], time.monotonic() - start


@click.command()
@click.option("--trials", default=50, show_default=True)
def main(trials: int) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_models(Path(temporary_directory))
        load_process = subprocess.Popen([sys.executable, "-c", LOAD_SCRIPT])
        try:
            for name in ("identical", "slower"):
                verdicts, seconds = zip(
                    *(run_gate(Path(temporary_directory), name) for _ in range(trials)), strict=True
                )
                timing = f"median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s"
                print(f"{name}: {dict(Counter(verdicts))}; whole command {timing}", flush=True)
        finally:
            load_process.kill()
            load_process.wait()


if __name__ == "__main__":
    main()
