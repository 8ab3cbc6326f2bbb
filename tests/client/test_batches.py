import asyncio
import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tailrace import AsyncBatchClient, Backlog, BatchClient, TailraceError, Unreachable
from tailrace.client import runs
from tests.support.inbox import StandIn, request
from tests.support.processes import RedisServer, wait_until


def requests(count, **extra):
    return (request(str(number), **extra) for number in range(count))


def ids(results):
    return sorted(int(result.custom_id) for result in results)


@pytest.fixture
def gateway(redis_server, cell):
    with StandIn(redis_server.url, cell) as gateway:
        yield gateway


@pytest.fixture
def client(redis_server, cell):
    with BatchClient(redis_server.url, cell) as client:
        yield client


def test_lines_wait_for_a_gateway_and_each_gets_a_result(client, gateway):
    gateway.takes, gateway.quota, name = False, 0, "a b:{c}*"
    lines = [request(0), json.dumps(request("1")), json.dumps(request("2", "")).encode()]
    assert client.submit(name, lines) == 3
    assert client.backlog(name) == Backlog(inbox=3, unfinished=0)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(list, client.results(name))
        gateway.takes = True
        wait_until(lambda: client.backlog(name) == Backlog(inbox=0, unfinished=3))
        assert not reading.done()
        gateway.quota = 3
        results = reading.result(30)
    assert [(each.custom_id, each.ok) for each in results] == [
        ("0", True),
        ("1", True),
        ("2", False),
    ]
    assert list(client.results(name, 2)) == results[:2]


def test_a_result_is_deleted_only_after_its_reader_came_back(client, gateway):
    client.submit("n", requests(300))
    with contextlib.closing(client.results("n", delete=True)) as results:
        assert ids(next(results) for _ in range(3)) == [0, 1, 2]
    assert ids(client.results("n", delete=True)) == list(range(2, 300))
    assert not list(client.results("n"))


async def test_cancel_keeps_what_has_finished(redis_server, cell, gateway):
    gateway.quota = 1
    async with AsyncBatchClient(redis_server.url, cell) as client:
        await client.submit("n", requests(3))
        (first,) = [result async for result in client.results("n", 1, delete=True)]
        await client.cancel("n")
        rest = [result.error["code"] async for result in client.results("n")]
        assert await client.backlog("n") == (0, 0)
    assert first.ok
    assert rest == ["batch_cancelled"] * 2


@pytest.mark.parametrize("bound", [{"max_lines": 10}, {"max_bytes": 50_000}])
def test_run_draws_no_further_than_its_window(client, gateway, bound):
    drawn, done = [], []
    source = (drawn.append(line) or line for line in requests(100, padding="x" * 5000))
    for result in client.run(source, **bound):
        assert len(drawn) - len(done) <= 10
        done.append(result)
    assert ids(done) == list(range(100))
    assert not any(map(gateway.redis.xlen, gateway.redis.keys(f"{gateway.prefix}results:*")))


async def test_run_answers_repeated_and_broken_lines_too(redis_server, cell, gateway):
    async def source():
        for line in (request("a", "one"), "{", request("a", "two")):
            yield line

    async with AsyncBatchClient(redis_server.url, cell) as client:
        results = [result async for result in client.run(source())]
    texts = [result.response["body"]["choices"][0]["text"] for result in results if result.ok]
    assert texts == ["one", "two"]
    assert [result.error["code"] for result in results if not result.ok] == ["missing_custom_id"]


def test_closing_a_run_cancels_what_is_in_flight(client, gateway):
    gateway.quota = 1
    with contextlib.closing(client.run(requests(5))) as results:
        assert next(results).ok
    wait_until(lambda: not gateway.held)
    assert gateway.answered == ["0"]


async def test_a_lost_reply_neither_doubles_nor_loses_a_line(redis_server, cell):
    fates = ["reply lost", "request lost", "reply lost", "kept", "request lost", "reply lost"]

    async def relay(incoming, outgoing):
        replies, commands = await asyncio.open_connection("127.0.0.1", redis_server.port)

        async def carry_commands():
            while chunk := await incoming.read(2**16):
                if b"EVAL" in chunk and fates and fates[0] == "request lost":
                    fates.pop(0)
                    break
                commands.write(chunk)
            commands.close()

        carrying = asyncio.create_task(carry_commands())
        while chunk := await replies.read(2**16):
            if chunk.endswith(b"$-1\r\n") and fates and fates.pop(0) == "reply lost":
                break
            outgoing.write(chunk)
        outgoing.close()
        await carrying

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as proxy:
        url = f"redis://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        async with AsyncBatchClient(url, cell) as client:
            assert await client.submit("n", requests(600)) == 600
    entries = redis_server.client.xrange(f"tailrace:{{{cell}}}:inbox")
    assert not fates
    assert [json.loads(fields[b"line"]) for _, fields in entries] == list(requests(600))


@pytest.mark.parametrize("persists", ["yes", "no"])
def test_run_rides_out_a_restart_of_redis(tmp_path, monkeypatch, persists):
    monkeypatch.setattr(runs, "_LOST_AFTER", 0.2)
    with (
        RedisServer(tmp_path, "--appendonly", persists, "--appendfsync", "always") as server,
        StandIn(server.url, "main", takes=False) as gateway,
        BatchClient(server.url) as client,
        ThreadPoolExecutor() as pool,
    ):
        running = pool.submit(list, client.run(requests(30), max_lines=20))
        wait_until(lambda: server.client.xlen(gateway.inbox) == 20)
        server.kill()
        server.start()
        gateway.takes = True
        assert ids(running.result(30)) == list(range(30))
        assert sorted(map(int, gateway.taken)) == list(range(30))


def test_a_full_redis_is_waited_for_and_still_takes_a_cancellation(tmp_path):
    with (
        RedisServer(tmp_path, "--maxmemory", "1") as server,
        StandIn(server.url, "main") as gateway,
        BatchClient(server.url, patience=0.1) as hasty,
        BatchClient(server.url) as client,
        ThreadPoolExecutor() as pool,
    ):
        with pytest.raises(Unreachable, match="is full"):
            hasty.submit("n", requests(1))
        hasty.cancel("n")
        server.client.config_set("maxmemory", "4mb")
        server.client.setrange("ballast", 4 * 2**20, "x")
        with pytest.raises(Unreachable, match="is full"):
            list(hasty.run(requests(1)))
        refusals = server.client.info("errorstats")["errorstat_OOM"]["count"]
        submitting = pool.submit(client.submit, "n", requests(3))
        running = pool.submit(list, client.run([request("3"), request("4", "x" * 2**21)]))
        wait_until(
            lambda: server.client.info("errorstats")["errorstat_OOM"]["count"] > refusals + 3
        )
        server.client.delete("ballast")
        assert submitting.result(30) == 3
        assert ids(client.results("n")) == [0, 1, 2]
        codes = {each.custom_id: each.ok or each.error["code"] for each in running.result(30)}
        assert codes == {"3": True, "4": "line_too_large"}
        assert len(gateway.taken) == 4


def test_a_wrong_password_fails_at_once_and_an_absent_redis_in_the_end(tmp_path):
    with RedisServer(tmp_path, "--requirepass", "right") as server:
        url = f"redis://:sesame@127.0.0.1:{server.port}"
        with BatchClient(url) as client, pytest.raises(TailraceError, match="password") as refusal:
            client.backlog("n")
    with BatchClient(url, patience=0.1) as client, pytest.raises(Unreachable) as absence:
        client.backlog("n")
    assert "sesame" not in f"{refusal.value} {absence.value}"


def test_one_request_is_not_taken_for_many(client):
    with pytest.raises(TypeError, match="in a list"):
        client.submit("n", request("a"))


def test_a_script_needs_no_torch_and_may_exit_with_a_run_open(redis_server, cell, gateway):
    gateway.quota = 1
    script = (
        "import sys, tailrace;"
        f"run = tailrace.BatchClient({redis_server.url!r}, {cell!r}).run({list(requests(2))});"
        "assert next(run).ok and not {'torch', 'tailrace.gateway'} & set(sys.modules)"
    )
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, b"")
