"""What the engine does when a step fails. A healthy step never comes here."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakKeyDictionary, WeakSet

import structlog
import torch

from tailrace.kernels.interface.state import NOWHERE, SequenceMetadata
from tailrace.protocol.errors import SetupError
from tailrace.worker.engine.runner import ModelRunner
from tailrace.worker.engine.scheduler import Batch, Scheduler, token_count
from tailrace.worker.engine.sequence import Sequence
from tailrace.worker.utils.devices import is_out_of_memory

T = TypeVar("T")

_MAX_ATTEMPTS = 4  # For a token or an image that runs out of memory by itself.
# While not even a dummy step fits. If that lasts, the jobs are better off with another worker.
_PAUSE, _MAX_PAUSES = 0.25, 240

log = structlog.get_logger()


class Recovery:
    """Keeps a fault with the request that caused it.

    A failed step may have overwritten state, so its sequences restart from the prefix cache: in
    smaller steps if it ran out of memory, and otherwise one at a time, to find the one at fault.
    """

    def __init__(
        self, scheduler: Scheduler, runner: ModelRunner, abort: Callable[[Sequence], None]
    ) -> None:
        self.oom_count = 0
        self.pauses = 0  # Since the last step that succeeded.
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._runner = runner
        self._abort = abort
        self._unshared = WeakSet[Sequence]()
        self._attempts: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()

    def contain(self, batch: Batch, error: Exception) -> bool:
        """Deals with a step that raised. If memory ran out, returns false: call `back_off`."""
        if is_out_of_memory(error):
            return False
        sequence = batch[0].sequence
        if not sequence.is_isolated:
            log.error("a step failed; running its sequences one by one", exc_info=error)
            for sequence, _, end in batch:
                self.isolate(sequence, end - len(sequence.draft))
            return True
        if isinstance(error, SetupError):
            raise error  # The worker's own files are at fault, and another worker's may be sound.
        # If even this raises, as after a CUDA fault, the sequence is not to blame: the worker
        # stops, and its jobs move on.
        if not self._dummy_step_fits(sequence):
            return False
        self._cache.evict(sequence)  # Its state may be the cause.
        self._fail(sequence, error)
        return True

    def contain_late(self, batch: Batch, error: Exception) -> None:
        """Deals with a step whose fault showed only after the next was built on it."""
        log.error("a step failed; running its sequences one by one", exc_info=error)
        for sequence, _, end in batch:
            self._cache.evict(sequence)
            self.isolate(sequence, end)
        for sequence in list(self._cache.running):  # They may share what that step wrote.
            self._cache.release(sequence)

    def retry_unshared(self, sequence: Sequence) -> bool:
        """After logits that gave no token. Returns false if the sequence itself is the cause.

        Attention lets a token's NaN into the earlier pages of its step, which others may have
        taken from the cache by now. So a sequence gets one more try, on pages of its own.
        """
        self._cache.evict(sequence)
        if sequence in self._unshared:
            return False
        self._unshared.add(sequence)
        self._cache.remove(sequence)
        sequence.unshare()
        self._cache.add(sequence)
        return True

    def isolate(self, sequence: Sequence, end: int) -> None:
        """Restart a sequence from the cache, and run it alone and with no draft up to `end`."""
        self._cache.release(sequence)
        sequence.isolate_until = end

    def back_off(self, batch: Batch) -> None:
        """Restart the sequences of a batch that ran out of memory, in smaller steps."""
        tokens, budget = token_count(batch), self._scheduler.budget.tokens
        self._shrink(tokens, len(batch))
        for sequence, start, end in batch:
            if sequence.media is not None and end - start > budget:  # No budget will shorten it.
                self._count_attempt(sequence, "an image")
        if tokens == 1 and self._dummy_step_fits(batch[0].sequence):
            self._count_attempt(batch[0].sequence, "a single token")
        elif tokens == 1:
            self.pauses += 1
            time.sleep(_PAUSE)
        for sequence, _, _ in batch:
            self._cache.release(sequence)

    def handle_image_errors(self) -> None:
        for sequence, error in self._scheduler.image_errors.items():
            if is_out_of_memory(error):
                self._shrink(self._scheduler.budget.tokens, 0)  # Fewer sequences, fewer images.
                self._count_attempt(sequence, "an image")
            else:
                self._fail(sequence, error)
        self._scheduler.image_errors.clear()

    def _dummy_step_fits(self, sequence: Sequence) -> bool:
        """Overwrites the sequence's last pages. Nobody shares those, as they are not computed."""
        pages = sequence.pages[-1:], sequence.window_pages[-1:]
        span = SequenceMetadata(0, 1, *pages, NOWHERE, sequence.target)
        self._cache.before_forward([(sequence, 0, sys.maxsize)])
        try:
            self._runner.dummy_step(span)
        except Exception as error:
            if not is_out_of_memory(error) or self.pauses >= _MAX_PAUSES:
                raise
            return False
        return True

    def _shrink(self, tokens: int, sequences: int) -> None:
        self.oom_count += 1
        self._scheduler.backoff.shrink(tokens, sequences)
        torch.cuda.empty_cache()  # cuBLAS and the driver cannot use what torch keeps in reserve.

    def _count_attempt(self, sequence: Sequence, what: str) -> None:
        self._attempts[sequence] = self._attempts.get(sequence, 0) + 1
        if self._attempts[sequence] == _MAX_ATTEMPTS:
            self._fail(sequence, MemoryError(f"no memory for {what}; lower --kv-cache-size"))
            self._scheduler.backoff.reset()  # The size of the steps was not the cause.

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        self._abort(sequence)
        sequence.controller.fail(error)


def unless_out_of_memory(work: Callable[[], T]) -> T | None:
    """The error is dropped, since its frames hold on to their tensors."""
    try:
        return work()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return None
