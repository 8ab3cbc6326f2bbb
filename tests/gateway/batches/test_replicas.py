"""What a client is told of a batch is on Redis's replica, so no failover can take it back."""

import asyncio
import contextlib
import signal

import pytest

from tailrace import AsyncBatchClient
from tailrace.protocol.queue import replicas
from tailrace.protocol.queue.cell import Keys
from tests.gateway.batches.support import CHAT_PATH, line
from tests.gateway.support import until
from tests.support.processes import RedisServer, wait_until


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folders = [tmp_path_factory.mktemp(name) for name in ("master", "replica")]
    with (
        RedisServer(folders[0], "--repl-diskless-sync-delay", 0) as master,
        RedisServer(folders[1], "--replicaof", "127.0.0.1", master.port) as replica,
    ):
        wait_until(lambda: master.client.info().get("slave0", {}).get("state") == "online")
        yield master, replica


@pytest.fixture
def redis_server(pair):
    return pair[0]


@contextlib.contextmanager
def stopped(server):
    server.popen.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.popen.send_signal(signal.SIGCONT)


@pytest.fixture
def held_back(pair):
    master, replica = pair

    async def until_the_replica_has_it(call):
        with stopped(replica):
            task = asyncio.ensure_future(call)
            await until(
                lambda: (
                    task.done()
                    or any(
                        x["cmd"] == "wait" and "b" in x["flags"]
                        for x in master.client.client_list()
                    )
                )
            )
            assert not task.done()
        return await task

    return until_the_replica_has_it


async def test_lines_and_results_wait_for_the_replica(pair, cell, held_back):
    (master, replica), prefix = pair, Keys(cell).prefix
    async with AsyncBatchClient(master.url, cell) as client:
        assert await held_back(client.submit("b", [line("a")])) == 1
        assert replica.client.xlen(f"{prefix}inbox") == 1

        result = '{"id": "r", "custom_id": "a", "response": null, "error": null}'
        master.client.xadd(f"{prefix}results:b", {"line": result})
        results = client.results("b", 1, delete=True)
        assert (await held_back(anext(results))).custom_id == "a"
        assert await held_back(anext(results, None)) is None
        assert replica.client.xlen(f"{prefix}results:b") == 0


async def test_a_dead_replica_is_not_waited_for_indefinitely(pair, cell, monkeypatch):
    monkeypatch.setattr(replicas, "LONGEST_WAIT", 0.3)
    monkeypatch.setattr(replicas, "_WAIT", 50)
    master, replica = pair
    with stopped(replica):
        async with AsyncBatchClient(master.url, cell) as client:
            assert await client.submit("b", [line("a")]) == 1
    assert master.client.xlen(f"{Keys(cell).prefix}inbox") == 1


async def test_a_file_a_batch_and_its_end_wait_for_the_replica(
    gateway, worker, redis_server, cell, held_back
):
    sdk = gateway.sdk
    file = await held_back(sdk.files.create(file=("in.jsonl", line("a")), purpose="batch"))
    terms = {"input_file_id": file.id, "endpoint": CHAT_PATH, "completion_window": "24h"}
    batch = await held_back(sdk.batches.create(**terms))
    await until(
        lambda: redis_server.client.hget(f"{Keys(cell).prefix}batch:{batch.id}", "ended_at")
    )
    assert (await held_back(sdk.batches.retrieve(batch.id))).status == "completed"
