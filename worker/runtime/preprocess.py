"""Takes queued jobs and prepares them, however busy the engine is."""

from __future__ import annotations

import threading
import time

import structlog

from tailrace.protocol.events import Accepted, Failed, Terminal
from tailrace.protocol.queue.consumer import Claim
from tailrace.worker.jobs.prepare import prepare
from tailrace.worker.jobs.served import ServedModel
from tailrace.worker.runtime.loop import WorkerLoop
from tailrace.worker.utils.memory import trim_heap

_THREADS = 2  # So that one long prompt holds up no other.
_POLL = 0.5  # Seconds.
_TRIM_EVERY = 20.0  # Seconds.

log = structlog.get_logger()


class PreprocessPool:
    """Threads that render, tokenize and validate jobs, and then offer them to all workers."""

    def __init__(self, worker: WorkerLoop, model: ServedModel) -> None:
        self._worker = worker
        self._queue = worker.queue
        self._model = model
        self._stopped = False
        self._trimmed = time.monotonic()
        self._preparing: set[Claim] = set()
        self._threads = [
            threading.Thread(target=self._run, name="preprocess", daemon=True)
            for _ in range(_THREADS)
        ]

    def __enter__(self) -> None:
        threading.Thread(target=self._queue.listen, name="subscriber", daemon=True).start()
        for thread in self._threads:
            thread.start()

    def __exit__(self, *exception: object) -> None:
        self._stopped = True
        self._queue.give_up()
        self._queue.queued.set()
        for thread in self._threads:
            thread.join(timeout=2 * _POLL)
        self._queue.release(self._preparing)

    def _run(self) -> None:
        while not self._stopped and not self._worker.draining:
            self._queue.queued.clear()
            try:
                if self._prepare_one():
                    self._trim()
                    continue
            except Exception:
                log.exception("taking a job failed")
            self._queue.queued.wait(_POLL)

    def _trim(self) -> None:
        """Grammars and sections that come and go leave gaps in the heap, which would add up."""
        if time.monotonic() > self._trimmed + _TRIM_EVERY:
            self._trimmed = time.monotonic()
            trim_heap()

    def _prepare_one(self) -> bool:
        # A worker whose engine hangs ends its leases, and each of its jobs counts that as a death.
        if self._worker.watchdog.overrun or (taken := self._queue.take()) is None:
            return False
        claim, stored = taken
        self._preparing.add(claim)
        with structlog.contextvars.bound_contextvars(**claim.log_fields):
            try:
                self._answer(claim, prepare(stored, self._model, claim.image_data))
            except BaseException as error:  # A panic in a Rust library is no `Exception`.
                log.exception("preparing a job failed")
                message = f"Preparing the request raised {type(error).__name__}."
                self._answer(claim, Failed(500, "internal_error", message))
        self._preparing.discard(claim)
        return True

    def _answer(self, claim: Claim, event: Accepted | Terminal) -> None:
        if isinstance(event, Accepted):
            self._queue.offer(claim, event)
        else:
            claim.add([event])
            self._queue.commit([claim])
            error = event.code if isinstance(event, Failed) else None
            log.info("job ended", outcome=claim.usage.outcome, error=error)
