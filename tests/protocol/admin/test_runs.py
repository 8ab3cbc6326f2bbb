"""How `tailrace batch run` and the Python clients' runs appear in the snapshot."""

import asyncio
import contextlib
import errno
import json
import signal

import pytest

from tailrace import AsyncBatchClient, BatchClient
from tailrace.cli.batch.files import OutputFiles
from tailrace.protocol.admin import reader as batches
from tailrace.protocol.admin.client import AdminClient
from tailrace.protocol.queue.shards import Shards
from tests.cli.batch.support import Files
from tests.support.inbox import StandIn, request
from tests.support.processes import RedisServer, wait_until

LINES = [request(number, "" if number == 1 else "secret") for number in range(10)]


@pytest.fixture
def gateway(redis_server, cell):
    with StandIn(redis_server.url, cell) as gateway:
        yield gateway


@pytest.fixture
def files(tmp_path, redis_server, cell, gateway):
    files = Files(tmp_path, "--redis-url", redis_server.url, "--cell", cell)
    files.write(LINES)
    return files


@pytest.fixture
def client(redis_server, cell, gateway):
    with BatchClient(redis_server.url, cell) as client:
        yield client


@pytest.fixture
def shown(redis_server, cell):
    """The batches, newest first, as a key that made none of them sees them."""

    async def read():
        home = Shards(redis_server.url, cell).home
        async with home.connect_async() as client:
            admin = AdminClient(client, home)
            return (await batches.read_batches(admin, "another key"))[1]

    return lambda: asyncio.run(read())


def figures(batch):
    return batch.status, batch.done, batch.total, batch.failed


def test_the_command_shows_the_whole_files_counts_and_each_ending(files, gateway, shown):
    files.write([*LINES, "broken"])
    gateway.quota = 4
    with files.start() as first:
        first.wait_until(lambda: list(map(figures, shown())) == [("in_progress", 5, 11, 2)])
        first.popen.send_signal(signal.SIGINT)
        assert first.popen.wait(30) == 130
    gateway.quota = 10
    assert files.run().exit_code == 3
    second, first = shown()
    assert (figures(first), first.reason) == (("cancelled", 5, 11, 2), "It was interrupted")
    assert (figures(second), second.reason) == (("completed", 11, 11, 2), None)


def test_a_killed_command_has_failed_once_it_has_been_silent(files, gateway, shown, monkeypatch):
    gateway.quota = 0
    with files.start() as run:
        run.wait_until(shown)
    assert figures(*shown()) == ("in_progress", 0, 10, 0)
    monkeypatch.setattr(batches, "_LONGEST_SILENCE", 0)
    (batch,) = shown()
    assert (batch.status, "killed" in batch.reason) == ("failed", True)


def test_a_command_that_cannot_write_says_so_and_names_no_file(files, shown, monkeypatch):
    def record(ledger, results):
        raise OSError(errno.ENOSPC, "secret", ledger.output)

    monkeypatch.setattr(OutputFiles, "record", record)
    assert files.run().exit_code == 1
    (batch,) = shown()
    assert batch.status == "failed"
    assert batch.reason == "It could not read or write: No space left on device"


def test_a_command_whose_input_changes_says_so(files, shown, monkeypatch):
    monkeypatch.setattr(OutputFiles, "begin", lambda *_: files.write(LINES[:1]))
    assert files.run().exit_code == 1
    (batch,) = shown()
    assert (batch.status, batch.reason) == ("failed", "Its input changed while it was read")


@pytest.mark.parametrize(("source", "total", "may_grow"), [(list, 10, False), (iter, 4, True)])
def test_a_clients_total_is_known_if_its_requests_have_a_length(
    client, shown, source, total, may_grow
):
    with contextlib.closing(client.run(source(LINES), max_lines=4)) as results:
        next(results)
        wait_until(lambda: [(b.total, b.may_grow) for b in shown()] == [(total, may_grow)])
        list(results)
    (batch,) = shown()
    assert (figures(batch), batch.may_grow) == (("completed", 10, 10, 1), False)


def test_a_clients_error_is_named_without_its_message(client, shown):
    def requests():
        yield LINES[0]
        raise KeyError("secret")

    with pytest.raises(KeyError):
        list(client.run(requests()))
    assert [(b.status, b.reason) for b in shown()] == [("failed", "Its program raised KeyError")]


def test_an_async_run_that_is_closed_early_was_cancelled(redis_server, cell, gateway, shown):
    async def take_one():
        async with (
            AsyncBatchClient(redis_server.url, cell) as client,
            contextlib.aclosing(client.run(LINES, max_lines=1)) as results,
        ):
            await anext(results)

    asyncio.run(take_one())
    assert figures(*shown()) == ("cancelled", 1, 10, 0)


def test_reports_are_few_and_expire_and_unreadable_ones_are_left_out(client, gateway, shown):
    for _ in range(52):
        list(client.run([]))
    redis, keys = gateway.redis, [f"{gateway.prefix}runs", f"{gateway.prefix}runs:reported"]
    assert (redis.hlen(keys[0]), redis.zcard(keys[1])) == (50, 50)
    assert min(map(redis.ttl, keys)) > 0
    (first, report), (second, _), *_ = redis.hgetall(keys[0]).items()
    newer = json.dumps(json.loads(report) | {"format": 2})
    redis.hset(keys[0], mapping={first: newer, second: "{"})
    assert len(shown()) == 48


def test_a_user_who_may_not_report_still_runs(tmp_path):
    keys = [f"~tailrace:{{main}}:{key}" for key in ("inbox", "backlog", "results:*", "producer:*")]
    with RedisServer(tmp_path) as server, StandIn(server.url, "main"):
        server.client.execute_command("ACL", "SETUSER", "few", "on", ">pass", "+@all", *keys)
        with BatchClient(server.url.replace("//", "//few:pass@")) as client:
            assert len(list(client.run(LINES))) == 10
