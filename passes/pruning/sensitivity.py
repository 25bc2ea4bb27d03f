"""Sensitivity analysis: the accuracy cost of pruning one channel group at a time."""

from dataclasses import dataclass

import numpy as np

from slimc.evaluation.evaluator import Evaluator, create_torch_runner
from slimc.ir.channel_resize import prune_channels
from slimc.ir.graph import Graph
from slimc.ir.groups import find_groups
from slimc.passes.analysis.gradient_probe import sample_subset
from slimc.passes.context import PassContext
from slimc.passes.pruning import importance
from slimc.utils.device import DeviceConfig
from slimc.utils.progress import Progress

TRIAL_RATIO = 0.1
_MAX_RATIO, _MIN_RATIO = 0.5, 0.1  # for the least and the most sensitive group
_MIN_RELATIVE_LOSS = 1e-3  # relative to the largest loss increase; smaller values are clamped to it
_TRAINING_SAMPLE_COUNT = 128


@dataclass(frozen=True)
class Sensitivity:
    group: str
    channels: int
    removed: int
    drop: float  # percentage points
    loss_increase: float  # distillation loss, scaled to exactly `TRIAL_RATIO`; less noisy than `drop`
    ratio: float  # suggested pruning ratio for the group


def create_training_evaluator(graph: Graph, context: PassContext) -> Evaluator:
    """Return an evaluator that compares with `graph` on training samples, to avoid biasing the validation score."""
    samples = sample_subset(context.data.train, _TRAINING_SAMPLE_COUNT, context.seed)
    return Evaluator(samples, context.evaluator.task, graph, create_torch_runner(graph, context.trainer.device_config))


def measure_sensitivities(
    graph: Graph, evaluator: Evaluator, device_config: DeviceConfig, progress: Progress
) -> list[Sensitivity]:
    """Prune each unlocked group in turn by L2 norm, without refitting or training, and evaluate the result."""
    channels, trials = find_groups(graph), []
    with progress.open_bar("sensitivity analysis") as update_progress:
        for index, group in enumerate(channels.prunable_groups):
            count = max(1, round(TRIAL_RATIO * group.size))
            kept = np.argsort(importance.score_group(channels, group, importance.CRITERIA["l2"]()))[count:]
            score = evaluator.evaluate_model(
                create_torch_runner(prune_channels(graph, {group.name: kept}), device_config)
            )
            trials.append(
                (group, count, score.drop, float(np.clip(score.loss, 0, 1e30)) * TRIAL_RATIO * group.size / count)
            )
            update_progress((index + 1) / len(channels.prunable_groups))
    ratios = _suggest_ratios(np.array([loss_increase for *_, loss_increase in trials])) if trials else []
    return [
        Sensitivity(
            group.name, group.channels, count * group.unit_channels, drop, loss_increase, round(float(ratio), 2)
        )
        for (group, count, drop, loss_increase), ratio in zip(trials, ratios, strict=True)
    ]


def _suggest_ratios(loss_increases: np.ndarray) -> list[float]:
    log_losses = np.log(loss_increases.clip(min=1e-30))
    top = log_losses.max()
    bottom = min(max(log_losses.min(), top + np.log(_MIN_RELATIVE_LOSS)), top - 1e-6)
    return np.interp(log_losses, [bottom, top], [_MAX_RATIO, _MIN_RATIO]).tolist()
