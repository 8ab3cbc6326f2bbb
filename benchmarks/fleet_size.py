"""What a job and an idle worker cost one Redis, with 10, 100 and 1,000 simulated workers.

python -m benchmarks.fleet_size

Each worker is a real consumer with a real subscription, and calls Redis when a real one would.
Time is simulated, so the counts do not depend on this machine's speed. No tokens are streamed:
`redis_throughput` measures those.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import math
import random
import re
import resource
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import redis

from tailrace.protocol.events import Accepted, Done
from tailrace.protocol.jobs import (
    Generate,
    Job,
    Priority,
    RawTokens,
    Reporting,
    Sampling,
    Stopping,
    decode_job,
    new_job_id,
)
from tailrace.protocol.queue.cell import TICK, Keys, Scripts
from tailrace.protocol.queue.claim import Claim
from tailrace.protocol.queue.consumer import Consumer, FreeCapacity, TierOffer
from tailrace.protocol.queue.producer import DetachOptions, Producer
from tailrace.protocol.reports import ModelCard
from tailrace.protocol.tenants import unnamed
from tests.support.processes import RedisServer

CELL = MODEL = "bench"
SLOTS, CARDS_PER_FOLDER, PROMPT = 16, 8, 1024
# In milliseconds. The polls are those of worker/runtime/.
INSTANT, STEP, JOB, POLL, SLOW_POLL, ANNOUNCE = 10, 30, 500, 100, 500, 2000
BEAT = round(1000 * TICK)
COUNTERS = re.compile(rb"\n(?:total_commands_processed|used_cpu_sys|used_cpu_user):(\S+)")
KEPT = DetachOptions(view=b"", retention=600)


class Meter:
    """Adds up Redis's commands and processor time by script, and holds the leases' clock."""

    def __init__(self, server: RedisServer) -> None:
        self.now = 0
        self.costs: defaultdict[str, defaultdict[str, float]] = defaultdict(
            lambda: defaultdict(float)
        )
        self._client = redis.Redis.from_url(server.url)
        self._client.set_response_callback("INFO", bytes)  # Parsing it all would double a run.
        self._last = self._read()
        self._own = dict.fromkeys(self._last, 0.0)
        for _ in range(200):
            with self.charging("meter"):
                pass
        self._own = self.mean("meter")

    @contextlib.contextmanager
    def charging(self, name: str) -> Iterator[None]:
        yield
        before, self._last = self._last, self._read()
        self.costs[name]["calls"] += 1
        for unit, amount in self._last.items():
            self.costs[name][unit] += amount - before[unit] - self._own[unit]

    def mean(self, name: str) -> dict[str, float]:
        cost = self.costs[name]
        return {unit: cost[unit] / cost["calls"] for unit in self._last}

    def total(self) -> dict[str, float]:
        return {unit: sum(cost[unit] for cost in self.costs.values()) for unit in self._last}

    def _read(self) -> dict[str, float]:
        pipeline = self._client.pipeline(transaction=False)
        # A time in the future makes the clock stand still for the next script.
        pipeline.hset(f"{Keys(CELL).prefix}clock", mapping={"now": self.now, "wall": 2**50})
        pipeline.info("stats", "cpu")
        info = pipeline.execute()[1]
        commands, system, user = map(float, COUNTERS.findall(info))
        return {"commands": commands, "cpu_us": 1e6 * (system + user)}


class Worker(Consumer):
    """A worker with no engine. While it has jobs, it claims only between steps."""

    def __init__(self, url: str, meter: Meter, number: int, phase: int) -> None:
        super().__init__(url, CELL, names=[MODEL], fingerprint="", max_model_len=32768 + number)
        self.tiers = TierOffer(2**30, 0, f"{number // CARDS_PER_FOLDER:016x}")
        self._meter = meter
        self._ends: dict[Claim, int] = {}
        self._beat = self._announce = self._take = self._claim = self._step = meter.now + phase
        self.heartbeat(SLOTS)
        threading.Thread(target=self.listen, daemon=True).start()

    def act(self, now: int) -> int:
        """Do what is due. Returns how many jobs that has ended."""
        if now >= self._beat:
            self._beat += BEAT
            self.heartbeat(SLOTS)
            self.count({})
        if now >= self._announce:
            self._announce += ANNOUNCE
            self.announce()
        if self.queued.is_set() or now >= self._take:
            self.queued.clear()
            self._take = now + SLOW_POLL
            self._prepare()
        if self._ends and now < self._step:
            return 0
        self._step = now + STEP
        ended = [claim for claim, end in self._ends.items() if end <= now]
        for claim in ended:
            del self._ends[claim]
            claim.add([Done(PROMPT, 0, 1)])
            self.commit([claim])
        if ended or self.prepared.is_set() or now >= self._claim:
            self.prepared.clear()
            for claim in self.claim([FreeCapacity(SLOTS - len(self._ends), 2**30)] * len(Priority)):
                claim.replay()
                self._ends[claim] = now + JOB
            self._claim = now + (POLL if self.jobs_wait else SLOW_POLL)
        return len(ended)

    def _prepare(self) -> None:
        if taken := self.take():
            claim, stored = taken
            job: Any = decode_job(stored)
            terms = Sampling(), Stopping(max_tokens=256), Reporting(), "", 32768
            self.offer(claim, Accepted((job.task.prompts[0].ids,), 1, *terms))
            self.queued.set()

    def _run(self, name: str, *arguments: Any) -> Any:
        with self._meter.charging(name):
            return super()._run(name, *arguments)


class Simulation:
    """A fleet, and a gateway that sends it each conversation's turns under a key of its own."""

    def __init__(self, server: RedisServer, size: int) -> None:
        self.meter = Meter(server)
        self.sent = self.ended = 0
        self._random = random.Random(0)
        self._gateway = Producer(server.url, CELL)
        self._scripts = Scripts(server.client, Keys(CELL))
        self.workers = [
            Worker(server.url, self.meter, number, number * SLOW_POLL // size)
            for number in range(size)
        ]

    async def run(self, seconds: float, rate: float) -> None:
        """With `rate` jobs a second for each worker."""
        due = float(self.sent)
        for _ in range(round(1000 * seconds / INSTANT)):
            self.meter.now += INSTANT
            due += rate * len(self.workers) * INSTANT / 1000
            while self.sent < round(due):
                await self._send()
            self.ended += sum(worker.act(self.meter.now) for worker in self.workers)

    async def _send(self) -> None:
        self.sent += 1
        conversation = self._random.randrange(2 * len(self.workers))
        # Half of a prompt is new, and its ids are as long as a large vocabulary's.
        ids = (10**5 + conversation,) * (PROMPT // 2) + (10**5 + self.sent,) * (PROMPT // 2)
        job = Job(new_job_id(), Generate((RawTokens(ids),)))
        card, tenant = ModelCard(MODEL, MODEL, 0), unnamed(str(conversation))
        with self.meter.charging("submit"):
            async with self._gateway.submit(job, card, tenant=tenant, detached=KEPT):
                pass

    def summarize(self) -> None:
        with self.meter.charging("summary"):
            self._scripts.run("summary", MODEL)

    async def stop(self) -> None:
        await self._gateway.__aexit__()
        for worker in self.workers:
            worker.give_up()


async def measure(server: RedisServer, size: int, jobs: int, rate: float = 1.0) -> dict[str, Any]:
    """A job's cost is all that Redis does beyond what the same workers cost it when idle."""

    def used_kib() -> float:
        memory: Any = server.client.info("memory")
        return float(memory["used_memory"] - memory["mem_not_counted_for_evict"]) / 1024

    empty = used_kib()
    fleet = Simulation(server, size)
    meter, seconds = fleet.meter, math.ceil(jobs / rate / size)
    await fleet.run(ANNOUNCE / 1000, 0)  # Every worker loads its scripts, and subscribes.
    kib = {"idle_worker": (used_kib() - empty) / size}

    meter.costs.clear()
    await fleet.run(idle_seconds := 2 * math.ceil(seconds / 4), 0)
    idle = {unit: cost / (size * idle_seconds) for unit, cost in meter.total().items()}

    await fleet.run(1, rate)
    meter.costs.clear()
    sent, ended, used = fleet.sent, fleet.ended, used_kib()
    await fleet.run(seconds, rate)
    sent, ended, busy = fleet.sent - sent, fleet.ended - ended, meter.total()
    kib["ended_job"] = (used_kib() - used) / sent
    costs = {"job": {unit: (busy[unit] - idle[unit] * size * seconds) / sent for unit in busy}}
    costs["idle_worker_second"] = idle
    calls = {name: meter.costs[name]["calls"] / sent for name in ("take", "claim", "sweep")}
    for _ in range(50):
        fleet.summarize()
    for name in ("submit", "take", "offer", "claim", "heartbeat", "sweep", "summary"):
        costs[name] = meter.mean(name)
    await fleet.stop()
    return {
        "workers": size,
        "jobs_sent": sent,
        "jobs_ended": ended,
        "memory_kib": {name: round(amount, 1) for name, amount in kib.items()},
        "calls_per_job": {name: round(count, 2) for name, count in calls.items()},
        **{unit: {name: round(cost[unit]) for name, cost in costs.items()} for unit in idle},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[10, 100, 1000])
    parser.add_argument("--jobs", type=int, default=1000, help="at least, for each size")
    parser.add_argument("--rate", type=float, default=1.0, help="jobs a second for each worker")
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2**14), most_files))
    for size in options.workers:
        with (
            tempfile.TemporaryDirectory() as folder,
            RedisServer(Path(folder), "--appendonly", "yes") as server,
        ):
            result = asyncio.run(measure(server, size, options.jobs, options.rate))
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
