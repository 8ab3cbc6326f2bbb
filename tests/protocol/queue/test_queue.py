"""Both ends of the queue, on a real Redis."""

import asyncio
import contextlib

import pytest

from tailrace.protocol.events import Done, Text
from tailrace.protocol.jobs import Priority
from tailrace.protocol.queue.cell import Keys
from tailrace.protocol.queue.claim import Claim
from tailrace.protocol.queue.connection import forget_models
from tailrace.protocol.queue.consumer import FreeCapacity
from tailrace.protocol.queue.producer import Producer
from tailrace.protocol.reports import ModelCard
from tests.protocol.support import CARD, events_of, eventually, job

DONE = Done(3, 0, 2)


@pytest.fixture
async def submit(producer):
    async with contextlib.AsyncExitStack() as stack:
        yield lambda job, card=CARD: stack.enter_async_context(producer.submit(job, card))


async def test_events_arrive_in_order_and_the_finished_job_expires(
    submit, producer, hands, redis_server
):
    worker, feed = hands(), await submit(job())
    (claim,) = worker.claim_all()
    worker.say(claim, Text(0, "a"))
    assert redis_server.client.xlen(producer.keys.queue("m")) == 1
    worker.say(claim, Text(0, "b"), DONE)

    assert (await events_of(feed))[1:] == [Text(0, "a"), Text(0, "b"), DONE]
    assert redis_server.client.xlen(producer.keys.queue("m")) == 0
    left = redis_server.client.keys(f"{producer.keys.prefix}*{claim.job_id}")
    assert [redis_server.client.ttl(key) > 0 for key in left] == [True, True]


async def test_commit_repeated_after_a_lost_reply_appends_once(submit, hands):
    worker, feed = hands(), await submit(job())
    (claim,) = worker.claim_all()
    before = claim.committed
    worker.say(claim, Text(0, "a"))
    claim.committed = before
    worker.commit([claim])
    worker.say(claim, DONE)
    assert (await events_of(feed))[1:] == [Text(0, "a"), DONE]


async def test_stale_claim_can_neither_commit_finish_ack_renew_nor_release(
    submit, producer, hands, redis_server
):
    frozen, heir, feed = hands(lease=0.1), hands(lease=60), await submit(job())
    (stale,) = frozen.claim_all()
    (claim,) = await eventually(heir.claim_all)
    client, keys = redis_server.client, producer.keys

    def state():
        names = [keys.log(claim.job_id), f"{keys.prefix}job:{claim.job_id}", f"{keys.prefix}due"]
        return [client.dump(name) for name in [*names, keys.queue("m")]]

    before = state()
    for events in ([Text(0, "stale")], [DONE]):
        woken = Claim(stale.job_id, stale.token, bytes(stale.log))
        frozen.say(woken, *events)
        assert woken.lost
    frozen.heartbeat(1)
    frozen.release([stale])
    assert stale.lost
    assert state() == before

    heir.say(claim, DONE)
    assert (await events_of(feed))[1:] == [DONE]


@pytest.mark.parametrize("stage", ["queued", "preparing", "ready", "running"])
async def test_leaving_early_cancels_at_every_stage(producer, hands, redis_server, stage):
    worker, claims = hands(), []
    async with producer.submit(job(), CARD):
        if stage == "preparing":
            claims = [worker.take()[0]]
        elif stage == "ready":
            worker.prepare_all()
        elif stage == "running":
            claims = worker.claim_all()
    await eventually(lambda: not redis_server.client.xlen(producer.keys.queue("m")))
    worker.commit(claims)
    assert all(claim.lost for claim in claims)
    assert worker.claim_all() == []


async def test_cancelled_submission_leaves_no_job(producer, redis_server):
    async def request():
        async with producer.submit(job(), CARD) as feed:
            await events_of(feed)

    task = asyncio.create_task(request())
    await asyncio.sleep(0)
    task.cancel()
    client, stream = redis_server.client, producer.keys.queue("m")
    await eventually(lambda: client.exists(stream) and not client.xlen(stream))


async def test_claims_follow_priority_then_arrival_within_the_room(submit, hands):
    order = [Priority.BATCH, Priority.NORMAL, Priority.HIGH, Priority.NORMAL]
    ids = [(await submit(job(priority=priority))).job_id for priority in order]
    claims = hands().claim_all([FreeCapacity(2, 1000)] * 3)
    assert [claim.job_id for claim in claims] == [ids[2], ids[1]]


async def test_job_keeps_its_place_when_the_clock_of_redis_goes_back(
    submit, hands, redis_server, cell
):
    first, prefix, hour = (await submit(job())).job_id, Keys(cell).prefix, 3600 * 10**6
    for key, field in ((f"job:{first}", "arrival"), (f"job:{first}", "place"), ("clock", "place")):
        redis_server.client.hincrby(prefix + key, field, hour)
    await submit(job())
    assert [claim.job_id for claim in hands().claim_all([FreeCapacity(1, 1000)] * 3)] == [first]


async def test_job_too_large_for_the_room_is_not_passed_but_taken_when_overdue(submit, hands):
    large, _ = await submit(job(range(500))), await submit(job())
    worker = hands()
    assert worker.claim_all([FreeCapacity(9, 400)] * 3) == []
    assert [c.job_id for c in worker.claim_all([FreeCapacity(9, 400, overdue=0)] * 3)] == [
        large.job_id
    ]


async def test_job_goes_only_to_a_worker_that_can_continue_it(submit, hands):
    await submit(job())
    fit = hands()
    fit.prepare_all()
    for unfit in (hands(fingerprint="other"), hands(max_model_len=64), hands(names=["other"])):
        assert unfit.claim_all() == []
    assert len(fit.claim_all()) == 1


async def test_models_have_queues_of_their_own_whatever_their_names(submit, hands):
    names = ["m", "m:0", "{odd} name\n"]
    ids = [(await submit(job(), ModelCard(name, name, 0))).job_id for name in names]
    assert [[c.job_id for c in hands(names=[name]).claim_all()] for name in names] == [
        [job_id] for job_id in ids
    ]


async def test_job_that_no_worker_takes_ends_with_503(redis_server, cell):
    async with (
        Producer(redis_server.url, cell, queue_timeout=0.1) as producer,
        producer.submit(job(), CARD) as feed,
    ):
        (failure,) = await events_of(feed)
    assert (failure.status, failure.code) == (503, "queue_timeout")


async def test_slow_reader_catches_up_from_the_log(submit, hands):
    worker, feed = hands(), await submit(job())
    (claim,) = worker.claim_all()
    texts = [Text(0, f"{number}" * 1000) for number in range(200)]
    for text in texts:
        worker.say(claim, text)
    await asyncio.sleep(0.2)
    assert len(feed._buffer) < 40_000
    worker.say(claim, DONE)
    assert (await events_of(feed))[1:] == [*texts, DONE]


async def test_very_large_record_comes_from_the_log_and_not_in_a_frame(
    submit, producer, hands, redis_server
):
    worker, feed = hands(), await submit(job())
    (claim,) = worker.claim_all()
    with redis_server.client.pubsub() as channel:
        channel.subscribe(producer.keys.frames(producer.id))
        channel.get_message(timeout=20)
        worker.say(claim, large := Text(0, "x" * 2**21), DONE)
        while not (frame := channel.get_message(timeout=20)["data"]):
            pass
    assert len(frame) < 100
    assert (await events_of(feed))[1:] == [large, DONE]


async def test_last_frames_that_pubsub_lost_come_from_the_log(submit, hands, redis_server):
    worker, feed = hands(), await submit(job())
    (claim,) = worker.claim_all()
    redis_server.client.hset(f"{worker._keys.prefix}job:{claim.job_id}", "routes", "")
    worker.say(claim, DONE)
    assert (await events_of(feed))[1:] == [DONE]


async def test_worker_announces_every_name_until_the_cards_are_withdrawn(
    producer, hands, redis_server, cell
):
    assert await producer.find_model("alias") is None
    hands(names=["m", "alias"]).announce()
    card = await producer.find_model("alias")
    assert (card.queue, card.max_model_len) == ("m", 4096)
    forget_models(redis_server.url, cell)
    assert await producer.models() == []
