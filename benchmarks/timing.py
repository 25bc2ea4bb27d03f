"""Interleaved timing of ONNX files with slimc's latency provider, under identical session options."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from slimc.targets.latency.providers import Latency, open_latency_provider
from slimc.targets.spec import resolve_target


def time_files[Key](files: Mapping[Key, Path], seconds_each: float, threads: int = 1) -> dict[Key, Latency]:
    with open_latency_provider(resolve_target("host", threads)) as provider:
        latencies = provider.get_latencies([file.read_bytes() for file in files.values()], seconds_each * len(files))
    return dict(zip(files, latencies, strict=True))


def describe_machine(threads: int = 1) -> dict[str, Any]:
    with open_latency_provider(resolve_target("host", threads)) as provider:
        return {**provider.machine, "torch": torch.__version__, "training_cores": torch.get_num_threads()}
