"""How owners share a worker's preprocessing, on a real Redis."""

import math
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from tailrace.protocol.events import Rendered
from tailrace.protocol.jobs import Job, decode_job, new_job_id
from tailrace.protocol.queue.claim import Claim
from tailrace.protocol.queue.producer import DetachOptions, Producer
from tailrace.protocol.tenants import unnamed
from tailrace.worker.runtime import preprocess
from tailrace.worker.runtime.loop import Heartbeat, WorkerLoop
from tailrace.worker.settings import WorkerSettings
from tailrace.worker.utils.budget import checkpoint
from tests.protocol.support import CARD, Hands, events_of, eventually
from tests.worker.support import task


@pytest.fixture
async def site(bench, redis_server, cell, monkeypatch):
    """A worker that prepares the prompt `slow` until it is stopped, and any other at once."""
    site = SimpleNamespace(working=set(), turns=Counter(), done=set())

    def prepare(stored, *_):
        job = decode_job(stored)
        site.working.add(job.id)
        try:
            while job.task.prompts[0].text == "slow":
                site.turns[job.id] += 1
                time.sleep(0.005)
                checkpoint(site.cost)
        finally:
            site.working.remove(job.id)
        site.done.add(job.id)
        return Rendered("")

    async def leave(owner, text):
        job, detached = Job(new_job_id(), task(text)), DetachOptions(view=b"view", retention=60)
        async with producer.submit(job, CARD, tenant=unnamed(owner), detached=detached):
            return job.id

    monkeypatch.setattr(preprocess, "prepare", prepare)
    queue = Hands(redis_server.url, cell, max_model_len=bench.model.max_model_len, lease=60)
    site.worker = worker = WorkerLoop(queue, bench.engine, bench.model)
    async with Producer(redis_server.url, cell) as producer:
        site.leave, site.producer, site.cost = leave, producer, 0.0
        pool = preprocess.PreprocessPool(worker, bench.model)
        with Heartbeat(worker, WorkerSettings(model="m")), pool:
            yield site


async def test_owner_with_slow_jobs_leaves_threads_for_others_and_stops_when_it_cancels(site):
    slow = [await site.leave("a", "slow") for _ in range(6)]
    await eventually(lambda: len(site.working) == 2)
    other = await site.leave("b", "quick")
    await eventually(lambda: other in site.done)
    assert site.working == set(slow[:2])
    for job_id in slow[:2]:
        await site.producer.cancel(job_id, owner="a")
    await eventually(lambda: site.working == set(slow[2:4]))


async def test_owner_waits_after_its_share_only_while_another_has_a_job_running(site, monkeypatch):
    site.cost = 1.0
    monkeypatch.setattr(preprocess, "_SECONDS", math.inf)
    slow = await site.leave("a", "slow")
    await eventually(lambda: site.turns[slow] > 30)
    site.worker.runs = [SimpleNamespace(claim=Claim("job", "token", owner="b"))]
    before = site.turns[slow]
    own, other = await site.leave("a", "quick"), await site.leave("b", "quick")
    await eventually(lambda: other in site.done)
    assert site.turns[slow] <= before + 4
    site.worker.runs = []
    await eventually(lambda: own in site.done and site.turns[slow] > before + 4)


async def test_job_that_uses_up_its_time_is_refused(site):
    site.cost = 40.0
    async with site.producer.attach(await site.leave("a", "slow"), owner="a") as feed:
        assert (await events_of(feed))[-1].code == "request_too_complex"
