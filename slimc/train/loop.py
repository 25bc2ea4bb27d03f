"""The training loop. Losses, penalties and callbacks extend it as `Term` instances."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from slimc.data.augmentation import NO_AUGMENTATION
from slimc.distributed.process_group import ProcessGroup
from slimc.evaluation.tasks import Task
from slimc.ir.graph import Graph
from slimc.ir.nodes import get_module
from slimc.ir.ops.layers import BATCH_NORMS, count_multiply_adds
from slimc.ir.quantization import is_quantized
from slimc.ir.subgraph import extract_subgraph
from slimc.train.batch_sampler import BatchSampler, SampleClasses, list_sample_classes
from slimc.train.depthwise import FastDepthwise
from slimc.train.freezing import freeze_early_layers, split_frozen_layers
from slimc.train.losses import Step, Term
from slimc.train.soap import SoapPreconditioner
from slimc.train.step_schedule import Forecasts, StepSchedule
from slimc.train.teacher import DistillationBatch, Teacher
from slimc.utils.device import DeviceConfig

type Checkpoint = dict[str, Any]  # the form in which the cache stores a run
type _Forward = Callable[[Sequence[int], int, float], Step]  # (sample indices, batch index, progress)

_SETUP_BATCH_COUNT = 2
_REFERENCE_WEIGHT_RMS = 0.05
BATCHNORM_MOMENTUM = 0.1
_DEAD_FILTER_NORM_RATIO = 0.02
_WARM_UP_STEPS = 24
_EPOCHS_TO_FULL_CROPS, _SMALL_DATASET_SIZE = 15, 3000


@dataclass(frozen=True)
class TrainingConfig:
    """Options of one training run, which ends after `steps` or `seconds`, whichever comes first."""

    terms: Sequence[Term]
    steps: int | None = None
    seconds: float | None = None
    rate: float = 1e-3  # Adam learning rate at `_REFERENCE_WEIGHT_RMS`; scaled per layer by its weight RMS
    batch_size: int = 32
    frozen: float = 0.0  # fraction of the multiply-adds, counted from the input, whose layers are frozen
    uses_soap: bool = False  # run Adam in the eigenbases of the gradients
    augments: bool = True
    seed: int = 0
    description: str = "training"
    pace: Forecasts | None = None  # recorded schedule of the run to replay
    # The values that determine `terms`, starting with the pass that creates them. If empty, the run is neither cached
    # nor distributed.
    source: tuple[Any, ...] = ()


@dataclass(frozen=True)
class TrainingResult:
    graph: Graph
    steps: int
    losses: list[float]  # per step: distillation loss, or the total loss without a teacher
    initial_losses: list[float] = field(default_factory=list)  # distillation loss before the first step
    rate: float | None = None  # `TrainingConfig.rate`, or a lower rate after a divergence
    pace: Forecasts | None = None


class DivergenceError(Exception):
    def __init__(self, reason: str = "The loss diverged") -> None:
        super().__init__(reason)


@dataclass
class TrainingState:
    """The state of a run, excluding weights and optimizer state."""

    failures: list[str] = field(default_factory=list)  # one message for each attempt that was rolled back
    log: list[dict[str, Any]] = field(default_factory=list)
    seconds: float = 0.0
    failed_seconds: float = 0.0  # spent on those attempts
    losses: list[float] = field(default_factory=list)
    initial_losses: list[float] = field(default_factory=list)
    epoch_loss_sums: dict[str, float] = field(default_factory=dict)  # keyed by the term's class name
    pace: Forecasts | None = None
    step_seconds: float = 0.0  # the part of `seconds` inside steps, including the teacher and failed attempts

    def __post_init__(self) -> None:
        self.pace = self.pace and tuple((start, end) for start, end in self.pace)  # JSON has no tuples


class TrainingServices(Protocol):
    """The part of `Trainer` that `TrainingLoop` uses."""

    teacher: Teacher
    task: Task
    device_config: DeviceConfig

    def get_process_group(self, config: TrainingConfig) -> ProcessGroup: ...

    def compute_batch_size(self, graph: Graph, config: TrainingConfig) -> int: ...

    def count_epoch_steps(self, graph: Graph, config: TrainingConfig) -> int: ...


class _LossModule(nn.Module):
    """Wraps the student and the terms, since DistributedDataParallel needs all trained parameters in one module."""

    def __init__(self, student: nn.Module, terms: nn.ModuleList, step: _Forward) -> None:
        super().__init__()
        self.student, self.terms, self._run_batch = student, terms, step

    def forward(
        self, indices: Sequence[int], batch_index: int, progress: float
    ) -> tuple[Tensor, list[str], Tensor, DistillationBatch]:
        """Return the loss, the terms' names, a vector of (loss, monitored loss, *term losses), and the batch."""
        step = self._run_batch(indices, batch_index, progress)
        parts = [(type(term).__name__, part) for term in self.terms if (part := term(step)) is not None]
        term_losses = torch.stack([part.float() for _, part in parts])
        loss = term_losses.sum()
        statistics = torch.cat([torch.stack([loss, _compute_monitored_loss(step, loss)]), term_losses]).detach()
        return loss, [name for name, _ in parts], statistics, step.lesson


class TrainingLoop:
    """One training attempt. A batch is seeded by its index, so checkpoints hold no RNG state."""

    def __init__(
        self,
        trainer: TrainingServices,
        graph: Graph,
        config: TrainingConfig,
        state: TrainingState,
        checkpoint: Checkpoint | None,
    ) -> None:
        self.graph, self._trainer, self._config, self._state = graph, trainer, config, state
        self._process_group, device_config = trainer.get_process_group(config), trainer.device_config
        device_config.move_module(graph.module).train()
        frozen_nodes = freeze_early_layers(graph, config.frozen)
        self._taps = [node for term in config.terms for node in term.attach(graph)]
        outputs = [*graph.outputs, *self._taps]
        self._run_student: Callable[..., Sequence[Tensor]] = extract_subgraph(graph, graph.inputs, outputs).train()
        forward, batch_size = self._create_forward(), trainer.compute_batch_size(graph, config)
        self._sampler = BatchSampler(len(trainer.teacher.samples), batch_size * self._process_group.size, config.seed)
        with torch.no_grad():
            setup_steps = [forward(self._sample_indices(index), index, 0.0) for index in range(_SETUP_BATCH_COUNT)]
            for term in config.terms:
                term.prepare(setup_steps)
        state.initial_losses = [float(_compute_monitored_loss(step, torch.zeros(()))) for step in setup_steps]
        self._terms = device_config.move_module(nn.ModuleList(config.terms))
        self._loss = self._process_group.wrap_data_parallel(
            _LossModule(graph.module, self._terms, forward), device_config.device
        )
        self._optimizer = _create_optimizer(list(self._loss.parameters()), config.uses_soap)
        multiply_adds = batch_size * count_multiply_adds(graph.nodes)
        self._preconditioner = SoapPreconditioner(
            self._loss.parameters() if config.uses_soap else (), multiply_adds, device_config, self._process_group
        )
        self._scaler = device_config.create_grad_scaler(not is_quantized(graph))
        self._dead_filters = _find_dead_filters(graph)
        self._schedule = StepSchedule.from_record(config.steps, config.pace)
        if checkpoint:
            self._restore_checkpoint(checkpoint)
        if not is_quantized(graph):  # the setup batches have re-estimated the frozen BatchNorm statistics
            self._run_student = split_frozen_layers(graph, frozen_nodes, outputs, device_config) or self._run_student

    def create_checkpoint(self) -> Checkpoint:
        return {
            "state": vars(self._state),
            "weights": self.graph.module.state_dict(),
            "terms": self._terms.state_dict(),
            "counters": [
                {k: v for k, v in vars(term).items() if type(v) in (bool, int, float)} for term in self._terms
            ],
            "optimizer": [self._optimizer.state.get(parameter, {}) for parameter in self._loss.parameters()],
            "preconditioner": self._preconditioner.state,
            "scaler": self._scaler.state_dict(),
            "schedule": vars(self._schedule),
            "sampler": self._sampler.create_checkpoint(),
        }

    def _restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.graph.module.load_state_dict(checkpoint["weights"])
        self._terms.load_state_dict(checkpoint["terms"])
        for term, counters in zip(self._terms, checkpoint["counters"], strict=True):
            vars(term).update(counters)
        for parameter, parameter_state in zip(self._loss.parameters(), checkpoint["optimizer"], strict=True):
            # Fused Adam requires moments with the parameter's memory layout.
            for name, value in parameter_state.items():
                template = value.to(parameter.device) if name == "step" else parameter
                self._optimizer.state[parameter][name] = torch.empty_like(template).copy_(value)
        for matrix, value in zip(self._preconditioner.state, checkpoint["preconditioner"], strict=True):
            matrix.copy_(value)
        self._scaler.load_state_dict(checkpoint["scaler"])
        self._schedule = StepSchedule(**checkpoint["schedule"])
        self._sampler.restore_checkpoint(*checkpoint["sampler"])

    def run_steps(self, start_time: float) -> Iterator[float]:
        """Train, yielding the progress after each step."""
        state, epoch_steps = self._state, self._trainer.count_epoch_steps(self.graph, self._config)
        while (
            progress := self._process_group.all_reduce_max(
                self._compute_progress(time.monotonic() - start_time) if self._process_group.is_leader else 0
            )
        ) < 1:
            step_start_time = time.monotonic()
            self._run_step(progress)
            state.step_seconds += time.monotonic() - step_start_time
            if len(state.losses) % epoch_steps == 0:
                self._log_epoch(epoch_steps)
            state.seconds = time.monotonic() - start_time
            yield progress
        self._log_epoch(len(state.losses) % epoch_steps)
        for term in self._config.terms:
            term.finish()
        if state.losses and self._process_group.all_reduce_max(
            not all(x.isfinite().all() for x in self.graph.module.parameters())
        ):
            raise DivergenceError
        state.seconds, state.pace = time.monotonic() - start_time, self._schedule.to_record(len(state.losses))

    def _compute_progress(self, elapsed: float) -> float:
        config, step = self._config, len(self._state.losses)
        if step == config.steps or any(term.stops for term in config.terms):
            return 1.0
        if config.seconds is not None:
            if elapsed >= config.seconds:
                return 1.0
            self._schedule.update_forecast(step, elapsed, config.seconds, config.steps)
        return self._schedule.compute_progress(step)

    def _run_step(self, progress: float) -> None:
        state, batch_index = self._state, _SETUP_BATCH_COUNT + len(self._state.losses)
        indices = self._sample_indices(batch_index)
        loss, names, statistics, batch = self._loss(indices, batch_index, progress)
        # A rank whose forward pass failed aborts this collective, but would leave the gradients' one waiting.
        self._process_group.all_reduce_max(0)
        self._update_weights(loss, progress)
        # Reading a value waits for the GPU, so that comes after all of the step's kernels are queued.
        total_loss, monitored_loss, *term_losses = statistics.tolist()
        try:
            if not math.isfinite(total_loss):
                raise DivergenceError
            for term in self._config.terms:
                term.after_update(progress)
        except DivergenceError as error:
            self._share_step_result(error)
        rows = self._sampler.find_unrecorded_rows(indices)
        classes = list_sample_classes(self._trainer.task, batch, rows)
        self._share_step_result(list(zip((indices[row] for row in rows), classes, strict=True)))
        state.losses.append(monitored_loss)
        for name, term_loss in zip(names, term_losses, strict=True):
            state.epoch_loss_sums[name] = state.epoch_loss_sums.get(name, 0.0) + term_loss

    def _sample_indices(self, batch_index: int) -> list[int]:
        return self._sampler.sample_batch(batch_index)[self._process_group.rank :: self._process_group.size]

    def _share_step_result(self, result: SampleClasses | DivergenceError) -> None:
        """Record the classes that every rank has seen. If one rank has diverged, all raise its error."""
        for rank_result in self._process_group.all_gather_object(result):
            if isinstance(rank_result, DivergenceError):
                raise rank_result
            self._sampler.record_classes(rank_result)

    def _update_weights(self, loss: Tensor, progress: float) -> None:
        state, optimizer, scaler = self._state, self._optimizer, self._scaler
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        for weight, rows in self._dead_filters:
            if weight.grad is not None:
                weight.grad[rows] = 0
        for group in optimizer.param_groups:
            group["lr"] = (
                compute_base_learning_rate(self._config, state)
                * group["size"]
                * _compute_learning_rate_factor(len(state.losses), progress)
            )
        with self._preconditioner.precondition_step(optimizer, len(state.losses)):
            scaler.step(optimizer)
        scaler.update()

    def _create_forward(self) -> _Forward:
        """Return a function that runs the student, and the teacher if needed."""
        graph, config, trainer, process_group = self.graph, self._config, self._trainer, self._process_group
        teacher = trainer.teacher
        features = tuple(name for term in config.terms for name in term.teacher_features)
        needs_teacher = any(term.needs_teacher for term in config.terms)
        augmentation = teacher.augmentation if config.augments else NO_AUGMENTATION
        size = trainer.compute_batch_size(graph, config)
        sample_count, output_count = len(teacher.samples), len(graph.outputs)
        use_autocast = not is_quantized(graph)  # 16-bit floats are too coarse for fake quantization
        norms = [get_module(node) for node in graph.find_module_nodes(*BATCH_NORMS)]
        # Small datasets overfit early, so augmentation ramps up faster if the teacher's cache makes it free.
        ramp = min(
            _EPOCHS_TO_FULL_CROPS, max(1, sample_count / _SMALL_DATASET_SIZE) if teacher.caches_last_map else math.inf
        )

        def forward(indices: Sequence[int], batch_index: int, progress: float) -> Step:
            # The default generator also seeds user-defined transforms.
            generator = torch.default_generator.manual_seed(hash((config.seed, batch_index, process_group.rank)))
            for norm in norms:  # pruning invalidates the running statistics, so restart their average
                norm.momentum = max(BATCHNORM_MOMENTUM, 1 / (batch_index + 1))
            # Augmentation helps once samples repeat, and decays so that training ends at the true object scale.
            epochs = batch_index * size * process_group.size / sample_count
            strength = min(1.0, 0.2 + epochs / ramp) * (1 - 0.85 * progress)
            augmentation_params = (
                None if augmentation is NO_AUGMENTATION else augmentation.sample_params(size, generator, strength)
            )
            batch = (
                teacher.compute_targets(indices, augmentation_params, graph, features)
                if needs_teacher
                else teacher.load_batch(indices, augmentation_params, graph)
            )
            with trainer.device_config.autocast(use_autocast), FastDepthwise():
                values = self._run_student(*batch.inputs)
            tapped = dict(zip(self._taps, values[output_count:], strict=True))
            return Step(trainer.task, batch, values[:output_count], tapped, progress)

        return forward

    def _log_epoch(self, steps: int) -> None:
        state = self._state
        if steps and self._process_group.is_leader:
            losses = {name: total / steps for name, total in state.epoch_loss_sums.items()}
            extras = {key: value for term in self._config.terms for key, value in term.after_epoch().items()}
            state.log.append({"stage": self._config.description, "step": len(state.losses), "losses": losses} | extras)
        state.epoch_loss_sums.clear()


def compute_base_learning_rate(config: TrainingConfig, state: TrainingState) -> float:
    return config.rate / 10 ** len(state.failures)


def _find_dead_filters(graph: Graph) -> list[tuple[Tensor, Tensor]]:
    """Return (weight, filter mask) pairs for filters with near-zero norm.

    Their gradients must be masked: one Adam step would make them nonzero, and BatchNorm would amplify the change.
    """
    dead_filters: list[tuple[Tensor, Tensor]] = []
    for weight in (parameter for parameter in graph.module.parameters() if parameter.dim() > 1):
        norms = weight.detach().flatten(1).norm(dim=1)
        if (rows := norms < _DEAD_FILTER_NORM_RATIO * norms.mean()).any():
            dead_filters.append((weight, rows))
    return dead_filters


def _compute_learning_rate_factor(step: int, progress: float) -> float:
    """Return the learning rate multiplier: linear warm-up, a plateau, then linear decay to zero."""
    return min(1.0, (step + 1) / _WARM_UP_STEPS) * min(1.0, (1 - progress) / 0.8)


def _create_optimizer(parameters: Sequence[Tensor], uses_soap: bool) -> torch.optim.Optimizer:
    """Create Adam with parameters grouped by weight RMS, which scales each group's learning rate.

    Weights that precede a BatchNorm, or were folded with one, can have any scale.
    """
    by_size = defaultdict(list)
    for parameter in parameters:
        size = float(parameter.detach().square().mean().sqrt()) / _REFERENCE_WEIGHT_RMS if parameter.dim() > 1 else 1.0
        by_size[2 ** (round(2 * math.log2(min(max(size, 0.05), 4.0))) / 2)].append(parameter)
    groups = [{"params": members, "size": size} for size, members in by_size.items()]
    return torch.optim.Adam(groups, betas=(0.85 if uses_soap else 0.9, 0.99), fused=True)


@torch.no_grad()
def _compute_monitored_loss(step: Step, total: Tensor) -> Tensor:
    """Return the distillation loss, which is comparable across architectures, or `total` without a teacher."""
    return step.task.compute_soft_loss(step.outputs, step.lesson.outputs, 4.0) if step.lesson.outputs else total
