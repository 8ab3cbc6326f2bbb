"""Which shard of a real cluster gets a job."""

import asyncio
import contextlib
from collections import Counter

import pytest
import redis

from tailrace.cli.bench.workloads import words
from tailrace.protocol.errors import RequestError
from tailrace.protocol.jobs import Chat, Generate, Job, Message, RawText, new_job_id
from tailrace.protocol.queue import pins
from tailrace.protocol.queue.admission import AdmissionLimits
from tailrace.protocol.queue.producer import DetachOptions, Producer
from tailrace.protocol.queue.shards import Shards
from tailrace.protocol.tenants import KeyLimits, Tenant
from tests.protocol.support import CARD, IMAGE_DATA, Hands, eventually, job, report, with_images

SYSTEM = words(1500, "system")
DETACHED = DetachOptions(view=b"view", retention=60)
IDEMPOTENT = DetachOptions(view=b"view", retention=60, digest="d")


def as_text(parts):
    return Job(new_job_id(), Generate((RawText("".join(parts)),)))


def as_chat(parts):
    messages = tuple(Message("user", part) for part in parts)
    return Job(new_job_id(), Generate((Chat(messages),)))


@pytest.fixture
def shards(redis_cluster, cell):
    return Shards(redis_cluster.url, cell).refresh()


@pytest.fixture
def settle(redis_cluster, cell):
    """Gives a shard a worker, which takes no jobs by itself."""

    def settle(shard, slots=64, **terms):
        worker = Hands(redis_cluster.url, cell, shard=shard, lease=60, **terms)
        worker.heartbeat(slots, report())
        return worker

    return settle


@pytest.fixture
async def start(redis_cluster, cell):
    async with contextlib.AsyncExitStack() as stack:
        yield lambda **terms: stack.enter_async_context(Producer(redis_cluster.url, cell, **terms))


async def send(producer, request, detached=DETACHED, **terms):
    """The shard of a job, which stays in its queue."""
    async with producer.submit(request, CARD, detached=detached, **terms):
        return producer.shard_of(request.id).shard.name


async def refusal(submission):
    with pytest.raises(RequestError) as caught:
        await submission
    return caught.value.event.code


def queued(shards):
    return [shard.connect().xlen(shard.keys.queue("m")) for shard in shards]


@pytest.mark.parametrize("prompt", [as_text, as_chat])
async def test_conversations_with_one_system_prompt_spread_and_each_keeps_its_shard(
    shards, settle, start, prompt, monkeypatch
):
    for shard in shards:
        settle(shard)
    gateways = [await start(), await start()]
    talks = [[SYSTEM, words(100, client)] for client in range(24)]
    first = await asyncio.gather(*(send(gateways[0], prompt(talk)) for talk in talks))
    assert max(Counter(first).values()) <= 0.45 * len(talks)
    # These jobs never end, so the turns would pile up until their load moved a conversation.
    monkeypatch.setattr("tailrace.protocol.queue.routing.ShardRouter._is_overloaded", lambda *_: 0)
    for turn in range(1, 4):
        await asyncio.sleep(0.05)  # A reply takes longer than the note of its route.
        talks = [[*talk, words(32, turn, *talk), words(100, *talk)] for talk in talks]
        assert [await send(gateways[turn % 2], prompt(talk)) for talk in talks[::4]] == first[::4]


async def test_a_few_conversations_that_begin_at_once_compute_their_prefix_in_one_shard(
    shards, settle, start
):
    for shard in shards:
        settle(shard)
    gateways = [await start(), await start()]
    sent = (send(gateways[n % 2], as_text([SYSTEM, words(100, n)])) for n in range(4))
    assert len(set(await asyncio.gather(*sent))) == 1


@pytest.mark.parametrize("text", ["Hi", SYSTEM], ids=["short", "repeated"])
async def test_jobs_follow_the_shards_slots(shards, settle, start, text):
    for shard, slots in zip(shards, [0, 16, 48], strict=True):
        settle(shard, slots)
    gateway = await start()
    for _ in range(64):
        await send(gateway, as_text([text]))
    none, few, many = queued(shards)
    assert (none, few + many) == (0, 64)
    assert 10 <= few <= 22


async def test_job_goes_where_its_needs_are_met(shards, settle, start):
    settle(shards[0])
    settle(shards[1], has_vision=True)
    settle(shards[2], max_model_len=100_000)
    gateway = await start()
    for n in range(6):
        assert await send(gateway, with_images(), image_data=IMAGE_DATA) == shards[1].name
        assert await send(gateway, as_text([words(5000, n)])) == shards[2].name


async def test_long_jobs_spread_over_workers_whose_contexts_differ_a_little(shards, settle, start):
    for shard, context in zip(shards, [4000, 4048, 4096], strict=True):
        settle(shard, max_model_len=context)
    gateway = await start()
    for n in range(24):
        await send(gateway, as_text([words(2000, n)]))
    assert min(queued(shards)) > 0


@pytest.mark.parametrize(
    ("limits", "code"),
    [
        (KeyLimits(concurrency=5), "concurrency"),
        (KeyLimits(requests_per_minute=5), "rate"),
        (KeyLimits(tokens_per_minute=100), "token_rate"),
        (KeyLimits(storage=15_000), "storage"),
    ],
)
async def test_a_key_gets_as_much_as_on_one_redis(redis_server, cell, start, limits, code):
    async def admitted(gateways):
        tenant = Tenant(owner="o", name="o", limits=limits)
        for count in range(20):
            try:
                await send(gateways[count % 2], job(), tenant=tenant)
            except RequestError as error:
                return count, error.event.code
        return count, None

    async with Producer(redis_server.url, cell) as alone:
        count, refused_for = await admitted([alone, alone])
    assert await admitted([await start(), await start()]) == (count, refused_for) == (count, code)


async def test_a_queues_limit_counts_every_shard_and_spares_a_key_with_few(shards, start):
    gateways = [await start(limits=AdmissionLimits(queue_jobs=12)) for _ in range(2)]
    for count in range(12):
        await send(gateways[count % 2], job())
    assert max(queued(shards)) < 12
    assert {await refusal(send(gateway, job())) for gateway in gateways * 5} == {"queue_full"}
    await send(gateways[0], job(), tenant=Tenant(owner="other", name="other"))


async def test_retry_avoids_a_shard_that_is_out_of_memory(redis_cluster, shards, settle, start):
    for shard in shards:
        settle(shard)
    gateway = await start()
    full = await send(gateway, as_text([SYSTEM]))
    node = redis_cluster.master_of(next(x.slot for x in shards if x.name == full))
    with contextlib.ExitStack() as stack:
        node.client.config_set("maxmemory", 1)
        stack.callback(node.client.config_set, "maxmemory", 0)
        assert await refusal(send(gateway, as_text([SYSTEM]))) == "redis_full"
        assert await send(gateway, as_text([SYSTEM])) != full


async def test_job_is_found_in_a_shard_that_this_gateway_has_yet_to_hear_of(
    redis_cluster, shards, settle, start
):
    early, request = await start(), job()
    await early.client.sadd(early.keys.shards, 1)
    late = await start()
    (new,) = (each.shard for each in late.shards if each.shard.number == 1)
    settle(new)
    assert await send(late, request, IDEMPOTENT) == new.name
    assert (await early.status(request.id)).state == "queued"


async def test_repeats_from_two_gateways_make_one_job(shards, start):
    gateways, requests = [await start(), await start()], [job() for _ in range(10)]
    await asyncio.gather(*(send(x, each, IDEMPOTENT) for each in requests for x in gateways * 2))
    assert sum(queued(shards)) == len(requests) > max(queued(shards))


async def test_repeat_finds_a_job_that_was_at_home_before_there_were_pins(shards, settle, start):
    settle(shards[1])
    gateway, request = await start(), job()
    at_home = Tenant(owner="", name="n", limits=KeyLimits(storage=2**30))
    await send(gateway, request, IDEMPOTENT, tenant=at_home)
    await gateway.client.delete(*(f"{gateway.keys.prefix}pins:1{end}" for end in ("", ":due")))
    assert await send(gateway, request, IDEMPOTENT) == shards[0].name


async def test_a_pin_lasts_as_long_as_its_job(shards, settle, start, monkeypatch):
    monkeypatch.setattr(pins, "_GRACE", 0.001)
    settle(shards[1])
    gateway, requests = await start(), [job() for _ in range(3)]
    for request in requests:
        await send(gateway, request, IDEMPOTENT)
    waiting, ended, expired = (request.id for request in requests)
    await gateway.cancel(ended)
    shards[1].connect().delete(shards[1].keys.job(expired))
    await asyncio.sleep(0.01)
    monkeypatch.undo()
    await pins.review_pins(gateway.home, gateway.shards)
    kept = await gateway.client.hkeys(f"{gateway.keys.prefix}pins:1")
    assert set(kept) == {waiting.encode(), ended.encode()}


@pytest.mark.parametrize("detached", [None, IDEMPOTENT], ids=["tied", "idempotent"])
async def test_submission_whose_reply_is_lost_runs_no_second_time(shards, settle, start, detached):
    settle(shards[1])
    gateway, request = await start(), job()
    scripts = gateway.shards[1].scripts
    run = scripts.run

    async def lose_reply(name, *arguments):
        reply = await run(name, *arguments)
        if name == "submit":
            scripts.run = run
            raise redis.ConnectionError
        return reply

    scripts.run = lose_reply
    assert await refusal(send(gateway, request, detached)) == "redis_unavailable"
    if detached:  # The gateway now avoids that shard.
        assert await send(gateway, request, detached) == shards[1].name
    await eventually(lambda: queued(shards) == [0, bool(detached), 0])


@pytest.mark.parametrize("away", [0, 1], ids=["home", "other"])
async def test_shard_that_is_away_gets_no_jobs_and_hides_no_others(
    redis_cluster, shards, settle, start, away
):
    for shard in shards:
        settle(shard).announce()
    gateway, stranded = await start(), job()
    while await send(gateway, stranded) != shards[away].name:
        stranded = job()
    await gateway.models()
    with redis_cluster.moving_slot(shards[away].slot, redis_cluster.master_of(shards[2].slot)):
        await eventually(lambda: gateway.shards[away].is_away)
        for request in [as_text([words(200, n)]) for n in range(12)]:
            assert await send(gateway, request) != shards[away].name
            async with gateway.attach(request.id) as reader:
                assert reader.view == DETACHED.view
            assert await gateway.cancel(request.id)
        assert await gateway.why_not_ready() is None
        assert [card.name for card in await gateway.models()] == ["m"]
        assert await refusal(gateway.cancel(stranded.id)) == "redis_unavailable"
    assert await gateway.cancel(stranded.id)


async def test_silent_shard_holds_up_no_submission(redis_cluster, shards, start):
    gateway, node = await start(), redis_cluster.master_of(shards[1].slot)
    with contextlib.ExitStack() as stack:
        node.client.client_pause(20_000, all=False)
        stack.callback(node.client.client_unpause)
        await eventually(lambda: gateway.shards[1].is_away)
        sent = [await send(gateway, as_text([words(200, n)])) for n in range(12)]
    assert shards[1].name not in sent
