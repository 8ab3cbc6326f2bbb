"""The worker's loop: claim, step, commit. Redis works on each commit during the next step."""

from __future__ import annotations

import math
import time

import structlog

from tailrace.protocol.claims import Capacity, Claim, Demand
from tailrace.protocol.consumer import Consumer
from tailrace.protocol.jobs import Priority
from tailrace.protocol.totals.gaps import InterTokenLatency
from tailrace.worker.engine.engine import Engine
from tailrace.worker.run import RunningJob
from tailrace.worker.served import ServedModel
from tailrace.worker.watchdog import Watchdog

_POLL = 0.1  # Seconds between claims while jobs wait: another worker's may be free by now.
_SLOW_POLL = 0.5  # The same while none does, in case news gets lost.
_STARVATION = 5.0  # Seconds after which a job that does not fit may be taken all the same.
_LONG_STEP = 0.1  # Seconds. Waiting for Redis is then cheaper than a step for a cancelled job.

log = structlog.get_logger()


class WorkerLoop:
    def __init__(
        self,
        queue: Consumer,
        engine: Engine,
        model: ServedModel,
        stream_interval: float = 0.0,
        log_prompts: bool = False,
    ) -> None:
        self.queue = queue
        self.engine = engine
        self.watchdog = Watchdog(engine)
        self.runs: list[RunningJob] = []
        self.deadline = math.inf  # When a draining worker hands over what it has not finished.
        self._model = model
        self._gaps = InterTokenLatency()
        self._stream_interval = stream_interval
        self._log_prompts = log_prompts
        self._next_poll = 0.0
        self._last_commit = 0.0
        self._holds_back = False  # Some records wait for the next commit.

    @property
    def draining(self) -> bool:
        return self.deadline < math.inf

    @property
    def open_to_jobs(self) -> bool:
        return not self.draining and not any(run.claim.must_run_alone for run in self.runs)

    def counters(self) -> dict[str, int]:
        """What no job's log shows, since this worker's start. Called from another thread."""
        preemptions = {"preemptions": self.engine.scheduler.preemptions}
        return self.engine.counters() | preemptions | self._gaps.fields()

    def run(self) -> None:
        """If this raises, a job may be the cause. So none is handed over: that counts no death."""
        while not self.draining or (self.runs and time.monotonic() < self.deadline):
            self._claim()
            for run in self.runs:
                run.poll()
            with self.watchdog:
                self.engine.step()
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
        claims = self.queue.claim([self._room(priority) for priority in Priority])
        self._next_poll = time.monotonic() + (_POLL if self.queue.jobs_wait else _SLOW_POLL)
        for claim in claims:
            self._start(claim)
        if claims and self._holds_back:
            self._commit()  # Or those records would wait for a prefill.

    def _start(self, claim: Claim) -> None:
        if claim.must_run_alone:
            log.warning("running a job alone: workers died under it", **claim.log_fields)
            self._hand_over()
        try:
            run = RunningJob(claim, self._model, self.engine, self._gaps)
        except Exception:
            log.exception("cannot continue a job; leaving it to others", **claim.log_fields)
            self.queue.release([claim], for_good=True)
            return
        log.info("job resumed" if run.resumed else "job started", **claim.log_fields)
        run.start()
        self.runs.append(run)

    def _room(self, priority: Priority) -> Capacity:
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
        return Capacity(slots, tokens, overdue)

    def _commit(self) -> None:
        """Reads the reply to the commit before, and leaves this one's for after the next step."""
        self._settle()
        for run in self.runs:
            run.record()
        claims = [run.claim for run in self.runs]
        now, step = time.monotonic(), self.watchdog.last_step
        # Each commit wakes Redis and a gateway, at a cost that short steps had better share.
        has_time = now + step < self._last_commit + self._stream_interval
        self._holds_back = has_time and not any(claim.is_awaited for claim in claims)
        if self._holds_back:
            return
        self._last_commit = now
        self.queue.start_commit(claims)
        # A job that has ended makes room for the next claim, and there may be no next step.
        if step > _LONG_STEP or any(claim.complete for claim in claims):
            self._settle()

    def _settle(self) -> None:
        self.queue.settle()
        for run in [run for run in self.runs if run.claim.complete or run.claim.lost]:
            outcome = "job ended" if run.claim.complete else "job cancelled or moved"
            texts = run.texts() if self._log_prompts else {}
            log.info(outcome, **run.summary(), **texts)
            run.stop()
            self.runs.remove(run)
            self._next_poll = 0.0

    def _hand_over(self) -> None:
        self._settle()  # A release that overtook the last commit would fence it out.
        self.queue.commit([run.claim for run in self.runs] if self._holds_back else [])
        for run in self.runs:
            log.info("job handed over", **run.summary())
            run.stop()
        self.queue.release(run.claim for run in self.runs)
        self.runs = []
