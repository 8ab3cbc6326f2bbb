"""Keeps a worker's leases, its model's card and its health file fresh, while its engine moves."""

from __future__ import annotations

import math
import os
import socket
import threading
import time
from typing import Self

import structlog

from tailrace.protocol.release import version
from tailrace.protocol.scripts import TICK
from tailrace.worker.loop import WorkerLoop
from tailrace.worker.ranks.group import RankGroup
from tailrace.worker.settings import WorkerSettings

_ANNOUNCE_EVERY = 2.0
_FROZEN_AFTER = 2.0  # Seconds between beats.
_EXIT_WHEN_HUNG_FOR = 120.0

log = structlog.get_logger()


class Heartbeat:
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
                self._worker.watchdog.excuse(last - before - interval)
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
        if time.monotonic() > worker.deadline:
            queue.give_up()
        if overrun > _EXIT_WHEN_HUNG_FOR or (overrun and time.monotonic() > worker.deadline):
            log.error("the engine still hangs; exiting")
            self._group.end_hung()

        slots = worker.engine.scheduler.budget.sequences if worker.open_to_jobs else 0
        if queue.heartbeat(slots, self._report(), alive=not self._hung):
            queue.count(worker.counters())
        if time.monotonic() > self._announced + _ANNOUNCE_EVERY:
            queue.announce(worker.engine.model.implementation)
            self._announced = time.monotonic()
        if self._settings.health_file and not self._hung:
            self._settings.health_file.touch()

    def _report(self) -> dict[str, object]:
        scheduler, backend = self._worker.engine.scheduler, self._worker.engine.backend
        return {
            "model": self._settings.names[0],
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "version": version(),
            "uptime": round(time.monotonic() - self._started, 1),
            "device": str(backend.device),
            "kernels": backend.name,
            "hears_drain": True,
            "ranks": self._settings.tensor_parallel_size,
            "draining": self._worker.draining,
            "jobs": len(self._worker.runs),
            "sequences": len(scheduler.sequences),
            "max_sequences": scheduler.budget.sequences,
            "pages": scheduler.store.size,
            "free_pages": scheduler.store.available,
            "preemptions": scheduler.preemptions,
            **self._worker.engine.counters(),
        }
