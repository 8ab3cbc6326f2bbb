"""Keeps a rank in step with the others, even through a step that raises.

A rank that just left such a step would leave the others waiting in a collective, and then meet
them there with the next step's data. So it makes the step's remaining collectives with zeros. The
logits are then worthless, which rank 0 learns before it uses them.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import NOWHERE, ForwardBatch, SequenceMetadata
from tailrace.kernels.interface.ranks import Ranks
from tailrace.protocol.errors import SetupError
from tailrace.worker.distributed.liveness import RankProgress
from tailrace.worker.models.interface import Capacity, LanguageModel
from tailrace.worker.utils.devices import is_out_of_memory

# It has more tokens than rows, which shows what each collective's first axis counts.
_REHEARSAL = ForwardBatch([0, 0], [SequenceMetadata(0, 2, [0], [0], NOWHERE, 0)], [1])
FEWEST_POSITIONS = len(_REHEARSAL.tokens)


class OutOfStep(Exception):
    """The ranks can no longer tell which of their collectives belong together."""


class _Collective(NamedTuple):
    call: Callable[..., None]
    tensors: int
    shape: torch.Size  # Of each.
    dtype: torch.dtype


@dataclass(frozen=True)
class NotingRanks(Ranks):
    progress: RankProgress = field(kw_only=True, compare=False)
    made: list[_Collective] = field(default_factory=list, compare=False)

    def sum(self, x: Tensor) -> None:
        self._make(Ranks.sum, x)

    def gather(self, x: Tensor, *others: Tensor) -> None:
        self._make(Ranks.gather, x, *others)

    def _make(self, call: Callable[..., None], x: Tensor, *others: Tensor) -> None:
        self.progress.mark()
        try:
            call(self, x, *others)
        except Exception as error:  # Nobody knows how much of it the others have seen.
            raise OutOfStep(f"a collective failed ({error})") from error
        if x.numel():
            self.made.append(_Collective(call, 1 + len(others), x.shape, x.dtype))


class Lockstep:
    """An `Executor`. After any error but `OutOfStep`, it is ready for the next step."""

    def __init__(
        self,
        model: LanguageModel,
        ranks: NotingRanks,
        device: torch.device,
        capacity: Capacity,
        max_spans: int,
    ) -> None:
        self._ranks = ranks
        self._device = device
        try:
            self._execute = model.executor(capacity, max_spans)
            ranks.made.clear()
            with torch.no_grad():
                self._execute(_REHEARSAL)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise SetupError(
                f"{device} has no memory for the KV cache and a step of {max_spans} sequences; "
                "lower --max-sequences or --kv-cache-size"
            ) from error
        self._collectives = list(ranks.made)

    def __call__(self, step: ForwardBatch) -> Tensor:
        self._ranks.made.clear()
        self._ranks.progress.next_stage()
        try:
            if step.embeddings is not None:
                step = replace(step, embeddings=step.embeddings.to(self._device))
            return self._execute(step)
        except OutOfStep:
            raise
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They hold the step's activations.
            torch.cuda.empty_cache()
            try:
                self._catch_up(step)
                self.finish()
            except Exception as second:
                raise OutOfStep(f"a step failed ({error}), and so did its end ({second})") from None
            raise
        finally:
            self._ranks.progress.next_stage()

    def finish(self) -> None:
        """Returns once the device has made every collective, and so has met every other rank's."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _catch_up(self, step: ForwardBatch) -> None:
        made = len(self._ranks.made)
        if self._device.type == "cuda" and not made and len(step.tokens) == len(step.spans):
            # A CUDA graph makes all of its collectives or none, unseen and with padded shapes. If
            # the ranks differ in that, `finish` hangs on one of them, and the watchdog sees it.
            return
        sizes = {len(_REHEARSAL.tokens): len(step.tokens), len(_REHEARSAL.rows): len(step.rows)}
        due = [each for each in self._collectives if sizes[each.shape[0]]]
        for call, tensors, (rehearsed, *rest), dtype in due[made:]:
            zeros = torch.zeros(sizes[rehearsed], *rest, dtype=dtype, device=self._device)
            call(self._ranks, *[zeros] * tensors)  # What is received is of no use, so they share.
