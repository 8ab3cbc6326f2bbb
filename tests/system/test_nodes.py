"""A group on several machines answers as one rank does, and lives and dies as one process would."""

import secrets
import signal
import socket
import sys
from functools import partial
from pathlib import Path

import openai
import psutil
import pytest

from tailrace.worker.distributed import link
from tailrace.worker.distributed.liveness import FAILURE
from tests.cli.support import running
from tests.support import faulty_ranks
from tests.support.checkpoints import tiny_checkpoint
from tests.support.deployment import Deployment, Service
from tests.support.namespaces import Network
from tests.support.processes import RedisServer, free_port, wait_until
from tests.support.restarting import run_once

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has several nodes")

OPTIONS = ["--dtype", "float32", "--lease", 1, "--kv-cache-size", "8MiB", "--grace-period", 120]
GREEDY = {"temperature": 0, "extra_body": {"ignore_eos": True}}
ANSWER, LONG_ANSWER = 20, 600
SECRET = secrets.token_hex(32)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, smol):
    folder = tmp_path_factory.mktemp("nodes")
    path = folder / "redis.sock"  # A path is the same in every network namespace.
    with (
        RedisServer(folder, "--unixsocket", path),
        Deployment(folder, f"unix://{path}", "nodes") as fleet,
    ):
        fleet.model = tiny_checkpoint(folder / "model", "deepseek_v3", tokenizer=smol)
        fleet.front = fleet.gateway()
        fleet.worker(fleet.model, *OPTIONS, name="one").wait_ready()
        fleet.front.wait_ready()
        fleet.uninterrupted = tokens(stream(fleet, "one", length=LONG_ANSWER))
        assert len(fleet.uninterrupted) == LONG_ANSWER
        yield fleet


def stream(fleet, name, prompt=(7, 8, 9), length=ANSWER):
    return fleet.front.client.completions.create(
        model=name, prompt=list(prompt), max_tokens=length, logprobs=0, stream=True, **GREEDY
    )


def tokens(chunks):
    scores = (chunk.choices[0].logprobs for chunk in chunks)
    return [token for score in scores if score for token in score.tokens]


def flags(node, address, port, ranks=2):
    group = ["--tensor-parallel-size", ranks, "--nnodes", 2, "--node-secret", SECRET]
    return [*OPTIONS, *group, "--node-rank", node, "--master-addr", address, "--master-port", port]


def await_line(service, event):
    return service.wait_until(lambda: service.logged(event))[0]


def processes(node):
    return [psutil.Process(pid) for pid in await_line(node, "ranks started")["pids"]]


def impatient(arguments):
    link.CUT_AFTER = 2
    run_once(arguments)


def test_group_over_two_hosts_keeps_strangers_out_and_loses_no_token_to_a_cut(
    fleet, cell, tmp_path
):
    with Network() as network:
        near, far = network.hosts
        options = partial(flags, address=near.address, port=29501)

        def start(node):
            main = network.hosts[node].running(impatient)
            return fleet.worker(fleet.model, *options(node), name=cell, main=main)

        leader = start(0)
        await_line(leader, "waiting for the other nodes")
        with far.connect(near.address, 29501), far.connect(near.address, 29501) as stray:
            stray.sendall(b"GET / HTTP/1.1\r\n" * 8)
            follower = start(1)
            await_line(follower, "node ready")
        assert tokens(stream(fleet, cell)) == fleet.uninterrupted[:ANSWER]

        everyone = processes(leader) + processes(follower)
        sockets = [each for process in everyone for each in listening(process)]
        assert len(sockets) == 2  # Gloo's, on each rank.
        for host, (address, port) in zip((far, near), sockets, strict=True):
            with pytest.raises(TimeoutError):
                host.connect(address, port, timeout=0.3)

        chunks = stream(fleet, cell, length=LONG_ANSWER)
        first = next(chunks)
        with network.cut():
            assert (leader.popen.wait(30), follower.popen.wait(30)) == (1, 1)
            wait_until(lambda: not running(everyone))
        for node, other in ((leader, 1), (follower, 0)):
            (line,) = node.logged(FAILURE)
            assert line["cause"].startswith(f"the link to node {other} is lost")
        with fleet.worker(fleet.model, *OPTIONS, name=cell) as standby:
            assert tokens([first, *chunks]) == fleet.uninterrupted
            assert standby.logged("job resumed")

        # It forms again, now with node 1 first, and under `serve`.
        arguments = ["serve", fleet.model, *options(1), "--headless", "--data-dir", tmp_path / "d"]
        with Service(tmp_path / "serve.log", arguments, main=far.running()) as follower:
            await_line(follower, "waiting for node 0")
            leader = start(0).wait_ready()
            await_line(follower, "node ready")
            assert not (tmp_path / "d").exists()
            assert not follower.logged("gateway listening")
            assert tokens(stream(fleet, cell)) == fleet.uninterrupted[:ANSWER]
            follower.signal(signal.SIGTERM)
            assert (leader.popen.wait(60), follower.popen.wait(60)) == (0, 0)
            assert not leader.logged(FAILURE) + follower.logged(FAILURE)


def listening(process):
    """psutil would look in this process's own namespace."""
    own = {x.readlink().name for x in Path(f"/proc/{process.pid}/fd").iterdir() if x.exists()}
    for line in Path(f"/proc/{process.pid}/net/tcp").read_text().splitlines()[1:]:
        _, local, _, state, *_, inode = line.split()[:10]
        if state == "0A" and f"socket:[{inode}]" in own:
            address, port = (int(part, 16) for part in local.split(":"))
            yield socket.inet_ntoa(address.to_bytes(4, sys.byteorder)), port


def test_four_ranks_on_two_nodes_outlive_a_bad_request_and_name_a_rank_that_dies(fleet, cell):
    options = partial(flags, address="127.0.0.1", port=free_port(), ranks=4)
    nodes = [
        fleet.worker(fleet.model, *options(n), name=cell, main=faulty_ranks.lead_ahead)
        for n in (0, 1)
    ]
    assert await_line(nodes[1], "node ready")["ranks"] == [2, 3]
    mate = stream(fleet, cell)
    with pytest.raises(openai.APIError):
        tokens(stream(fleet, cell, [faulty_ranks.BAD_FOR_ALL] * 3))
    assert tokens(mate) == fleet.uninterrupted[:ANSWER]

    everyone = processes(nodes[0]) + processes(nodes[1])
    everyone[-1].kill()
    assert [node.popen.wait(60) for node in nodes] == [1, 1]
    wait_until(lambda: not running(everyone))
    assert [line["rank"] for node in nodes for line in node.logged(FAILURE)] == [3, 3]
