"""The worker's loop: claim, step, commit. Redis works on each commit during the next step."""

from __future__ import annotations

import math
import time

import structlog

from tailrace.protocol.claims import Demand, Room
from tailrace.protocol.consumer import Consumer
from tailrace.protocol.jobs import Priority
from tailrace.worker.engine.engine import Engine
from tailrace.worker.run import Run
from tailrace.worker.served import ServedModel
from tailrace.worker.watchdog import Watchdog

_POLL = 0.1  # Seconds between claims that no news prompts: another worker's job may be free by now.
_STARVATION = 5.0  # Seconds after which a job that does not fit may be taken all the same.
_LONG_STEP = 0.1  # Seconds. Waiting for Redis is then cheaper than a step for a cancelled job.

log = structlog.get_logger()


class Worker:
    def __init__(self, queue: Consumer, engine: Engine, model: ServedModel) -> None:
        self.queue = queue
        self.engine = engine
        self.watchdog = Watchdog(engine)
        self.runs: list[Run] = []
        self.deadline = math.inf  # When a draining worker hands over what it has not finished.
        self._model = model
        self._next_poll = 0.0

    @property
    def draining(self) -> bool:
        return self.deadline < math.inf

    @property
    def open_to_jobs(self) -> bool:
        return not self.draining and not any(run.claim.must_run_alone for run in self.runs)

    def run(self) -> None:
        """If this raises, a job may be the cause. So none is handed over: that counts no death."""
        while not self.draining or (self.runs and time.monotonic() < self.deadline):
            self._claim()
            for run in self.runs:
                run.poll()
            with self.watchdog:
                self.engine.step()
            self._settle()
            self._commit()
        self._hand_over()

    def drain(self, grace_period: float) -> None:
        """Safe in a signal handler. A second call ends the grace period."""
        self.deadline = time.monotonic() + (0 if self.draining else grace_period)

    def _claim(self) -> None:
        if not self.runs:
            self.queue.prepared.wait(_POLL)
        is_due = self.queue.prepared.is_set() or time.monotonic() >= self._next_poll
        if not is_due or not self.open_to_jobs:
            return
        self.queue.prepared.clear()
        self._next_poll = time.monotonic() + _POLL
        for claim in self.queue.claim([self._room(priority) for priority in Priority]):
            if claim.must_run_alone:
                log.warning("running a job alone: workers died under it", request_id=claim.job_id)
                self._hand_over()
            try:
                run = Run(claim, self._model, self.engine)
            except Exception:
                log.exception(
                    "cannot continue a job; leaving it to others", request_id=claim.job_id
                )
                self.queue.release([claim], for_good=True)
                continue
            log.info("job resumed" if run.resumed else "job started", request_id=claim.job_id)
            run.start()
            self.runs.append(run)

    def _room(self, priority: Priority) -> Room:
        slots, tokens = self.engine.scheduler.free_capacity(priority)
        slots -= sum(run.waiting for run in self.runs)
        tokens -= sum(Demand.of(run.job).tokens for run in self.runs if run.waiting)
        held = {run.job.priority for run in self.runs}
        overdue = None
        if priority not in held:
            # A job that outranks all that is here goes first, so it fits however large it is.
            overdue = _STARVATION if any(other < priority for other in held) else 0.0
        elif slots > 0 and tokens > 0:
            # Nothing passes a job in the queue, so a large one would idle every worker's room.
            overdue = _STARVATION
        return Room(slots, tokens, overdue)

    def _commit(self) -> None:
        for run in self.runs:
            run.record()
        self.queue.start_commit([run.claim for run in self.runs])
        # A job that has ended makes room for the next claim, and there may be no next step.
        if any(run.claim.complete for run in self.runs) or self.watchdog.last_step > _LONG_STEP:
            self._settle()

    def _settle(self) -> None:
        self.queue.settle()
        for run in [run for run in self.runs if run.claim.complete or run.claim.lost]:
            outcome = "job ended" if run.claim.complete else "job cancelled or moved"
            log.info(outcome, request_id=run.claim.job_id)
            run.stop()
            self.runs.remove(run)
            self._next_poll = 0.0

    def _hand_over(self) -> None:
        self._settle()  # A release that overtook the last commit would fence it out.
        for run in self.runs:
            log.info("job handed over", request_id=run.claim.job_id)
            run.stop()
        self.queue.release(run.claim for run in self.runs)
        self.runs = []
