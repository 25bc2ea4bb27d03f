"""Knowledge distillation: train the student to match the teacher."""

import logging
import math
import statistics
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal, Self

from slimc.evaluation.evaluator import EvaluationResult
from slimc.ir.graph import Graph
from slimc.ir.nodes import get_shape
from slimc.passes.base import GraphProperty, Pass, has_property
from slimc.passes.context import PassContext, append_history
from slimc.train.callbacks import CollapseGuard, EarlyStopping, KeepZeros
from slimc.train.feature_losses import FeatureLoss, HeadMapsLoss, HeadsLoss
from slimc.train.loop import TrainingConfig, TrainingResult
from slimc.train.losses import LOSSES, LabelLoss, LastMapLoss, SoftLoss, Term, UserLoss

logger = logging.getLogger(__name__)

_INITIAL_PHASE_FRACTION = 0.25  # of the run, during which `first_soft_weight` applies
_SWEEP_FRACTION = 0.25  # of the run, for all temperature trials together
_LR_TRIAL_FACTOR = 3.0  # rate multiplier between trials
_LR_TRIAL_STEPS = 100
_LR_TRIAL_FRACTION = 0.06  # of the run, for each trial
# Ratio to the lowest trial loss: a long run can use a rate that is slightly worse in a short one.
_LR_TRIAL_LOSS_TOLERANCE = 1.05


@dataclass(frozen=True)
class Distill(Pass):
    """Train on the teacher's outputs and feature maps, and on the labels if there are any."""

    name: ClassVar[str] = "distill"
    time_share: ClassVar[float] = 8.0
    keeps_best_epoch: ClassVar[bool] = True
    augments: ClassVar[bool] = True
    steps: int | None = None  # default: train for the time allocated to the pass
    rate: float = 6e-4
    most_rate: float | None = None  # upper bound to which learning-rate trials may raise `rate`
    optimizer: Literal["adam", "soap"] | None = None  # default: adam
    batch_size: int | None = None  # default: the task's
    temperature: float = 4.0
    soft_weight: float = 0.7  # the label loss has weight 1 - soft_weight
    feature_weight: float = 10.0
    frozen: float = 0.0  # fraction of the multiply-adds, from the input on, whose weights are not trained
    epochs: float | None = None  # maximum epoch count and time weight; each epoch is evaluated
    patience: int | None = None  # epochs without improvement before training stops
    first_soft_weight: float | None = None
    temperatures: tuple[float, ...] | None = None  # candidates for the temperature sweep
    features: dict[str, str] | None = None  # student layer -> teacher layer; replaces the last feature map
    class_outputs: dict[str, int] | None = None  # name of a class-score output -> its class axis
    losses: dict[str, float] | None = None  # name of a custom loss -> its weight
    always_keep: bool = False  # keep the result even if it scores worse; set in resolved plans
    pace: tuple[tuple[int, int], ...] | None = None  # recorded learning-rate schedule of `steps`, for replay

    def __post_init__(self) -> None:
        self.require(self.steps is None or self.steps >= 0, f"steps must be at least 0, got {self.steps}")
        self.require(self.rate > 0, f"rate must be greater than 0, got {self.rate}")
        self.require(self.temperature > 0, f"temperature must be greater than 0, got {self.temperature}")
        if self.most_rate is not None:
            self.require(
                self.rate <= self.most_rate < math.inf,
                f"most_rate must be finite and at least rate ({self.rate}), got {self.most_rate}",
            )
        self.require(0 <= self.frozen < 1, f"frozen must be at least 0 and below 1, got {self.frozen}")
        self.require(
            self.batch_size is None or self.batch_size >= 2, f"batch_size must be at least 2, got {self.batch_size}"
        )
        starts = [start for start, _ in self.pace or ()]
        self.require(starts == sorted(starts), f"pace must be sorted by start step, got {starts}; delete it")
        for option, weight in (("soft_weight", self.soft_weight), ("first_soft_weight", self.first_soft_weight or 0)):
            self.require(0 <= weight <= 1, f"{option} must be from 0 to 1, got {weight}")
        self.require(
            self.epochs is None or 0 < self.epochs < math.inf,
            f"epochs must be finite and greater than 0, got {self.epochs}",
        )
        self.require(
            self.patience is None or self.patience > 0, f"patience must be greater than 0, got {self.patience}"
        )
        self.require(
            all(value > 0 for value in self.temperatures or ()),
            f"temperatures must be greater than 0, got {self.temperatures}",
        )
        self.require(
            not self.features or self.feature_weight > 0,
            f"features requires a feature_weight greater than 0, got {self.feature_weight}",
        )
        self.require(
            not (self.features and GraphProperty.QUANTIZED in self.needs), "features only works before calibrate"
        )
        for name in self.losses or ():
            defined = ", ".join(LOSSES) or "none"
            self.require(name in LOSSES, f"there is no loss '{name}'; define it before compiling (defined: {defined})")
        self.require(self.feature_weight >= 0, f"feature_weight must be at least 0, got {self.feature_weight}")

    def check(self, context: PassContext) -> None:
        task = context.trainer.task
        labelled = task.user_loss is not None or task.can_train_on(context.evaluator.labels)
        evaluation_only_message = (
            f"the labels of {task.name} are only for scoring, so a soft_weight of 0 trains nothing; use distill"
        )
        self.require(labelled or context.evaluator.labels is None or self.soft_weight > 0, evaluation_only_message)
        self.require(labelled or self.soft_weight > 0, "a soft_weight of 0 needs labels; give them, or use distill")
        original, names = context.original, context.original.signature.output_names
        for name, axis in (self.class_outputs or {}).items():
            self.require(name in names, f"class_outputs names '{name}', but the outputs are {', '.join(names)}")
            sizes = get_shape(original.outputs[names.index(name)])
            is_valid_axis = 0 < abs(axis) < len(sizes)
            self.require(is_valid_axis, f"output {name} has shape {sizes}, so its classes cannot be on axis {axis}")
        if self.features:
            FeatureLoss(self.features, context.trainer.teacher.graph).attach(original)

    def get_time_weight(self, context: PassContext) -> float:
        return self.epochs or self.time_share

    def scale_duration(self, fraction: float) -> Self:
        """Return a copy with `steps` and `epochs` multiplied by `fraction`."""
        return replace(
            self, steps=self.steps and math.ceil(fraction * self.steps), epochs=self.epochs and fraction * self.epochs
        )

    def get_soft_weight(self, progress: float) -> float:
        return (
            self.soft_weight
            if self.first_soft_weight is None or progress >= _INITIAL_PHASE_FRACTION
            else self.first_soft_weight
        )

    def build_loss_terms(self, graph: Graph, context: PassContext) -> list[Term]:
        terms: list[Term] = []
        if self.soft_weight or self.first_soft_weight:
            axes = {graph.signature.output_names.index(name): axis for name, axis in (self.class_outputs or {}).items()}
            terms.append((partial(HeadsLoss, axes) if axes else SoftLoss)(self.get_soft_weight, self.temperature))
        teacher, task = context.trainer.teacher, context.trainer.task
        unlabelled_loss = task.user_loss is not None and not teacher.samples.labelled
        terms.append((UserLoss if unlabelled_loss else LabelLoss)(lambda progress: 1 - self.get_soft_weight(progress)))
        if self.features:
            terms.append(FeatureLoss(self.features, teacher.graph, self.feature_weight))
        elif self.feature_weight and teacher.head_maps:
            if not has_property(
                GraphProperty.QUANTIZED, graph
            ):  # calibration merges the branches that locate these maps
                terms.append(HeadMapsLoss(teacher, task, self.feature_weight))
        elif self.feature_weight:
            terms.append(LastMapLoss(self.feature_weight))
        terms += [LOSSES[name](weight) for name, weight in (self.losses or {}).items()]
        if has_property(GraphProperty.SPARSE, graph):
            terms.append(KeepZeros())
        if self.epochs or self.patience:
            is_better = partial(self.is_better, context=context) if self.keeps_best_epoch else None
            terms.append(EarlyStopping(context.score, is_better, self.patience))
        return [*terms, CollapseGuard()]

    def train(
        self, graph: Graph, context: PassContext, seconds: float | None = None, max_steps: int | None = None
    ) -> TrainingResult:
        """Train `graph` and append the resolved options to its history.

        The validation data is used only if `epochs` or `patience` is set.
        """
        seconds = None if self.steps is not None else context.seconds_left if seconds is None else seconds
        seed = context.seed + sum(step["name"] == self.name for step in graph.history)
        step_limit = self.steps if max_steps is None else max_steps
        terms, batch_size = self.build_loss_terms(graph, context), self.batch_size or context.trainer.task.batch_size
        use_soap = self.optimizer == "soap"
        config = TrainingConfig(
            terms, step_limit, seconds, self.rate, batch_size, self.frozen, use_soap, self.augments, seed, self.name
        )
        max_drop = context.constraints.max_drop if self.epochs or self.patience else None  # affects which epoch is best
        config = replace(config, pace=self.pace, source=(self, max_drop))
        if step_limit is None and self.epochs:
            config = replace(config, steps=math.ceil(self.epochs * context.trainer.count_epoch_steps(graph, config)))
        trained = context.trainer.train(graph, config)
        resolved = replace(
            self, steps=trained.steps, rate=trained.rate or self.rate, pace=trained.pace, always_keep=True
        )
        return replace(trained, graph=append_history(trained.graph, resolved))

    def run(self, graph: Graph, context: PassContext) -> Graph:
        before = context.score(graph)
        trained = self.tune_options(graph, before, context).train(graph, context).graph
        after = context.score(trained)
        context.training_outcomes.append((before.drop, after.drop))
        context.progress.log_message(
            f"{self.name}: accuracy drop of {before.drop:.1f} points before, {after.drop:.1f} after"
        )
        if self.always_keep or self.is_better(after, before, context):
            return trained
        context.note(f"{self.name} did not improve the model, so its result was discarded.")
        return graph

    def tune_options(self, graph: Graph, initial_score: EvaluationResult, context: PassContext) -> Self:
        """Return a copy with the model-dependent options resolved. All trials use the same batches."""
        rate = self.find_learning_rate(graph, context)
        return replace(self, rate=rate, most_rate=None)._select_temperature(graph, context)

    def find_learning_rate(self, graph: Graph, context: PassContext) -> float:
        """Return the highest rate from `rate` to `most_rate` whose trial loss is close to the lowest.

        A trial sees no sample twice, so its training loss estimates the validation loss.
        """
        batch_size = (self.batch_size or context.trainer.task.batch_size) * context.trainer.process_group.size
        steps_per_epoch = len(context.data.train) // batch_size
        planned_steps = self.steps if self.steps is not None else steps_per_epoch * (self.epochs or math.inf)
        if (
            self.most_rate is None
            or steps_per_epoch < _LR_TRIAL_STEPS
            or planned_steps < _LR_TRIAL_STEPS / _LR_TRIAL_FRACTION
        ):
            return self.rate
        rate = best_rate = self.rate
        min_loss, seconds = math.inf, _LR_TRIAL_FRACTION * context.seconds_left
        trial = replace(self, epochs=None, patience=None)
        # A short run detects a model that is too slow for trials.
        if trial.train(graph, context, seconds / 5, _LR_TRIAL_STEPS // 10).steps < _LR_TRIAL_STEPS // 10:
            return self.rate
        while rate <= self.most_rate:
            run = replace(trial, rate=rate).train(graph, context, seconds, _LR_TRIAL_STEPS)
            if run.steps < _LR_TRIAL_STEPS or run.rate != rate:  # timed out or diverged
                break
            loss = statistics.fmean(run.losses[-_LR_TRIAL_STEPS // 5 :])
            logger.debug("Learning-rate trial: rate=%g, loss=%.4g", rate, loss)
            context.trainer.log.append({"stage": "rate", "rate": rate, "loss": loss})
            if loss > _LR_TRIAL_LOSS_TOLERANCE * min_loss:
                break
            best_rate, min_loss, rate = rate, min(min_loss, loss), round(_LR_TRIAL_FACTOR * rate, 12)
            seconds *= 2  # so that a transient slowdown does not end the trials
        return best_rate

    def _select_temperature(self, graph: Graph, context: PassContext) -> Self:
        if not self.temperatures:
            return self
        fraction = _SWEEP_FRACTION / len(self.temperatures)
        trial, seconds = replace(self.scale_duration(fraction), temperatures=None), fraction * context.seconds_left
        best: tuple[EvaluationResult, float] | None = None
        for temperature in self.temperatures:
            run = replace(trial, temperature=temperature).train(graph, context, seconds)
            trial, score = replace(trial, steps=run.steps), context.score(run.graph)
            context.trainer.log.append(
                {"stage": "sweep", "temperature": temperature, "drop": score.drop, "loss": score.loss}
            )
            if best is None or self.is_better(score, best[0], context):
                best = score, temperature
        assert best is not None
        logger.debug("Selected temperature %g from %s", best[1], self.temperatures)
        return replace(self, temperature=best[1], temperatures=None)

    def is_better(self, after: EvaluationResult, before: EvaluationResult, context: PassContext) -> bool:
        """Compare by accuracy drop if the difference exceeds its standard error or crosses `max_drop`, else by loss."""
        max_drop = context.constraints.max_drop
        if context.has_external_teacher and after.accuracy is not None:
            return after.drop <= before.drop
        if (after.drop <= max_drop) != (before.drop <= max_drop) or abs(
            after.drop - before.drop
        ) > before.standard_error:
            return after.drop < before.drop
        return after.loss < before.loss
