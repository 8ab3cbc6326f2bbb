"""A model whose shares lie with a group's ranks. To the engine it is like any other."""

from __future__ import annotations

import itertools
import weakref
from collections import deque

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import Backend, Executor, ForwardBatch
from tailrace.kernels.interface.packed import Scheme
from tailrace.protocol.errors import SetupError
from tailrace.worker.distributed import messages as orders
from tailrace.worker.distributed.group import RankGroup
from tailrace.worker.distributed.liveness import cause_of
from tailrace.worker.distributed.lockstep import FEWEST_POSITIONS, Lockstep, NotingRanks, OutOfStep
from tailrace.worker.distributed.placement import join, rank_devices, rank_threads
from tailrace.worker.engine.build import Loader
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.interface import Capacity, Footprint, LanguageModel
from tailrace.worker.models.loader import load_model
from tailrace.worker.settings import WorkerSettings


def start_ranks(
    group: RankGroup, settings: WorkerSettings, checkpoint: Checkpoint, backend: Backend
) -> Loader:
    """Returns at once, with what loads the model on every rank."""
    size = settings.tensor_parallel_size
    # A draft model's shapes, which only rank 0 knows, may have ruled out the faster kernels.
    kernels = "reference" if backend.name == "reference" else settings.kernels
    group.start(
        [
            orders.OpenCheckpoint(
                size=size,
                folder=str(checkpoint.folder),
                overrides=settings.hf_overrides,
                fingerprint=checkpoint.fingerprint,
                device=device,
                dtype=str(backend.dtype).removeprefix("torch."),
                kernels=kernels,
                backend=backend.name,
                threads=rank_threads(settings),
                kv_cache_dtype=settings.kv_cache_dtype,
            )
            for device in rank_devices(settings)[1:]
        ]
    )
    ranks = NotingRanks(0, size, progress=group.progress)

    def load(
        checkpoint: Checkpoint,
        backend: Backend,
        max_positions: int,
        expert_cache: int | None,
        quantize: Scheme | None,
    ) -> LanguageModel:
        max_positions = max(max_positions, FEWEST_POSITIONS)
        group.answers()
        group.tell(orders.LoadModel(max_positions, expert_cache, quantize))
        try:
            join(ranks, backend.device, group.folder)
        except RuntimeError as error:
            group.abandon(f"the ranks cannot connect ({error})")
        share = load_model(checkpoint, backend, max_positions, expert_cache, quantize, ranks)
        group.answers()
        return DistributedModel(group, share, ranks, backend.device)

    return load


class DistributedModel:
    def __init__(
        self, group: RankGroup, share: LanguageModel, ranks: NotingRanks, device: torch.device
    ) -> None:
        self._group = group
        self._share = share
        self._ranks = ranks
        self._device = device
        self._numbers = itertools.count()
        # An executor may be collected in any thread, and in the middle of another order.
        self._dropped: deque[int] = deque()

    @property
    def implementation(self) -> str:
        return self._share.implementation

    @property
    def footprint(self) -> Footprint:
        return self._share.footprint

    def counters(self) -> dict[str, int]:
        return self._share.counters()

    def room(self) -> int:
        own = self._share.room()  # First, because it collects garbage, and so may drop an executor.
        self._tell(orders.MeasureMemory())
        theirs = [each.value for each in self._group.answers() if isinstance(each, orders.Ack)]
        sharers = self._ranks.size if self._device.type == "cpu" else 1
        return min(own, *theirs) // sharers

    def executor(self, capacity: Capacity, max_spans: int) -> Executor:
        number = next(self._numbers)
        self._tell(orders.CreateExecutor(number, capacity, max_spans))
        try:
            own = Lockstep(self._share, self._ranks, self._device, capacity, max_spans)
        except Exception as error:  # The others may be inside a collective, so there is no retry.
            self._group.abandon(cause_of(error))
        self._group.answers()

        def execute(step: ForwardBatch) -> Tensor:
            return self._run(number, own, step)

        weakref.finalize(execute, self._dropped.append, number)
        return execute

    def _run(self, number: int, own: Lockstep, step: ForwardBatch) -> Tensor:
        self._tell(orders.RunStep.of(number, step))
        try:
            logits = own(step)
        except OutOfStep as error:
            self._group.abandon(str(error))
        except Exception:
            self._group.answers()
            raise
        for rank, answer in enumerate(self._group.answers(), start=1):
            if isinstance(answer, orders.StepFailed):
                own.finish()
                raise _as_error(rank, answer)
        return logits

    def _tell(self, order: orders.Command) -> None:
        while self._dropped:
            self._group.tell(orders.DropExecutor(self._dropped.popleft()))
        self._group.tell(order)


def _as_error(rank: int, failed: orders.StepFailed) -> Exception:
    """Of the kind that the engine would have seen on one device."""
    kind = SetupError if failed.setup else RuntimeError
    error = (torch.OutOfMemoryError if failed.out_of_memory else kind)(
        f"Rank {rank}: {failed.cause}"
    )
    error.add_note(failed.trace)
    return error
