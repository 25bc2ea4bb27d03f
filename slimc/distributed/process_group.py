"""The process group of a run under torchrun. Rank 0 runs the passes and sends training requests to the others."""

import itertools
import logging
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from slimc.distributed import graph_pickling
from slimc.errors import InputError, PeerError, SlimcError

logger = logging.getLogger(__name__)

_RENDEZVOUS_TIMEOUT = timedelta(minutes=2)
_COLLECTIVE_TIMEOUT = timedelta(days=30)  # rank 0 may search for long; a dead rank closes its connections
_SINGLE_PROCESS_HINT = "To compile in a single process, set SLIMC_DISTRIBUTED=0."
_run_counter = itertools.count()


@dataclass
class ProcessGroup:
    """A single process by default. Control messages use gloo, which blocks without occupying a core or a GPU."""

    rank: int = 0
    size: int = 1
    _control_group: Any = None
    _gradient_group: Any = None
    _can_report_error: bool = True  # the other ranks' next collective is `all_gather_object`

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def all_gather_object(self, message: Any = None) -> list[Any]:
        """Return each rank's `message`. If a failed rank sends a `SlimcError`, every rank raises it."""
        messages = [message] * self.size
        if self.size > 1:
            with self._guard_collective():
                dist.all_gather_object(messages, message, self._control_group)
        for rank, error in enumerate(messages):
            if isinstance(error, SlimcError):
                self._can_report_error = False
                raise type(error)(f"Rank {rank} stopped: {error}")
        return messages

    def broadcast_object(self, payload: Any = None) -> Any:
        """Return rank 0's `payload` on every rank."""
        if self.size == 1:
            return payload
        objects = [graph_pickling.dumps(payload)]
        self.all_gather_object()
        with self._guard_collective():
            dist.broadcast_object_list(objects, 0, self._control_group)
        return payload if self.is_leader else pickle.loads(objects[0])

    def all_reduce_max(self, value: float) -> float:
        """Return the maximum of `value` over all ranks."""
        if self.size == 1:
            return value
        with self._guard_collective():
            dist.all_reduce(
                values := torch.tensor([value], dtype=torch.float64), dist.ReduceOp.MAX, self._control_group
            )
        return values.item()

    def wrap_data_parallel(self, module: nn.Module, device: torch.device) -> nn.Module:
        """Wrap `module` so that it starts from rank 0's weights and buffers and averages gradients over the ranks."""
        if self.size == 1:
            return module
        if self._gradient_group is None:
            if device.type == "cuda" and device.index is not None:
                torch.cuda.set_device(device)
            uses_nccl = device.type == "cuda" and dist.is_nccl_available()  # Windows has only gloo
            self._gradient_group = dist.new_group(backend="nccl" if uses_nccl else "gloo")
        # A loss term may leave its parameters unused on some batches.
        return nn.parallel.DistributedDataParallel(
            module, process_group=self._gradient_group, find_unused_parameters=True
        )

    @contextmanager
    def suspend_error_reporting(self) -> Iterator[None]:
        """Disable error reports during training. A failed rank exits, which aborts the other ranks' collectives."""
        self._can_report_error = False
        yield
        self._can_report_error = True

    @contextmanager
    def _guard_collective(self) -> Iterator[None]:
        could_report_error, self._can_report_error = self._can_report_error, False
        try:
            yield
        except RuntimeError as error:
            raise PeerError("Another rank of this run has exited. See its output for the cause.") from error
        self._can_report_error = could_report_error


@contextmanager
def init_process_group() -> Iterator[ProcessGroup]:
    """Yield the group of all processes that torchrun started, or a single-process group."""
    size = int(os.environ.get("WORLD_SIZE", 1)) if dist.is_available() and dist.is_torchelastic_launched() else 1
    if size == 1 or os.environ.get("SLIMC_DISTRIBUTED") == "0" or (store := _join_rendezvous()) is None:
        yield ProcessGroup()
        return
    rank, owns_default_group = int(os.environ["RANK"]), not dist.is_initialized()
    if owns_default_group:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    process_group = ProcessGroup(rank, size, dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT))
    try:
        yield process_group
    except Exception as error:
        if process_group._can_report_error:
            with suppress(SlimcError):
                process_group.all_gather_object(
                    InputError(str(error)) if isinstance(error, InputError) else PeerError(repr(error))
                )
        raise
    finally:
        for group in filter(None, (process_group._gradient_group, process_group._control_group)):
            dist.destroy_process_group(group)
        process_group._gradient_group = process_group._control_group = (
            None  # dropping the last reference closes the connections
        )
        if owns_default_group:
            dist.destroy_process_group()


def _join_rendezvous() -> dist.Store | None:
    """Return a store shared by this run's ranks, or None on rank 0 if the other ranks do not join in time."""
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"slimc/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_run_counter)}", store)
    store.set(f"joined/{rank}", "")
    try:
        store.wait([f"joined/{other}" for other in range(size)], _RENDEZVOUS_TIMEOUT)
        decision = "distributed"
    except dist.DistStoreError:
        decision = "single-process"
    if store.compare_set("decision", "", decision) == b"distributed":  # the first rank to write decides for all
        return store
    if rank:
        raise InputError(
            f"Not all {size} ranks called slimc within {_RENDEZVOUS_TIMEOUT.seconds} s. {_SINGLE_PROCESS_HINT}"
        )
    logger.debug("Not all %d ranks joined; rank 0 continues as a single process", size)
    return None


def check_same_inputs(process_group: ProcessGroup, input_fingerprint: str) -> None:
    if len(set(process_group.all_gather_object(input_fingerprint))) > 1:
        raise InputError(
            f"The processes have different models, data or devices. Use the same on every rank. {_SINGLE_PROCESS_HINT}"
        )
