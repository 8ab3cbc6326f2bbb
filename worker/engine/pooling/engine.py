"""Steps for models that embed or score: add jobs at any time, and step.

An encoder sees all of an input at once, so its step is whole inputs, packed end to end. A causal
decoder's inputs are sequences of the usual scheduler, which chunks them and finds cached prefixes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import numpy as np
import structlog
from torch import Tensor

from tailrace.kernels.interface.backend import Backend
from tailrace.kernels.interface.sampling import Logprobs
from tailrace.protocol.jobs import Priority, counted_tokens
from tailrace.worker.engine.cache.stats import TierStats
from tailrace.worker.engine.engine import EngineStats
from tailrace.worker.engine.pooling.inputs import Input, InputQueue, InputSet
from tailrace.worker.engine.recovery import Recovery
from tailrace.worker.engine.runner import ModelRunner
from tailrace.worker.engine.scheduler import (
    Batch,
    OomBackoff,
    Party,
    Scheduler,
    StepBudget,
    token_count,
)
from tailrace.worker.engine.sequence import Sequence
from tailrace.worker.models.pooling.head import PoolingHead
from tailrace.worker.models.pooling.interface import Encoded
from tailrace.worker.models.pooling.model import PoolingModel
from tailrace.worker.utils.devices import is_out_of_memory

_BACKLOG_STEPS = 256  # Work beyond so many steps stays in Redis, for any worker to take.
_MOST_INPUTS = 1024  # Of a step, whose results go to a gateway in one message.
_DUMMY = Encoded([0])

log = structlog.get_logger()


class PoolingEngine(ABC):
    """Computes a result for each input of a changing set of jobs.

    It has the face of `Engine`, towards a worker's loop. There a job counts as one sequence.
    """

    implementation = "native"
    batched = True
    has_waited = True

    def __init__(self, backend: Backend, backoff: OomBackoff) -> None:
        self.backend = backend
        self.cache_tokens = _BACKLOG_STEPS * backoff.budget.tokens
        self.step_tokens = 0
        self._backoff = backoff
        self._queue = InputQueue()
        self._jobs: set[InputSet] = set()

    def add(self, job: InputSet) -> None:
        self._jobs.add(job)
        self._queue.add(job)

    def abort(self, job: InputSet) -> None:
        """Its receiver hears no more. Does nothing to a job that has ended."""
        self._jobs.discard(job)
        self._queue.remove(job)

    @abstractmethod
    def step(self) -> None:
        """Raises only if the model itself is broken. Any other fault fails its own job."""

    def flush(self, timeout: float) -> None:  # noqa: B027
        """It has no disk tier to wait for."""

    def tier_stats(self) -> dict[str, TierStats]:
        """It has none: an input is read once, and nothing waits on a long prefix of it."""
        return {}

    @abstractmethod
    def counters(self) -> dict[str, int]:
        """Totals since the engine's start."""

    @property
    def has_sequences(self) -> bool:
        return bool(self._jobs)

    @property
    def budget(self) -> StepBudget:
        return self._backoff.budget

    def free_capacity(self, priority: Priority) -> tuple[int, int]:
        """How many new jobs of this priority could be taken, and how many tokens they may hold."""
        staying = [counted_tokens(job.tokens) for job in self._jobs if job.priority <= priority]
        return max(0, self.budget.sequences - len(staying)), self.cache_tokens - sum(staying)

    def holdings(self) -> tuple[Counter[tuple[str, Priority]], Counter[tuple[str, Priority]]]:
        """How many jobs each owner has at each priority, and how many tokens those hold."""
        slots, tokens = Counter[tuple[str, Priority]](), Counter[tuple[str, Priority]]()
        for job in self._jobs:
            slots[job.owner, job.priority] += 1
            tokens[job.owner, job.priority] += counted_tokens(job.tokens)
        return slots, tokens

    def stats(self) -> EngineStats:
        return EngineStats(len(self._jobs), self.budget.sequences, 0, 0)

    def _deliver(self, done: Input, values: bytes, cached_tokens: int = 0) -> None:
        if (job := done.job) in self._jobs:
            job.tokens -= len(job.inputs.pop(done.place).tokens)
            job.receiver.accept(done.place, values, cached_tokens)
            if not job.inputs:
                self._jobs.remove(job)

    def _fail(self, job: InputSet, error: Exception) -> None:
        if job in self._jobs:
            self.abort(job)
            job.receiver.fail(error)


class EncoderEngine(PoolingEngine):
    """The engine of a model that takes whole inputs, and keeps nothing between steps."""

    def __init__(self, model: PoolingModel, backend: Backend, budget: StepBudget) -> None:
        super().__init__(backend, OomBackoff(budget, "served"))
        self._model = model
        self._oom_count = 0

    def step(self) -> None:
        budget, tokens = self._backoff.begin_step(), 0
        batch: list[Input] = []
        for each in self._queue.turns():
            length = len(each.encoded.tokens)
            if batch and (tokens + length > budget.tokens or len(batch) == _MOST_INPUTS):
                break
            batch.append(each)
            tokens += length
        self.step_tokens = tokens
        self._run(batch)

    def counters(self) -> dict[str, int]:
        return {"out_of_memory": self._oom_count}

    def _run(self, batch: list[Input]) -> None:
        """A batch that fails is halved, until it fits or the input at fault is alone."""
        if not (batch := [each for each in batch if each.job in self._jobs]):
            return
        try:
            results = self._model([e.encoded for e in batch], [e.job.dimensions for e in batch])
        except Exception as error:
            fault = self._note(error, batch)
        else:
            for each, values in zip(batch, map(_stored, results), strict=True):
                if values is None:
                    self._fail(each.job, _not_finite(each))
                else:
                    self._deliver(each, values)
            return
        if half := len(batch) // 2:
            self._run(batch[:half])
            self._run(batch[half:])
        else:
            # If even this raises, the input is not to blame: the worker stops, and its jobs move.
            self._model([_DUMMY], [None])
            self._fail(batch[0].job, fault)

    def _note(self, error: Exception, batch: list[Input]) -> Exception:
        """Returns the error without its frames, which hold on to their tensors."""
        if not is_out_of_memory(error):
            log.error("a step failed", exc_info=error, inputs=len(batch))
        else:
            self._oom_count += 1
            if len(batch) > 1:
                self._backoff.shrink(sum(len(each.encoded.tokens) for each in batch), 0)
        return error.with_traceback(None)


class DecoderEngine(PoolingEngine):
    """The engine of a causal model, whose head reads the state of an input's last token."""

    def __init__(self, scheduler: Scheduler, runner: ModelRunner, head: PoolingHead) -> None:
        super().__init__(runner.backend, scheduler.backoff)
        self._scheduler = scheduler
        self._runner = runner
        self._head = head
        self._recovery = Recovery(scheduler, runner, self._remove)
        self._inputs: dict[Sequence, Input] = {}  # Those that the scheduler has.

    def abort(self, job: InputSet) -> None:
        super().abort(job)
        for sequence in [s for s, each in self._inputs.items() if each.job is job]:
            self._remove(sequence)

    def step(self) -> None:
        self._feed()
        batch = self._scheduler.schedule()
        self.step_tokens = token_count(batch)
        isolated = [[part] for part in batch if part.sequence.is_isolated]
        for parts in ([part for part in batch if not part.sequence.is_isolated], *isolated):
            running = [part for part in parts if part.sequence.in_engine]
            if running and not self._run(running):
                self._recovery.back_off(running)

    def counters(self) -> dict[str, int]:
        preemptions = self._scheduler.preemptions
        return {"preemptions": preemptions, "out_of_memory": self._recovery.oom_count}

    def stats(self) -> EngineStats:
        cache = self._scheduler.cache
        return super().stats()._replace(pages=cache.size, free_pages=cache.available)

    def _feed(self) -> None:
        """Gives the scheduler enough of each party's inputs to fill a step, and no more."""
        budget = self.budget
        counts, tokens, full = Counter[Party](), Counter[Party](), set[Party]()

        def count(party: Party, lag: int) -> None:
            counts[party] += 1
            tokens[party] += lag
            # Twice over, since a cached prefix may leave little of an input to compute.
            if counts[party] >= budget.sequences or tokens[party] >= 2 * budget.tokens:
                full.add(party)

        for sequence, each in self._inputs.items():
            count(each.job.party, len(sequence.tokens) - sequence.computed)
        for each in self._queue.turns(full):
            job, ids = each.job, each.encoded.tokens
            sequence = Sequence(
                tokens=ids,
                prompt_length=len(ids),
                controller=_PooledController(partial(self._fail, job)),
                priority=max(job.priority, Priority.NORMAL),  # High has had its turn in the queue.
                owner=job.owner,
                salt=job.salt,
            )
            self._inputs[sequence] = each
            self._scheduler.add(sequence)
            count(job.party, len(ids))

    def _run(self, batch: Batch) -> bool:
        """Returns whether there was memory for the batch."""
        ended = [sequence for sequence, _, end in batch if end == len(sequence.tokens)]
        try:
            states = self._runner.forward(batch).logits  # `[ended, width]`
            dimensions = [self._inputs[sequence].job.dimensions for sequence in ended]
            results = self._head(states[: len(ended)], dimensions) if ended else []
        except Exception as error:
            return self._recovery.contain(batch, error)
        self._recovery.pauses = 0
        for sequence, _, end in batch:
            self._scheduler.cache.advance(sequence, end)
        for sequence, values in zip(ended, map(_stored, results), strict=True):
            if (each := self._inputs.get(sequence)) is None:
                continue
            if values is not None:
                self._remove(sequence)
                self._deliver(each, values, sequence.cached or 0)
            elif not self._recovery.retry_unshared(sequence):
                self._fail(each.job, _not_finite(each))
        return True

    def _remove(self, sequence: Sequence) -> None:
        if self._inputs.pop(sequence, None):
            self._scheduler.remove(sequence)


class _PooledController(NamedTuple):
    """The `Controller` of a sequence for which no token is drawn."""

    fail: Callable[[Exception], None]

    def banned(self) -> Collection[int]:
        return ()

    def accept(self, token: int, score: Logprobs | None) -> bool:
        return True


def _stored(result: Tensor) -> bytes | None:
    """As a log holds it, unless it is not finite."""
    values = result.numpy().astype("<f4", copy=False)
    return values.tobytes() if np.isfinite(values).all() else None


def _not_finite(failed: Input) -> FloatingPointError:
    return FloatingPointError(f"the model's result for input {failed.place} is not finite")
