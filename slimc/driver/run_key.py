"""The cache keys of a run, which determine the earlier work that it can reuse."""

import logging
import platform
from collections.abc import Sequence
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import slimc.passes
import slimc.targets
from slimc.cache.fingerprint import FingerprintError, compute_fingerprint, get_data_identity
from slimc.cache.journal import Journal
from slimc.cache.store import Cache
from slimc.data import DataSplits
from slimc.plan import Plan
from slimc.utils.progress import Progress

logger = logging.getLogger(__name__)

# Every Plan field that is in neither tuple, including any added later, is part of every key.
_BUDGET_FIELDS = (
    *("latency_ms", "percentile", "max_size", "max_parameters", "max_drop", "min_agreement"),
    *("prune", "keep_resolution", "board", "max_class_drop"),
)
_INDIRECTLY_KEYED_FIELDS = (
    "data",
    "example_inputs",
    "teacher",
    "target",
    "device",
    "time",
    "passes",
    "strict",
    "progress",
    "on_interrupt",
)
_LIBRARIES = (
    *("slimc", "torch", "torchvision", "torch-pruning", "onnx", "onnxruntime"),
    *("numpy", "scipy", "pillow", "hotcoco"),
)


def open_journal(
    plan: Plan,
    data: DataSplits,
    passes: Sequence[object],
    inputs: Sequence[Any],
    cache: Cache,
    progress: Progress,
    fresh: bool,
) -> Journal:
    """Create the run's journal. `inputs` holds the objects resolved from `plan`: graphs, target and device config."""
    if not cache.max_bytes:
        logger.debug("The cache is disabled: SLIMC_CACHE_SIZE is 0")
        return Journal(progress)
    options = {field.name: getattr(plan, field.name) for field in fields(plan)}
    budgets = [options[name] for name in _BUDGET_FIELDS]
    other_options = {
        name: value for name, value in options.items() if name not in (*_BUDGET_FIELDS, *_INDIRECTLY_KEYED_FIELDS)
    }
    try:
        input_fingerprint = compute_fingerprint(
            other_options, inputs, get_data_identity(plan.data, data), _get_software_identity()
        )
        run_key = compute_fingerprint(input_fingerprint, passes, budgets, plan.seconds)
    except FingerprintError as error:
        progress.log_message(f"This run cannot be resumed, because slimc cannot detect changes to {error}")
        return Journal(progress)
    logger.debug("Run key %s, cache directory %s", run_key, cache.directory)
    cache.warn = progress.log_message
    return Journal(progress, cache, input_fingerprint, run_key, fresh)


def _get_software_identity() -> list[Any]:
    """Return slimc's sources, the library versions and the CPU configuration.

    A checkout's sources change without a new version, and rounding depends on the CPU and the thread count.
    """
    directories = *slimc.__path__, *slimc.passes.__path__, *slimc.targets.__path__
    paths = {path for directory in directories for path in Path(directory).rglob("*.py")}
    sources = [path.read_bytes() for path in sorted(paths)]
    machine = platform.machine(), dict(torch.cpu.get_capabilities()), torch.get_num_threads()
    return [sources, list(map(version, _LIBRARIES)), machine]
