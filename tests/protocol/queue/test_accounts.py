"""Each key has its own bounds and its own usage, and gets back the room of whatever has gone."""

import asyncio
import contextlib
import datetime

import pytest
from msgspec.structs import replace

from tailrace.protocol.errors import TooManyRequests
from tailrace.protocol.events import Done, Text, Tokens
from tailrace.protocol.jobs import Stopping
from tailrace.protocol.metrics.usage import RETENTION, Usage, read_total_usage, read_usage
from tailrace.protocol.queue.admission import AdmissionLimits
from tailrace.protocol.queue.producer import Producer
from tailrace.protocol.queue.storage import read_storage
from tailrace.protocol.reports import ModelCard
from tailrace.protocol.tenants import KeyLimits, Tenant
from tests.protocol.support import CARD, Hands, events_of, job
from tests.support.processes import RedisServer

MIB = 2**20
FIRST, NEXT, DONE = Tokens(0, (7,), (), 2), Tokens(0, (8,)), Done(3, 2, 2)


def key(name, **limits):
    return Tenant(owner=f"owner-{name}", name=name, limits=KeyLimits(**limits))


def sized(size):
    return job(cache_salt="x" * size)


class Gateway:
    def __init__(self, producer, stack):
        self.producer, self._stack = producer, stack
        self.headers = {}

    async def submit(self, tenant, work=None, card=CARD):
        def note(admission):
            self.headers = admission.headers

        submission = self.producer.submit(work or job(), card, tenant=tenant, note=note)
        return await self._stack.enter_async_context(submission)

    async def fill(self, tenant, size=0):
        """Returns how many jobs were admitted, and the refusal of the next."""
        for count in range(1000):
            try:
                await self.submit(tenant, sized(size))
            except TooManyRequests as refusal:
                return count, refusal
        pytest.fail("nothing was refused")

    async def storage(self):
        rows = await read_storage(self.producer.client, self.producer.keys)
        return {row.key: row for row in rows}

    async def empties(self):
        async with asyncio.timeout(20):
            while await self.storage():
                await asyncio.sleep(0.02)


@pytest.fixture
async def start(redis_server, cell):
    async def start(url=redis_server.url, retention=60, **limits):
        producer = Producer(url, cell, retention=retention, limits=AdmissionLimits(**limits))
        return Gateway(await stack.enter_async_context(producer), stack)

    async with contextlib.AsyncExitStack() as stack:
        yield start


@pytest.fixture
def small_redis(tmp_path):
    with RedisServer(tmp_path, "--maxmemory", "32mb", "--enable-debug-command", "local") as server:
        yield server


async def test_one_key_gets_most_of_redis_and_leaves_the_others_room(small_redis, start):
    gateway = await start(small_redis.url)
    count, refusal = await gateway.fill(key("a"), MIB // 4 - 1000)
    assert (count > 24 * 4, refusal.event.code) == (True, "storage")
    await gateway.fill(key("c"), MIB // 4 - 1000)
    for _ in range(100):
        await gateway.submit(key("b"))
    assert small_redis.client.info()["used_memory"] < 32 * MIB
    assert not (await gateway.storage())["b"].is_full


async def test_a_key_that_holds_little_is_served_by_a_redis_that_others_filled(small_redis, start):
    gateway = await start(small_redis.url)
    small_redis.client.setrange("ballast", 32 * MIB, "x")
    await gateway.submit(key("b"))
    count, refusal = await gateway.fill(key("b"), MIB // 4)
    assert (count, refusal.event.code) == (7, "redis_full")


async def test_a_log_that_outgrows_its_keys_storage_fails_alone(start, hands):
    gateway, worker = await start(), hands()
    feed, _ = await gateway.submit(key("a", storage=100_000)), await gateway.submit(key("b"))
    claims = worker.claim_all()
    for _ in range(30):
        for claim in claims:
            if not claim.lost:
                worker.say(claim, Text(0, "x" * 5000))
    assert {claim.job_id for claim in claims if claim.lost} == {feed.job_id}
    *_, failure = await events_of(feed)
    assert (failure.status, failure.code) == (429, "storage")
    held = await gateway.storage()
    assert (held["a"].is_full, held["a"].limit, held["b"].is_full) == (True, 100_000, False)
    assert held["b"].bytes > 150_000


async def test_room_comes_back_when_a_log_expires(start, hands, redis_server):
    gateway, worker = await start(retention=0.05), hands()
    count, _ = await gateway.fill(key("a", storage=100_000), 20_000)
    assert count == 4
    for claim in worker.claim_all():
        worker.say(claim, FIRST, DONE)
    await gateway.empties()
    assert not redis_server.client.keys(f"{gateway.producer.keys.prefix}storage:*")


@pytest.mark.parametrize(
    ("limits", "size"), [({"queue_jobs": 16}, 0), ({"queue_bytes": MIB}, 65_000)]
)
async def test_a_key_cannot_fill_the_queue_against_another(start, limits, size):
    gateway = await start(**limits)
    for name, expected in (("a", 16), ("b", 4), ("a", 0)):
        count, refusal = await gateway.fill(key(name), size)
        assert (count, refusal.event.code) == (expected, "queue_full")


async def test_a_keys_own_limits_replace_the_defaults_on_every_gateway(start):
    one, other = await start(key_rate=2, key_concurrency=3), await start(key_rate=2)
    assert (await one.fill(key("default")))[0] == 2
    count, refusal = await one.fill(key("open", requests_per_minute=60))
    assert (count, refusal.event.code) == (3, "concurrency")

    await one.submit(tenant := key("own", requests_per_minute=4))
    assert one.headers == {
        "x-ratelimit-limit-requests": "4",
        "x-ratelimit-remaining-requests": "3",
        "x-ratelimit-reset-requests": "15s",
    }
    count, refusal = await other.fill(tenant)
    assert (count, refusal.event.code, 5 < refusal.retry_after <= 15) == (3, "rate", True)
    assert other.headers["x-ratelimit-remaining-requests"] == "0"


async def test_tokens_are_taken_in_advance_and_then_as_they_really_were(start, hands):
    gateway, worker, tenant = await start(), hands(), key("a", tokens_per_minute=100)
    work = job()
    await gateway.submit(
        tenant, replace(work, task=replace(work.task, stopping=Stopping(max_tokens=500)))
    )
    assert gateway.headers["x-ratelimit-remaining-tokens"] == "0"
    worker.say(*worker.claim_all(), FIRST, NEXT, DONE)

    await gateway.submit(tenant)  # The first has given back all but its five.
    assert int(gateway.headers["x-ratelimit-remaining-tokens"]) > 50
    worker.say(*worker.claim_all(), Tokens(0, (7,) * 191))
    count, refusal = await gateway.fill(tenant)
    assert (count, refusal.event.code, 50 < refusal.retry_after <= 60) == (0, "token_rate", True)


async def test_usage_is_by_key_model_and_day(start, hands, redis_server):
    gateway, card = await start(), ModelCard("x:ü", "x:ü", 0)
    for name, model in (("a", CARD), ("a", CARD), ("a", card), ("b:é", CARD)):
        await gateway.submit(key(name), card=model)
    for worker in (hands(), hands(names=[card.name])):
        claims = worker.claim_all()
        for claim in claims:
            claim.add([FIRST, NEXT, DONE])
        worker.commit(claims)

    def used(name, model, count):
        tokens = {"prompt_tokens": 3 * count, "cached_tokens": 2 * count}
        return Usage(
            day=None, key=name, model=model, requests=count, completion_tokens=2 * count, **tokens
        )

    client, prefix = gateway.producer.client, gateway.producer.keys.prefix
    expected = [used("a", "m", 2), used("a", card.name, 1), used("b:é", "m", 1)]
    assert await read_total_usage(client, prefix) == expected
    today = datetime.datetime.now(datetime.UTC).date()
    assert await read_usage(client, prefix) == [replace(row, day=today) for row in expected]
    for name in await client.keys(f"{prefix}usage:*"):
        assert RETENTION - 1 <= await client.ttl(name) / 86_400 <= RETENTION


async def test_a_token_counts_once_over_a_takeover_and_a_redis_that_goes_back(
    small_redis, start, cell
):
    gateway, redis = await start(small_redis.url), small_redis.client
    await gateway.submit(key("a"))
    old, heir = (Hands(small_redis.url, cell, lease=60) for _ in range(2))
    (stale,) = old.claim_all()
    old.say(stale, FIRST)
    old.release([stale])
    (claim,) = heir.claim_all()
    old.say(stale, NEXT)
    redis.save()
    heir.say(claim, NEXT)
    redis.execute_command("DEBUG", "RELOAD", "NOSAVE")
    heir.say(claim, NEXT, Done(3, 2, 3))

    (used,) = await read_total_usage(gateway.producer.client, gateway.producer.keys.prefix)
    assert (used.requests, used.prompt_tokens, used.completion_tokens) == (1, 3, 3)
