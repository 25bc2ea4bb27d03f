"""Run `slimc compile` as a user does, and record its wall-clock time and peak memory from outside."""

import json
import logging
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import torch

from benchmarks.cases import OriginalModel

logger = logging.getLogger(__name__)

MAX_DROP = 2.0

# Linux counts the parent's memory in a child's peak RSS, so slimc is started from a small intermediate process.
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(status)
"""


@dataclass(frozen=True)
class CompileResult:
    output_directory: Path
    seconds: float
    peak_gb: float

    @property
    def file(self) -> Path:
        return self.output_directory / "model.int8.onnx"

    @property
    def report(self) -> dict[str, Any]:
        return json.loads((self.output_directory / "report.json").read_text())


@dataclass(frozen=True)
class Conditions:
    """The settings shared by all runs of one benchmark command."""

    seconds: float
    threads: int
    timing_seconds: float
    slimc_options: str
    recompile: bool

    @property
    def resource_tag(self) -> str:
        """A filename tag with the time limit and core count. Results are reused only if both match."""
        return f"{self.seconds:g}s-{torch.get_num_threads()}core"

    @property
    def option_suffix(self) -> str:
        """A filename suffix for `extra_options`; empty if there are none."""
        return "".join(f"-{word}" for word in re.findall(r"\w+", " ".join(self.extra_options)))

    @property
    def extra_options(self) -> list[str]:
        return [*(["--threads", str(self.threads)] if self.threads > 1 else []), *shlex.split(self.slimc_options)]


def run_slimc(
    original: OriginalModel, conditions: Conditions, name: str, data: Path, options: Sequence[str] = ()
) -> CompileResult:
    output_directory = original.directory / conditions.resource_tag / f"slimc{conditions.option_suffix}" / name
    record_path, log_path = output_directory.with_name(f"{name}.json"), output_directory.with_name(f"{name}.log")
    if conditions.recompile or not record_path.exists():
        record_path.unlink(missing_ok=True)
        shutil.rmtree(output_directory, ignore_errors=True)
        output_directory.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "slimc", "compile", str(original.weights), "--arch", original.case.arch]
        command += ["--data", str(data), "--max-drop", f"{MAX_DROP:g}", "--time", f"{conditions.seconds:g}s"]
        command += [*options, *conditions.extra_options, "--fresh", "-o", str(output_directory)]
        logger.info("%s", shlex.join(command))
        start = time.monotonic()
        with log_path.open("w") as stream:
            process = subprocess.run(
                [sys.executable, "-c", PEAK_MEMORY_SCRIPT, *command], stdout=subprocess.PIPE, stderr=stream
            )
        # Status 1 is a missed budget, which still writes a model.
        if process.returncode not in (0, 1) or not (output_directory / "report.json").exists():
            raise click.ClickException(f"slimc failed with status {process.returncode}; see {log_path}")
        record_path.write_text(json.dumps({"seconds": time.monotonic() - start, "peak_gb": int(process.stdout) / 1e9}))
    return CompileResult(output_directory, **json.loads(record_path.read_text()))
