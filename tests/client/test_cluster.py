"""Producers of batches, given a node of a cluster that does not hold the inbox."""

import json
import shutil
import subprocess

import pytest

from tailrace import BatchClient
from tailrace.protocol.queue.cluster import slot_of
from tests.cli.batch.support import Files, ids
from tests.support.inbox import StandIn, request

LINES = [request(str(number)) for number in range(10)]


@pytest.fixture
def home(redis_cluster, cell):
    return redis_cluster.master_of(slot_of(cell))


@pytest.fixture
def other(redis_cluster, home):
    return next(node for node in redis_cluster.masters if node is not home)


def test_client_follows_the_inbox_to_another_master(redis_cluster, home, other, cell):
    with BatchClient(other.url, cell) as client:
        client.submit("night", LINES[:5])
        redis_cluster.move_slot(slot_of(cell), other)
        client.submit("night", LINES[5:])
        with StandIn(other.url, cell):
            assert sorted(int(x.custom_id) for x in client.results("night")) == list(range(10))


def test_batch_run_answers_a_file(home, other, cell, tmp_path):
    files = Files(tmp_path, "--redis-url", other.url, "--cell", cell)
    files.write(LINES)
    with StandIn(home.url, cell):
        assert files.run().exit_code == 0
    assert ids(files.answers()) == list(range(10))


def test_redis_cli_adds_a_line_and_reads_its_result(home, other, cell):
    def run(*words):
        program = shutil.which("redis-cli") or "valkey-cli"
        return subprocess.check_output([program, "-c", "-p", str(other.port), *words], timeout=60)

    with StandIn(home.url, cell) as gateway:
        run("XADD", gateway.inbox, "*", "batch", "night", "line", json.dumps(LINES[3]))
        reply = run("XREAD", "BLOCK", "0", "STREAMS", f"{gateway.prefix}results:night", "0")
    assert json.loads(reply.splitlines()[-1])["custom_id"] == "3"
