"""Runs one rank's share of a step, and decides whether the group can survive its failure.

If every rank raises at the same point, as for a request that is bad in itself, no rank is left in a
collective, and the engine recovers as it does on one device. After any other failure the group
exits. That counts as a death for each of its jobs, so a job that causes it becomes a dead letter.

Rank 0 does not wait to hear that a step went well. Its next logits need every rank's share of all
the work before them, so it never gets to use what follows another rank's failure.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.ranks import Ranks
from tailrace.protocol.errors import SetupError
from tailrace.worker.distributed.liveness import RankProgress, cause_of
from tailrace.worker.models.interface import Capacity, LanguageModel
from tailrace.worker.models.offload.interface import DiskCache, Transfers
from tailrace.worker.utils.devices import is_out_of_memory


class RanksDiverged(Exception):
    """A failure after which the ranks cannot tell which of their collectives belong together."""


@dataclass(frozen=True)
class TrackedRanks(Ranks):
    """`Ranks` that count each collective in `progress` as they enter it."""

    progress: RankProgress = field(kw_only=True, compare=False)

    def sum(self, x: Tensor) -> None:
        self._enter(super().sum, x)

    def gather(self, x: Tensor, *others: Tensor) -> None:
        self._enter(super().gather, x, *others)

    def broadcast(self, x: Tensor) -> None:
        self._enter(super().broadcast, x)

    def _enter(self, collective: Callable[..., None], *tensors: Tensor) -> None:
        self.progress.mark()
        try:
            collective(*tensors)
        except Exception as error:  # Nobody knows how much of it the others have seen.
            raise RanksDiverged(f"a collective failed ({error})") from error


class RankExecutor:
    """One rank's `Executor`. After any error but `RanksDiverged`, it can run the next step."""

    def __init__(
        self,
        model: LanguageModel,
        ranks: TrackedRanks,
        device: torch.device,
        capacity: Capacity,
        max_spans: int,
    ) -> None:
        self._model = model
        self._ranks = ranks
        self._progress = ranks.progress
        self._device = device
        try:
            self._execute = model.executor(capacity, max_spans)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise SetupError(
                f"{device} has no memory for the KV cache and a step of {max_spans} sequences; "
                "lower --max-sequences or --kv-cache-size"
            ) from error

    def __call__(self, batch: ForwardBatch) -> Tensor:
        self._progress.next_stage()
        try:
            if batch.embeddings is not None:
                batch.embeddings = self._from_rank_0(batch.embeddings)
            if batch.pending and batch.sampled is not None:
                batch.sampled = self._from_rank_0(batch.sampled)
            logits = self._execute(batch)
        except Exception as error:
            if isinstance(error, RanksDiverged) or self._progress.all_fail_here():
                raise
            remedy = "; lower --max-step-tokens, --max-sequences or --kv-cache-size"
            cause = cause_of(error) + (remedy if is_out_of_memory(error) else "")
            raise RanksDiverged(f"a step failed on this rank and not on all: {cause}") from error
        self._progress.next_stage()
        return logits

    def transfers(self, host: Capacity, disk: DiskCache | None) -> Transfers | None:
        return self._model.transfers(self._execute, host, disk)

    def _from_rank_0(self, x: Tensor) -> Tensor:
        x = x.to(self._device).contiguous()
        self._ranks.broadcast(x)
        return x
