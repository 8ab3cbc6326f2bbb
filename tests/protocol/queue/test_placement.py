"""Which jobs are admitted, and which worker gets them."""

import asyncio
import contextlib

import pytest

from tailrace.protocol.errors import RequestError, TooManyRequests
from tailrace.protocol.events import Done
from tailrace.protocol.queue.admission import AdmissionLimits
from tailrace.protocol.queue.consumer import FreeCapacity
from tailrace.protocol.queue.producer import DetachOptions, Producer
from tailrace.protocol.tenants import unnamed
from tests.protocol.support import CARD, events_of, eventually, job

KEPT = DetachOptions(view=b"", retention=60, digest="same")
CONVERSATION = list(range(4000))


async def leave(producer, job, owner="", terms=KEPT):
    async with producer.submit(job, CARD, tenant=unnamed(owner), detached=terms):
        return job.id


@pytest.fixture
def pair(hands):
    def start(*slots):
        workers = [hands(lease=60) for _ in slots]
        for worker, count in zip(workers, slots, strict=True):
            worker.heartbeat(count)
        return workers

    return start


def assignments(server, worker):
    return {i.decode() for i in server.client.smembers(f"{worker._keys.prefix}held:{worker.id}")}


async def test_load_spreads_in_proportion_to_capacity(producer, pair, redis_server):
    workers = pair(10, 30)
    for _ in range(8):
        await leave(producer, job())
    workers[0].prepare_all()
    assert [len(assignments(redis_server, worker)) for worker in workers] == [2, 6]


async def test_late_worker_keeps_its_share_unless_it_has_no_room(producer, pair):
    prompt, late = pair(10, 10)
    for _ in range(4):
        await leave(producer, job())
    assert len(prompt.claim_all()) == 2
    await asyncio.sleep(0.2)
    assert prompt.claim_all() == []
    assert late.claim_all([FreeCapacity(0, 0)] * 3) == []
    assert len(prompt.claim_all()) == 1


async def test_next_turn_waits_for_the_worker_with_its_prefix_but_not_for_long(
    producer, pair, redis_server
):
    workers = pair(10, 10)
    await leave(producer, job(CONVERSATION[:1500]))
    workers[0].prepare_all()
    other, holder = sorted(workers, key=lambda worker: len(assignments(redis_server, worker)))
    assert len(holder.claim_all()) == 1

    stranger = await leave(producer, job(CONVERSATION, cache_salt="another key"))
    turn = await leave(producer, job(CONVERSATION))
    assert [claim.job_id for claim in other.claim_all()] == [stranger]
    assert turn in assignments(redis_server, holder)
    assert [claim.job_id for claim in await eventually(other.claim_all)] == [turn]


async def test_shared_system_prompt_does_not_funnel_every_job_to_one_worker(
    producer, pair, redis_server
):
    workers = pair(100, 100)
    for number in range(40):
        await leave(producer, job([*CONVERSATION[:512], number]))
    workers[0].prepare_all()
    assert all(len(assignments(redis_server, worker)) >= 16 for worker in workers)


@pytest.mark.parametrize(
    ("limits", "code", "others_get_in"),
    [
        (AdmissionLimits(queue_jobs=2), "queue_full", True),
        (AdmissionLimits(queue_bytes=300), "queue_full", False),
        (AdmissionLimits(key_concurrency=2), "concurrency", True),
    ],
)
async def test_limit_is_shared_by_gateways_and_lifts_when_a_job_ends(
    redis_server, cell, limits, code, others_get_in
):
    async with (
        Producer(redis_server.url, cell, limits=limits) as first,
        Producer(redis_server.url, cell, limits=limits) as second,
    ):
        ids = [await leave(gateway, job(), "me") for gateway in (first, second)]
        with pytest.raises(TooManyRequests) as refusal:
            await leave(first, job(), "me")
        assert (refusal.value.event.code, refusal.value.retry_after) == (code, 1)
        with contextlib.nullcontext() if others_get_in else pytest.raises(TooManyRequests):
            ids.append(await leave(first, job(), "you"))
            await second.cancel(ids[-1], owner="you")
        await second.cancel(ids[0], owner="me")
        await leave(first, job(), "me")


async def test_rate_limit_says_when_to_come_back(redis_server, cell):
    async with Producer(redis_server.url, cell, limits=AdmissionLimits(key_rate=3)) as producer:
        for owner in ("me", "me", "me", "you"):
            await leave(producer, job(), owner)
        with pytest.raises(TooManyRequests) as refusal:
            await leave(producer, job(), "me")
    assert 10 < refusal.value.retry_after <= 20


async def test_repeated_id_attaches_to_the_first_job_unless_the_request_differs(producer, hands):
    await leave(producer, repeated := job())
    (claim,) = (worker := hands()).claim_all()
    worker.say(claim, Done(3, 0, 0))
    async with producer.submit(repeated, CARD, detached=KEPT) as feed:
        assert (await events_of(feed))[1:] == [Done(3, 0, 0)]
    assert worker.claim_all() == []
    with pytest.raises(RequestError, match="different request"):
        await leave(producer, repeated, terms=DetachOptions(view=b"", retention=60, digest="other"))


async def test_claim_says_whether_it_left_a_job_to_poll_for(producer, hands):
    async with producer.submit(job(), CARD):
        worker = hands()
        assert not worker.claim_all([FreeCapacity(0, 0)] * 3)
        assert worker.jobs_wait
        assert worker.claim_all()
        assert not worker.jobs_wait
