"""`X-Show-Workers`, with the test itself playing two workers."""

import asyncio
import re

import pytest

from tailrace.protocol import events as ev
from tailrace.protocol.jobs import Priority, decode_job
from tailrace.protocol.queue.cell import Keys
from tailrace.protocol.queue.consumer import Consumer, FreeCapacity
from tests.gateway import script
from tests.gateway.support import CHAT, CHAT_PATH, MODEL, also_on_a_cluster, until

SHOWN = {"X-Show-Workers": "true"}
MARK = re.compile(rb": worker (\w+)\n")


@pytest.fixture
def workers(deployment, cell):
    options = {"names": [MODEL], "fingerprint": "scripted", "max_model_len": 512, "lease": 60}
    pair = [Consumer(deployment.url, cell, shard=deployment.workers_shard, **options) for _ in "ab"]
    Consumer(deployment.url, cell, shard=deployment.home, **options).announce()
    if not deployment.workers_shard.is_home:
        pair[0].heartbeat(1)  # Or the gateway would not know where the workers are.
    return pair


async def start(gateway, worker, headers):
    body = CHAT | {"stream": True}
    reply = asyncio.ensure_future(gateway.http.post(CHAT_PATH, json=body, headers=headers))
    taken = []
    await until(lambda: taken.extend(worker.take() or ()) or taken)
    worker.offer(taken[0], script.records(decode_job(taken[1]))[0][0])
    return await reply


def shift(worker, *texts, ends=False):
    (claim,) = worker.claim([FreeCapacity(1, 1000)] * len(Priority))
    claim.replay()
    for text in texts:
        claim.add([ev.Text(0, text)])
    if ends:
        claim.add([ev.Finish(0, "stop"), ev.Done(1, 0, 1)])
    worker.commit([claim])
    if not ends:
        worker.release([claim])


def story(data):
    """Workers' ids and texts, in the order of the stream."""
    found = re.findall(rb': worker (\w+)\n|"content":"([^"]+)"', data)
    return [(worker or text).decode() for worker, text in found]


@also_on_a_cluster
@pytest.mark.parametrize("is_read_at_once", [True, False])
async def test_each_worker_is_named_before_its_first_event(start_gateway, workers, is_read_at_once):
    (first, second), gateway = workers, await start_gateway()
    response = await start(gateway, first, SHOWN | {"X-Resumable": "true"})
    shift(first, "a", "b")
    live = await response.content.readuntil(b'"b"') if is_read_at_once else b""
    shift(second)  # It writes nothing, so it is not named.
    shift(first, "c")
    shift(second, "d", "e", ends=True)
    live += await response.read()
    assert story(live) == [first.id, "a", "b", "c", second.id, "d", "e"]

    address = f"/v1/streams/{response.headers['X-Request-Id']}"
    assert await (await gateway.http.get(address)).read() == MARK.sub(b"", live)
    after = re.search(rb'"a".*\nid: (.*)\n', live)[1].decode()
    rest = await gateway.http.get(address, headers=SHOWN | {"Last-Event-ID": after})
    assert story(await rest.read()) == [first.id, "b", "c", second.id, "d", "e"]


async def test_heir_of_an_older_worker_is_named(start_gateway, workers, redis_server, cell):
    response = await start(await start_gateway(), workers[0], SHOWN)
    (claim,) = workers[0].claim([FreeCapacity(1, 1000)] * len(Priority))
    redis_server.client.hdel(Keys(cell).job(claim.job_id), "shifts")  # Such a worker notes none.
    claim.replay()
    claim.add([ev.Text(0, "a")])
    workers[0].commit([claim])
    await response.content.readuntil(b'"a"')
    workers[0].release([claim])
    shift(workers[1], "b", ends=True)
    assert story(await response.read()) == [workers[1].id, "b"]


async def test_a_client_that_does_not_ask_sees_no_sign_of_a_takeover(start_gateway, workers):
    response = await start(await start_gateway(), workers[0], {})
    shift(workers[0], "a")
    shift(workers[1], "b", ends=True)
    assert story(await response.read()) == ["a", "b"]


async def test_a_value_other_than_true_or_false_is_refused_by_name(gateway):
    response = await gateway.http.post(CHAT_PATH, json=CHAT, headers={"X-Show-Workers": "yes"})
    assert (response.status, (await response.json())["error"]["param"]) == (400, "X-Show-Workers")
