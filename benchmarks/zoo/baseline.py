"""The Torch-Pruning baseline. It gets the output layers, but no hints about attention heads or splits."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

import torch_pruning as tp
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.zoo.checks import RATIO
from benchmarks.zoo.models import CLASS_COUNT
from slimc.utils.log_suppression import suppress_logs


@contextmanager
def _limit_cpu_time(seconds: float) -> Iterator[None]:
    def raise_timeout(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _measure_flops_and_shapes(model: nn.Module, image: Tensor) -> tuple[int, list[tuple[int, ...]]]:
    with FlopCounterMode(display=False) as counter:
        shapes = [output.shape for output in tree_leaves(model(image))]
    return counter.get_total_flops(), shapes


def run_torch_pruning(model: nn.Module, image: Tensor, seconds: float) -> str:
    """Prune `model` in place and return the percentage of multiply-adds saved, or the failure. Checks only shapes."""
    heads = [m for m in model.modules() if isinstance(m, nn.Conv2d | nn.Linear) and len(m.weight) == CLASS_COUNT]
    cost, shapes = _measure_flops_and_shapes(model, image)
    try:
        with suppress_logs(), _limit_cpu_time(seconds):
            importance = tp.importance.GroupMagnitudeImportance()
            tp.pruner.BasePruner(model, image, importance, pruning_ratio=RATIO, ignored_layers=heads).step()
        new_cost, new_shapes = _measure_flops_and_shapes(model, image)
    except TimeoutError:
        return f"over {seconds:g} s"
    except Exception as error:
        return f"fails: {type(error).__name__}"
    return f"{1 - new_cost / cost:.0%}" if new_shapes == shapes else "fails: other outputs"
