"""Runs training with caching, distribution across ranks and retries after divergence."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from slimc.cache.fingerprint import is_slimc_instance
from slimc.cache.journal import Journal
from slimc.distributed.process_group import ProcessGroup
from slimc.evaluation.tasks import Task
from slimc.ir.graph import Graph
from slimc.ir.nodes import get_module, get_shape
from slimc.ir.ops.layers import BATCH_NORMS
from slimc.ir.subgraph import find_input_resize
from slimc.train.loop import (
    BATCHNORM_MOMENTUM,
    Checkpoint,
    DivergenceError,
    TrainingConfig,
    TrainingLoop,
    TrainingResult,
    TrainingState,
    compute_base_learning_rate,
)
from slimc.train.losses import Term
from slimc.train.teacher import Teacher
from slimc.train.teacher_cache_store import TeacherCacheStore
from slimc.utils.device import DeviceConfig
from slimc.utils.progress import Progress
from slimc.utils.torch_state import fork_seeded_rng

logger = logging.getLogger(__name__)

BATCH_ELEMENTS = 2**23
_MAX_RETRIES = 2
_CPU_TRAINING_BYTES = 2**31  # for the copies of the weights, and the float32 values of all nodes in one batch
_WEIGHT_COPY_COUNT = 8  # the original, the teacher, the student, gradients, optimizer state and checkpoints
_BATCH_SIZE_STEP = 4


@dataclass(frozen=True)
class _TrainingRequest:
    """A message from rank 0 that tells the other ranks to join a training run."""

    graph: Graph
    config: TrainingConfig
    checkpoint: Checkpoint | None
    teacher: Graph | None  # None if unchanged since the last request
    teacher_cache_enabled: bool


@dataclass
class Trainer:
    teacher: Teacher
    task: Task
    device_config: DeviceConfig
    progress: Progress
    notes: list[str] = field(default_factory=list)
    log: list[dict[str, Any]] = field(default_factory=list)  # one entry for each full or partial epoch
    steps_per_second: float = 0.0  # of the last run
    training_seconds: float = 0.0  # inside the steps of all runs, including the teacher and the time before a resume
    process_group: ProcessGroup = field(default_factory=ProcessGroup)

    def __post_init__(self) -> None:
        self.journal = Journal(self.progress)
        self._cache_store: TeacherCacheStore | None = None
        self._broadcast_teacher = self.teacher

    def train(self, graph: Graph, config: TrainingConfig) -> TrainingResult:
        """Train a copy of `graph`, resuming from a checkpoint or reusing a finished run if the cache has one."""
        teacher_key = self._get_cache_store().key
        cacheable = config.source and all(map(is_slimc_instance, config.terms))
        key = self.journal.compute_key("train", graph, replace(config, terms=()), teacher_key) if cacheable else None
        checkpoint = self.journal.load_entry(key)
        with self.journal.suspend_recording():
            if checkpoint and "optimizer" not in checkpoint:
                logger.debug("%s: reusing the finished run %s", config.description, key)
                state = TrainingState(**checkpoint["state"])
                student = self._restore_student(graph, config, state, checkpoint["weights"])
                step_seconds = 0.0  # unless the journal has the time: the run may be from another command
            else:
                self.journal.stop_replay(checkpoint["state"]["seconds"] if checkpoint else 0.0)
                if checkpoint:
                    self.progress.log_message(
                        f"{config.description}: resuming from step {len(checkpoint['state']['losses'])}"
                    )
                student, state = self._train_as_leader(graph, config, checkpoint, key)
                weights = student.module.state_dict() if self._should_store_weights(student, state) else None
                self._save_checkpoint(key, {"state": vars(state), "weights": weights})
                step_seconds = state.step_seconds
        self.training_seconds += self.journal.replay_or_compute(key, lambda: step_seconds)
        student.module.zero_grad()
        student.module.cpu().eval().requires_grad_()
        for node in student.find_module_nodes(*BATCH_NORMS):
            get_module(node).momentum = BATCHNORM_MOMENTUM
        self.notes += state.failures
        self.log += state.log
        self.steps_per_second = len(state.losses) / (state.seconds - state.failed_seconds)
        losses = [math.inf] if len(state.failures) > _MAX_RETRIES else state.losses
        return TrainingResult(
            student,
            len(state.losses),
            losses,
            state.initial_losses,
            compute_base_learning_rate(config, state),
            state.pace,
        )

    def _get_cache_store(self) -> TeacherCacheStore:
        if self._cache_store is None or self._cache_store.teacher is not self.teacher:
            self._cache_store = TeacherCacheStore(self.teacher, self.journal, self.device_config.device)
        return self._cache_store

    def run_worker(self, create_terms: Callable[[Any, Graph], Sequence[Term]]) -> Any:
        """On ranks above 0, serve training requests until rank 0 broadcasts any other object, and return it."""
        while isinstance(request := self.process_group.broadcast_object(), _TrainingRequest):
            if request.teacher is not None:
                samples = self.teacher.samples
                self.teacher = Teacher(
                    request.teacher, samples, self.task, self.device_config, request.teacher_cache_enabled
                )
            config = replace(request.config, terms=create_terms(request.config.source[0], request.graph))
            self._train_with_retries(request.graph, config, request.checkpoint, None)
        return request

    def get_process_group(self, config: TrainingConfig) -> ProcessGroup:
        return self.process_group if config.source else ProcessGroup()

    def compute_batch_size(self, graph: Graph, config: TrainingConfig) -> int:
        """Return the per-rank batch size."""
        elements = sum(math.prod(get_shape(find_input_resize(graph) or node)) for node in graph.inputs)
        samples = len(self.teacher.samples) // self.get_process_group(config).size
        if self.device_config.device.type == "cpu":
            nodes = [node for node in graph.nodes[:-1] if node.op != "get_attr"]
            weight_bytes = min(_CPU_TRAINING_BYTES // 2, _WEIGHT_COPY_COUNT * 4 * graph.parameter_count)
            limit = (_CPU_TRAINING_BYTES - weight_bytes) // (4 * sum(math.prod(get_shape(node)) for node in nodes))
            samples = min(samples, max(_BATCH_SIZE_STEP, limit - limit % _BATCH_SIZE_STEP))
        return max(2, min(config.batch_size, samples, BATCH_ELEMENTS // elements))

    def count_epoch_steps(self, graph: Graph, config: TrainingConfig) -> int:
        return max(
            1,
            len(self.teacher.samples) // (self.compute_batch_size(graph, config) * self.get_process_group(config).size),
        )

    def _should_store_weights(self, student: Graph, state: TrainingState) -> bool:
        repeatable = self.device_config.device.type == "cpu" and not state.failures
        return not repeatable or self.journal.should_store(4 * student.parameter_count, state.seconds)

    def _restore_student(
        self, graph: Graph, config: TrainingConfig, state: TrainingState, weights: Checkpoint | None
    ) -> Graph:
        if weights is None:
            self._should_store_weights(graph, state)  # counts the replay toward the journal's limit on recomputation
            logger.debug("%s: no cached weights, replaying %d steps", config.description, len(state.losses))
            replay = replace(config, steps=len(state.losses), seconds=None, pace=state.pace)
            return self._train_as_leader(graph, replay, None, None)[0]
        self.device_config.move_module((student := graph.copy()).module).load_state_dict(weights)
        return student

    def _train_as_leader(
        self, graph: Graph, config: TrainingConfig, checkpoint: Checkpoint | None, key: str | None
    ) -> tuple[Graph, TrainingState]:
        if self.get_process_group(config).size > 1:
            teacher = None if self.teacher is self._broadcast_teacher else self.teacher.graph.copy()
            if teacher is not None:
                teacher.module.cpu()
            self.process_group.broadcast_object(
                _TrainingRequest(graph, replace(config, terms=()), checkpoint, teacher, self.teacher.cache_enabled)
            )
            self._broadcast_teacher = self.teacher
        return self._train_with_retries(graph, config, checkpoint, key)

    def _train_with_retries(
        self, graph: Graph, config: TrainingConfig, checkpoint: Checkpoint | None, key: str | None
    ) -> tuple[Graph, TrainingState]:
        """Train, restarting at a lower learning rate after each `DivergenceError`.

        After `_MAX_RETRIES` failed retries, the student is returned untrained.
        """
        state = TrainingState(**checkpoint["state"]) if checkpoint else TrainingState()
        start_time = time.monotonic() - state.seconds
        with (
            self.get_process_group(config).suspend_error_reporting(),
            fork_seeded_rng(config.seed),
            self.progress.open_bar(config.description) as update_progress,
        ):
            while True:
                attempt = replace(config, steps=0, pace=None) if len(state.failures) > _MAX_RETRIES else config
                loop = TrainingLoop(self, graph.copy(), attempt, state, checkpoint)
                try:
                    for progress in loop.run_steps(start_time):
                        update_progress(progress)
                        if self.journal.is_checkpoint_due:
                            self._save_checkpoint(key, loop.create_checkpoint())
                    return loop.graph, state
                except DivergenceError as error:
                    rate = compute_base_learning_rate(config, state)
                    note = f"{error} in {config.description} at rate {rate:g}, so it was undone."
                    logger.debug(
                        "Attempt %d failed after %d steps: %s", len(state.failures) + 1, len(state.losses), note
                    )
                    elapsed, checkpoint = time.monotonic() - start_time, None
                    state = TrainingState(
                        [*state.failures, note], state.log, elapsed, elapsed, step_seconds=state.step_seconds
                    )

    def _save_checkpoint(self, key: str | None, checkpoint: Checkpoint) -> None:
        self.journal.store_entry(key, checkpoint)
        if self._cache_store is not None:
            self._cache_store.save_new_entries()
