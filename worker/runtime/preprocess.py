"""Takes queued jobs and prepares them, however busy the engine is.

No owner can harm another here. It has two threads at most, and a share of the processor while
another's jobs run. Each job has a budget of time, and its work stops once it is cancelled.
"""

from __future__ import annotations

import threading
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import structlog

from tailrace.protocol.events import Accepted, Failed, Terminal
from tailrace.protocol.queue.claim import Claim
from tailrace.worker.jobs.prepare import prepare
from tailrace.worker.jobs.served import ServedModel
from tailrace.worker.runtime.loop import WorkerLoop
from tailrace.worker.utils.budget import Cancelled, CpuShares, OutOfTime, WorkBudget
from tailrace.worker.utils.memory import trim_heap

_THREADS = 32
_OWN_THREADS = 2  # So that one long prompt holds up no other.
_SHARE = 0.25  # Of a core.
_BURST = 2.0  # Seconds.
_SECONDS = 60.0  # Of processor time for one job. The most pixels that it may have take a third.
_POLL = 0.5  # Seconds.
_TRIM_EVERY = 20.0  # Seconds.

_TOO_SLOW = Failed(
    400,
    "request_too_complex",
    f"The request takes more than {_SECONDS:.0f} s to prepare; send fewer messages or tools.",
)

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
        self._shares = CpuShares(_SHARE, _BURST)
        self._taker = threading.Thread(target=self._run, name="take", daemon=True)
        self._threads = ThreadPoolExecutor(_THREADS, "preprocess")

    def __enter__(self) -> None:
        threading.Thread(target=self._queue.listen, name="subscriber", daemon=True).start()
        self._taker.start()

    def __exit__(self, *exception: object) -> None:
        self._stopped = True
        self._queue.give_up()
        self._queue.queued.set()
        self._taker.join(timeout=2 * _POLL)
        self._queue.release(self._preparing.copy())
        self._threads.shutdown(wait=False)

    def _run(self) -> None:
        while not self._stopped and not self._worker.draining:
            self._queue.queued.clear()
            try:
                if self._take():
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

    def _take(self) -> Future[None] | None:
        """Starts on a job, if there is one whose owner may have a thread."""
        held = Counter(claim.owner for claim in self._preparing.copy())
        # A worker whose engine hangs ends its leases, and each of its jobs counts that as a death.
        if self._worker.watchdog.overrun or held.total() >= _THREADS:
            return None
        most = _OWN_THREADS if held.total() < _THREADS // 2 else 1
        busy = {owner for owner, count in held.items() if count >= most}
        busy.update(filter(self._must_wait, self._shares.owners))
        if (taken := self._queue.take(pass_over=busy)) is None:
            return None
        self._preparing.add(taken[0])
        return self._threads.submit(self._prepare, *taken)

    def _competes(self, owner: str) -> bool:
        """An owner that has the worker to itself may take all that it can, and owes nothing."""
        return any(run.claim.owner != owner for run in self._worker.runs)

    def _charge(self, owner: str, seconds: float) -> None:
        if self._competes(owner):
            self._shares.charge(owner, seconds)

    def _must_wait(self, owner: str) -> bool:
        return self._shares.is_overdrawn(owner) and self._competes(owner)

    def _prepare(self, claim: Claim, stored: bytes) -> None:
        budget = WorkBudget(
            is_cancelled=lambda: claim.lost or self._stopped,
            seconds=_SECONDS,
            charge=partial(self._charge, claim.owner),
            must_wait=partial(self._must_wait, claim.owner),
        )
        with structlog.contextvars.bound_contextvars(**claim.log_fields):
            try:
                with budget:
                    event = prepare(stored, self._model, claim.image_data)
                self._answer(claim, event)
            except Cancelled:
                log.info("job cancelled or moved")
            except OutOfTime:
                self._answer(claim, _TOO_SLOW)
            except BaseException as error:  # A panic in a Rust library is no `Exception`.
                log.exception("preparing a job failed")
                message = f"Preparing the request raised {type(error).__name__}."
                self._answer(claim, Failed(500, "internal_error", message))
            finally:
                if not self._stopped:  # Or it is about to be handed over.
                    self._preparing.discard(claim)
                self._queue.queued.set()

    def _answer(self, claim: Claim, event: Accepted | Terminal) -> None:
        if self._queue.pass_on(claim, event):
            return
        if isinstance(event, Accepted):
            self._queue.offer(claim, event)
        else:
            claim.add([event])
            self._queue.commit([claim])
            error = event.code if isinstance(event, Failed) else None
            log.info("job ended", outcome=claim.usage.outcome, error=error)
