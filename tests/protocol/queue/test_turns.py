"""Owners share a producer's connections, and no fault ends its background work."""

import asyncio
import contextlib
import itertools
import time
from unittest.mock import Mock

import pytest
import structlog

from tailrace.protocol.errors import RequestError
from tailrace.protocol.events import Done, Text
from tailrace.protocol.queue import producer as producer_module
from tailrace.protocol.queue import shard_client
from tailrace.protocol.queue.cell import Keys
from tailrace.protocol.queue.log_reader import LogReader
from tailrace.protocol.queue.producer import Producer
from tailrace.protocol.queue.turns import Turns, on_behalf_of
from tests.protocol.support import CARD, Hands, events_of, eventually, job


def start(owner, work):
    with on_behalf_of(owner):
        return asyncio.create_task(work)


async def test_owners_take_turns_and_a_cancelled_task_passes_its_turn_on():
    turns, order = Turns(1), []

    async def work(name):
        async with turns:
            order.append(name)

    await turns.acquire()
    tasks = {name: start(name[0], work(name)) for name in ("a1", "a2", "a3", "a4", "b1", "b2")}
    await asyncio.sleep(0)
    tasks["a3"].cancel()
    turns.release()
    tasks["a1"].cancel()  # Just as its turn has come.
    await asyncio.wait(tasks.values())
    await work("last")
    assert order == ["b1", "a2", "b2", "a4", "last"]


@contextlib.asynccontextmanager
async def busy(producer):
    """Every connection for requests is taken, and more calls wait, until the block ends."""
    over = asyncio.Event()
    calls = [start("a", producer.call(over.wait)) for _ in range(100)]
    await asyncio.sleep(0)
    yield
    over.set()
    await asyncio.gather(*calls)


async def test_probes_logs_and_the_lease_do_not_wait_behind_requests(redis_server, cell):
    worker, gateways = Hands(redis_server.url, cell), f"{Keys(cell).prefix}gateways"
    async with Producer(redis_server.url, cell) as producer, producer.submit(job(), CARD) as log:
        (claim,) = worker.claim_all()
        text = Text(0, "a" * 2**20)  # Too large to be published.
        async with busy(producer):
            lease = redis_server.client.zscore(gateways, producer.id)
            worker.say(claim, text, Done(3, 0, 1))
            assert text in await events_of(log)
            assert await producer.why_not_ready() is None
            await eventually(lambda: redis_server.client.zscore(gateways, producer.id) > lease)


async def test_waiting_is_an_outage_only_while_redis_answers_nobody(
    redis_server, cell, monkeypatch
):
    producer = Producer(redis_server.url, cell)
    monkeypatch.setattr(shard_client, "TIMEOUT", -0.7)  # A call has 0.3 s.
    await asyncio.gather(*(producer.call(lambda: asyncio.sleep(0.01)) for _ in range(800)))

    sent = []
    unanswered = (producer.call(lambda: sent.append(1) or asyncio.sleep(60)) for _ in range(800))
    errors = await asyncio.gather(*unanswered, return_exceptions=True)
    assert {error.event.code for error in errors} == {"redis_unavailable"}
    assert len(sent) == 16


async def test_stall_of_the_gateway_itself_is_no_outage(redis_server, cell, monkeypatch):
    producer = Producer(redis_server.url, cell)
    monkeypatch.setattr(shard_client, "TIMEOUT", -0.2)  # A call has 0.8 s.
    asyncio.get_running_loop().call_soon(time.sleep, 1)
    assert await producer.call(producer.client.ping)
    await producer.client.aclose()


async def test_request_that_leaves_before_its_turn_never_reaches_redis(redis_server, cell):
    request = job()
    async with Producer(redis_server.url, cell) as producer, busy(producer):
        leaving = asyncio.create_task(producer.submit(request, CARD).__aenter__())
        await asyncio.sleep(0)
        leaving.cancel()
    assert not redis_server.client.exists(Keys(cell).job(request.id))


def test_log_of_a_waiting_job_is_looked_at_soon_and_then_rarely():
    reader = LogReader("id", read_log=None)
    looks = [reader.tick() for _ in range(600)]
    assert looks[:2] == [False, True]
    assert 30 < sum(looks) < 50
    reader.suspect_gap()
    assert reader.tick()


async def test_error_in_a_script_is_not_taken_for_an_outage(redis_server, cell):
    redis_server.client.set(Keys(cell).queue("m"), "no stream")
    async with Producer(redis_server.url, cell) as producer:
        with structlog.testing.capture_logs() as logs, pytest.raises(RequestError) as raised:
            await producer.submit(job(), CARD).__aenter__()
    assert (raised.value.event.status, raised.value.event.code) == (500, "internal_error")
    assert "a command failed in Redis" in [entry["event"] for entry in logs]


async def test_upkeep_and_subscription_log_a_fault_and_go_on(redis_server, cell, monkeypatch):
    read_cards = Mock(side_effect=itertools.chain([KeyError()], itertools.repeat({})))
    monkeypatch.setattr(producer_module, "read_cards", read_cards)
    with structlog.testing.capture_logs() as logs:
        async with Producer(redis_server.url, cell) as producer:
            frames = Keys(cell).frames(producer.id)
            redis_server.client.publish(frames, b"bad")
            await eventually(lambda: read_cards.call_count > 1)
            await eventually(lambda: redis_server.client.publish(frames, b""))
    assert {entry.get("task") for entry in logs} >= {"models", "subscription"}
