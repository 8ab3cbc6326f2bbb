"""The worker's loop, and the watchdog and heartbeat that keep its leases while it makes progress.

The loop claims, steps and commits. Redis works on each commit during the next step, and another
thread makes the claims. While a GPU has work, the loop waits for neither.
"""

from __future__ import annotations

import math
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Self

import structlog

from tailrace.protocol.events import Failed
from tailrace.protocol.jobs import Priority
from tailrace.protocol.metrics.recording import InterTokenLatency
from tailrace.protocol.queue.cell import TICK
from tailrace.protocol.queue.claim import Claim
from tailrace.protocol.queue.cluster_consumer import WorkerQueue
from tailrace.protocol.queue.consumer import Demand, FreeCapacity, Occupancy
from tailrace.protocol.reports import WorkerReport
from tailrace.version import version
from tailrace.worker.distributed.group import RankGroup
from tailrace.worker.engine.engine import Engine
from tailrace.worker.engine.pooling.engine import PoolingEngine
from tailrace.worker.jobs.adapters import AdapterChanged
from tailrace.worker.jobs.pooling import PoolingJob
from tailrace.worker.jobs.running import RunningJob
from tailrace.worker.jobs.served import ServedModel
from tailrace.worker.runtime.tiers import tier_counters, tier_offer, tier_reports
from tailrace.worker.settings import WorkerSettings

_POLL = 0.1  # Seconds between claims while jobs wait: another worker's may be free by now.
_FLUSH = 1.0  # Seconds that a worker which stops gives to its disk tier.
_SLOW_POLL = 0.5  # The same while none does, in case a notification gets lost.
_STARVATION = 5.0  # Seconds after which a job that does not fit may be taken all the same.
_OUTAGE = 60.0  # Seconds for which a worker that was needed waits for a Redis that is away.
_LONG_STEP = 0.1  # Seconds. Waiting for Redis is then cheaper than a step for a cancelled job.
_MOST_LAG = 0.1  # Seconds by which steps may run ahead of a commit that Redis has not answered.

_HUNG_FACTOR = 10  # A step hangs once it has taken so many times as long as expected.
_MIN_TIMEOUT = 3.0  # Seconds.
_MAX_FIRST_TIMEOUT = 900.0  # The guess at a first step's pace would allow a long prompt hours.
_STEP_COST = 16  # Reading the weights costs a step about as much as this many tokens.
_DECAY = 0.995  # Of the slowest pace seen, at each step.

_ANNOUNCE_EVERY = 2.0  # Seconds.
_FROZEN_AFTER = 2.0  # Seconds between beats, which mean that the whole process stood still.
_EXIT_WHEN_HUNG_FOR = 120.0

Run = RunningJob | PoolingJob

log = structlog.get_logger()


class WorkerLoop:
    """The main thread of a worker: it claims jobs, steps the engine, and commits their output."""

    def __init__(
        self,
        queue: WorkerQueue,
        engine: Engine | PoolingEngine,
        model: ServedModel,
        stream_interval: float = 0.0,
        log_prompts: bool = False,
    ) -> None:
        self.queue = queue
        self.engine = engine
        self.model = model
        self.watchdog = Watchdog(engine)
        self.runs: list[Run] = []
        self.deadline = math.inf  # When a draining worker hands over what it has not finished.
        self._latency = InterTokenLatency()
        self._stream_interval = stream_interval
        self._log_prompts = log_prompts
        self._claimer = ThreadPoolExecutor(1, "claim")
        self._claiming: Future[list[Run | Claim]] | None = None
        self._loading: list[Run] = []  # Those of `runs` that may not be in the engine yet.
        self._is_cut_short = False  # By a second request to drain.
        self._needed_until = -math.inf
        self._next_poll = 0.0
        self._last_commit = 0.0
        self._holds_back = False  # Some records wait for the next commit.

    @property
    def draining(self) -> bool:
        return self.deadline < math.inf

    @property
    def open_to_jobs(self) -> bool:
        return not self.draining and not self._runs_alone

    @property
    def _runs_alone(self) -> bool:
        return any(run.claim.must_run_alone for run in self.runs)

    def is_needed(self) -> bool:
        """Whether a job would fail if this worker left now. Any thread may ask."""
        if self._is_cut_short:
            return False
        if not self.runs or time.monotonic() >= self._needed_until:
            if (needed := self.queue.is_needed()) is None:
                return time.monotonic() < self._needed_until + _OUTAGE
            if not needed:
                self._needed_until = -math.inf
                return False
            self._needed_until = time.monotonic() + _SLOW_POLL
        return True

    def counters(self) -> dict[str, int]:
        """What no job's log shows, since this worker's start. Called from another thread."""
        engine = self.engine
        return engine.counters() | tier_counters(engine.tier_stats()) | self._latency.fields()

    def run(self) -> None:
        """If this raises, a job may be the cause. None is handed over, so each counts a death."""
        while (
            not self.draining
            or (self.runs and time.monotonic() < self.deadline)
            or self.is_needed()
        ):
            self._claim()
            self._poll_loading()
            with self.watchdog:
                self.engine.step()
            self._commit()
        self._admit()
        self._hand_over()

    def drain(self, grace_period: float) -> None:
        """Safe in a signal handler. A second call ends the grace period, and any time beyond."""
        self._is_cut_short, self.queue.draining = self.draining, True
        self.deadline = time.monotonic() + (0 if self.draining else grace_period)

    @property
    def _is_ahead(self) -> bool:
        """The device is at work on a step, and would run dry if this thread waited."""
        return self.engine.backend.runs_ahead and self.engine.has_sequences

    def _claim(self) -> None:
        """Asks for jobs when it is time to, and admits those that have come."""
        waits = not self.runs
        if self._claiming is None and self._is_time_to_claim():
            self.queue.prepared.clear()
            self._next_poll = time.monotonic() + _SLOW_POLL
            room = [self._capacity(priority) for priority in Priority], self._occupancy()
            self._claiming = self._claimer.submit(self._claim_and_open, *room)
            waits = not self._is_ahead  # On a CPU, missing a step would cost a new job far more.
        if self._claiming and wait([self._claiming], _POLL if waits else 0).done:
            self._admit()

    def _is_time_to_claim(self) -> bool:
        if not self.runs:
            self.queue.prepared.wait(_POLL)
        is_due = self.queue.prepared.is_set() or time.monotonic() >= self._next_poll
        return is_due and not self._runs_alone

    def _claim_and_open(
        self, capacities: list[FreeCapacity], occupancy: Occupancy
    ) -> list[Run | Claim]:
        """Runs on the claimer's thread, and so leaves the engine and `runs` alone.

        A job that workers have died under is not opened while others could die with it.
        """
        claims = self.queue.claim(capacities, occupancy)
        return list(filter(None, (c if c.must_run_alone else self._open(c) for c in claims)))

    def _open(self, claim: Claim) -> Run | None:
        try:
            if isinstance(self.engine, PoolingEngine):
                return PoolingJob(claim, self.model, self.engine)
            return RunningJob(claim, self.model, self.engine, self._latency)
        except Exception as error:
            self._refuse(claim, error)
            return None

    def _refuse(self, claim: Claim, error: Exception) -> None:
        log.error("cannot continue a job; leaving it to others", exc_info=error, **claim.log_fields)
        message = f"No worker could run the request: {type(error).__name__}."
        failure = Failed(500, "generation_failed", message)
        if isinstance(error, AdapterChanged):
            failure = Failed(503, "model_replaced", str(error))
        self.queue.refuse(claim, failure)

    def _contain(self, run: Run, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            run.stop()
            self.runs.remove(run)
            self._refuse(run.claim, error)

    def _admit(self) -> None:
        """Starts the jobs of the claim that is under way, if any."""
        if self._claiming is None:
            return
        jobs, self._claiming = self._claiming.result(), None
        if self.queue.jobs_wait:
            self._next_poll = min(self._next_poll, time.monotonic() + _POLL)
        for job in jobs:
            if run := self._open_alone(job) if isinstance(job, Claim) else job:
                log.info("job resumed" if run.resumed else "job started", **run.claim.log_fields)
                self.runs.append(run)
                self._loading.append(run)
                self._contain(run, run.start)
        if jobs and self._holds_back:
            self._commit()  # Or those records would wait for a prefill.

    def _open_alone(self, claim: Claim) -> Run | None:
        log.warning("running a job alone: workers died under it", **claim.log_fields)
        self._hand_over()
        return self._open(claim)

    def _poll_loading(self) -> None:
        for run in self._loading:
            self._contain(run, run.poll)
        self._loading = [run for run in self._loading if run.waiting]

    def _capacity(self, priority: Priority) -> FreeCapacity:
        # What a high priority displaces depends on its owner, and so is left to `_occupancy`.
        slots, tokens = self.engine.free_capacity(max(priority, Priority.NORMAL))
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
        return FreeCapacity(slots, tokens, overdue)

    def _occupancy(self) -> Occupancy:
        slots, tokens = self.engine.holdings()
        for run in self._loading:
            if run.waiting:
                slots[run.claim.owner, run.job.priority] += run.waiting
                tokens[run.claim.owner, run.job.priority] += Demand.of(run.job).tokens
        holdings = [(*holder, count, tokens[holder]) for holder, count in slots.items()]
        return Occupancy(self.engine.budget.sequences, self.engine.cache_tokens, holdings)

    def _commit(self) -> None:
        """Reads the reply to the commit before, and leaves this one's for after the next step."""
        is_recent = time.monotonic() < self._last_commit + _MOST_LAG
        is_unanswered = self._is_ahead and is_recent and self.queue.is_committing()
        if not is_unanswered:
            self._settle()
        is_awaited = False
        for run in self.runs:
            run.record()
            is_awaited = is_awaited or run.claim.is_awaited
        now, step = time.monotonic(), self.watchdog.last_step
        # Each commit wakes Redis and a gateway, at a cost that short steps had better share.
        has_time = now + step < self._last_commit + self._stream_interval
        self._holds_back = is_unanswered or (has_time and not is_awaited)
        if self._holds_back:
            return
        self._last_commit, claims = now, [run.claim for run in self.runs]
        self.queue.start_commit(claims)
        # A job that has ended makes room for the next claim, and there may be no next step.
        if not self._is_ahead and (step > _LONG_STEP or any(claim.complete for claim in claims)):
            self._settle()

    def _settle(self) -> None:
        if not self.queue.settle():
            return
        for run in [run for run in self.runs if run.claim.is_over]:
            outcome = "job ended" if run.claim.complete else "job cancelled or moved"
            texts = run.texts() if self._log_prompts else {}
            log.info(outcome, **run.summary(), **texts)
            run.stop()
            self.runs.remove(run)
            self._next_poll = 0.0

    def _hand_over(self) -> None:
        self._settle()  # A release that overtook the last commit would fence it out.
        if self._holds_back:
            self.queue.start_commit([run.claim for run in self.runs])
            self._settle()
        for run in self.runs:
            log.info("job handed over", **run.summary())
            run.stop()
        self.engine.flush(_FLUSH)  # So that the next worker finds their state on the disk.
        self.queue.release(run.claim for run in self.runs)
        self.runs = []


class Watchdog:
    """A timer around each step, which tells a hung engine from a slow one by the steps so far."""

    def __init__(self, engine: Engine | PoolingEngine) -> None:
        self.last_step = 0.0  # Seconds.
        self._engine = engine
        self._started: float | None = None
        self._slowest = 1.0  # Seconds per token. Nothing is known before the first step.
        self._measured = False
        self._frozen = 0.0

    def __enter__(self) -> None:
        self._started = self._now()

    def __exit__(self, *exception: object) -> None:
        started, self._started = self._started, None
        self.last_step = 0.0 if started is None else self._now() - started
        if self._engine.step_tokens and self._engine.has_waited:
            pace = self.last_step / (self._engine.step_tokens + _STEP_COST)
            self._slowest = max(pace, self._slowest * _DECAY) if self._measured else pace
            self._measured = True

    def discount(self, seconds: float) -> None:
        """The whole process stood still for this long, which says nothing about the engine."""
        self._frozen += seconds

    def _now(self) -> float:
        return time.monotonic() - self._frozen

    @property
    def overrun(self) -> float:
        """Seconds by which the running step has outlasted its timeout. For other threads."""
        if (started := self._started) is None:
            return 0.0
        expected = self._slowest * (self._engine.step_tokens + _STEP_COST)
        timeout = max(_MIN_TIMEOUT, _HUNG_FACTOR * expected)
        if not self._measured:
            timeout = min(timeout, _MAX_FIRST_TIMEOUT)
        return max(0.0, self._now() - started - timeout)


class Heartbeat:
    """A thread that renews the worker's leases, report, model card and health file."""

    def __init__(
        self, worker: WorkerLoop, settings: WorkerSettings, group: RankGroup | None = None
    ) -> None:
        self._group = group or RankGroup()
        self._worker = worker
        self._settings = settings
        self._started = time.monotonic()
        self._announced = -math.inf
        self._hung = False
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)

    def __enter__(self) -> Self:
        self._beat()
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Ends the leases, so that other workers need not wait for them to run out."""
        self._stopped.set()
        self._thread.join()
        if self._worker.queue.heartbeat(0, alive=False):
            self._worker.queue.count(self._worker.counters())
        if self._settings.health_file:
            self._settings.health_file.unlink(missing_ok=True)

    def _run(self) -> None:
        interval = min(TICK, self._settings.lease / 5)
        last = time.monotonic()
        while not self._stopped.wait(interval):
            before, last = last, time.monotonic()
            if last - before > _FROZEN_AFTER:
                self._worker.watchdog.discount(last - before - interval)
            try:
                self._beat()
            except Exception:
                log.exception("a heartbeat failed")

    def _beat(self) -> None:
        worker, queue = self._worker, self._worker.queue
        if queue.drain_asked.is_set() and not worker.draining:
            log.info("an operator asked this worker to drain")
            worker.drain(self._settings.grace_period)
        overrun = worker.watchdog.overrun
        if overrun and not self._hung:
            log.error("the engine hangs; giving up its jobs", rank=self._group.laggard())
        self._hung = bool(overrun)
        if time.monotonic() > worker.deadline and not worker.is_needed():
            queue.give_up()
        if overrun > _EXIT_WHEN_HUNG_FOR or (overrun and time.monotonic() > worker.deadline):
            log.error("the engine still hangs; exiting")
            self._group.end_hung()

        slots = worker.engine.budget.sequences if worker.open_to_jobs else 0
        queue.tiers = tier_offer(worker.engine.tier_stats())
        if queue.heartbeat(slots, self._report(), worker.engine.counters(), alive=not self._hung):
            queue.count(worker.counters())
        if time.monotonic() > self._announced + _ANNOUNCE_EVERY:
            queue.announce(worker.engine.implementation, batched=worker.engine.batched)
            self._announced = time.monotonic()
        if self._settings.health_file and not self._hung:
            self._settings.health_file.touch()

    def _report(self) -> WorkerReport:
        engine = self._worker.engine
        return WorkerReport(
            model=self._settings.names[0],
            host=socket.gethostname(),
            pid=os.getpid(),
            version=version(),
            uptime=round(time.monotonic() - self._started, 1),
            device=str(engine.backend.device),
            kernels=engine.backend.name,
            fingerprint=self._worker.model.fingerprint,
            max_model_len=self._worker.model.max_model_len,
            pool=self._worker.queue.pool,
            hears_drain=True,
            ranks=self._settings.tensor_parallel_size,
            draining=self._worker.draining,
            jobs=len(self._worker.runs),
            tiers=tier_reports(engine.tier_stats()),
            **engine.stats()._asdict(),
        )
