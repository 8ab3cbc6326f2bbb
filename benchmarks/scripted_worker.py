"""A worker with no engine: every job gets the same token each step, as fast as Redis takes it."""

from __future__ import annotations

import time
from multiprocessing.synchronize import Event

from tailrace.protocol.events import Accepted, Done, Text, Tokens
from tailrace.protocol.jobs import Priority, Reporting, Sampling, Stopping
from tailrace.protocol.queue.claim import Claim
from tailrace.protocol.queue.consumer import Consumer, FreeCapacity

CELL = MODEL = "bench"
ACCEPTED = Accepted(((1,),), 1, Sampling(), Stopping(), Reporting(), "", 2**20)
TOKEN = (Tokens(0, (1234,)), Text(0, " token"))


def produce(redis_url: str, jobs: int, steps: int, full: Event, go: Event) -> None:
    """Set `full` once `jobs` jobs are claimed, and run them once `go` is set."""
    queue = Consumer(redis_url, CELL, names=[MODEL], fingerprint="", max_model_len=2**20, lease=600)
    queue.announce()
    claims: list[Claim] = []
    while len(claims) < jobs:
        if taken := queue.take():
            queue.offer(taken[0], ACCEPTED)
        else:
            time.sleep(0.01)
        claims += queue.claim([FreeCapacity(jobs - len(claims), 2**30)] * len(Priority))
    for claim in claims:
        claim.replay()
    full.set()
    go.wait()
    for step in range(1, steps + 1):
        for claim in claims:
            claim.add(TOKEN if step < steps else [*TOKEN, Done(1, 0, steps)])
        queue.commit(claims)
