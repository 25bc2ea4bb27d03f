"""The pruning baseline's hyperparameter search.

Eight settings are screened for a fifth of the time limit each, quantized with min-max ranges, timed and evaluated.
Three are then retrained for the whole limit and go through the tuned quantizer. Export and quantization do not count
against the limit, so the search takes over 4.6 times slimc's time. The resized baseline has those files, and three more
finalists from five settings at a lower resolution.

Nothing is trained or calibrated on validation images. The finalists are, however, chosen by their screening accuracy on
all of them, so that one set of files serves both halves. That bias favours the baseline.
"""

import json
import logging
import timeit
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn

from benchmarks.baselines.pruning import Setting, prune_and_distill
from benchmarks.baselines.quantizers import MIN_MAX, prepare_quantized_file, quantize_tuned
from benchmarks.images import Images
from benchmarks.onnx_files import (
    build_input_feeds,
    compute_correct_mask,
    export_onnx,
    load_or_compute_logits,
    open_session,
)

logger = logging.getLogger(__name__)

SCREENING_TIME_FRACTION = 1 / 5
# Accuracy drop in points after screening. Training for the full time recovers about half of it.
SCREENING_DROP_LIMITS = (2.0, 4.5, 9.0)

FULL_RESOLUTION = (
    Setting("taylor", "inner", 0.25, 3e-4),
    Setting("taylor", "inner", 0.4, 5e-4),
    Setting("magnitude", "inner", 0.4, 1e-3),
    Setting("taylor", "inner", 0.5, 7e-4),
    Setting("taylor", "inner", 0.625, 1e-3),
    Setting("taylor", "inner", 0.75, 1e-3),
    Setting("taylor", "all", 0.25, 7e-4),
    Setting("taylor", "all", 0.4, 1e-3),
)
RESIZED = (
    Setting("taylor", "inner", 0.25, 3e-4, 160),
    Setting("taylor", "inner", 0.5, 7e-4, 160),
    Setting("taylor", "inner", 0.0, 2e-4, 128),
    Setting("taylor", "inner", 0.25, 3e-4, 128),
    Setting("taylor", "inner", 0.5, 7e-4, 128),
)


@dataclass(frozen=True)
class ScreeningResult:
    setting: Setting
    accuracy: float
    ms: float


@dataclass(frozen=True)
class PruningBaseline:
    teacher: nn.Module
    train: Images
    val: Images
    original_accuracy: float
    seconds: float
    directory: Path
    """Caches the result of each finished step."""

    def train_finalists(self, settings: Sequence[Setting]) -> dict[Setting, Path]:
        """Return the int8 files of the three best `settings`."""
        chosen = choose_finalists([self._screen_setting(setting) for setting in settings], self.original_accuracy)
        students = {setting: self._train_student(setting, self.seconds, "final") for setting in chosen}
        return {setting: prepare_quantized_file(student, "tuned", self.train) for setting, student in students.items()}

    def _train_student(self, setting: Setting, seconds: float, stage: str) -> Path:
        path = self.directory / stage / f"{setting.name}.onnx"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            student, image_count = prune_and_distill(self.teacher, self.train, setting, seconds)
            export_onnx(student, self.train.size, path)
            metadata = {
                **asdict(setting),
                "seconds": seconds,
                "cores": torch.get_num_threads(),
                "images_seen": image_count,
            }
            path.with_suffix(".json").write_text(json.dumps(metadata))
            logger.info("%s %s: trained on %d images", stage, setting.name, image_count)
        return path

    def _screen_setting(self, setting: Setting) -> ScreeningResult:
        student = self._train_student(setting, self.seconds * SCREENING_TIME_FRACTION, "screening")
        file, score = student.with_suffix(".int8.onnx"), student.with_suffix(".score.json")
        # The latency is cached too: timing noise could select other finalists on a resumed run.
        if not score.exists():
            quantize_tuned(student, file, self.train, [MIN_MAX])
            accuracy = 100 * compute_correct_mask(load_or_compute_logits(file, self.val), self.val).mean()
            run = partial(open_session(file).run, None, build_input_feeds(self.val.select_subset([0]))[0])
            score.write_text(
                json.dumps({"accuracy": accuracy, "ms": 1000 * min(timeit.repeat(run, number=1, repeat=50))})
            )
        screened = ScreeningResult(setting, **json.loads(score.read_text()))
        logger.info("screened %s: %.1f%%, %.2f ms", setting.name, screened.accuracy, screened.ms)
        return screened


def choose_finalists(screened: Sequence[ScreeningResult], original_accuracy: float) -> list[Setting]:
    """For each drop limit, select the fastest setting within it, or else the most accurate remaining one."""
    remaining = list(screened)
    chosen = []
    for limit in SCREENING_DROP_LIMITS:
        within = [entry for entry in remaining if original_accuracy - entry.accuracy <= limit]
        best = min(within, key=lambda entry: entry.ms) if within else max(remaining, key=lambda entry: entry.accuracy)
        remaining.remove(best)
        chosen.append(best.setting)
    return chosen
