"""Nodes as threads, on loopback."""

import contextlib
import secrets
import socket
import sys
import threading
from concurrent.futures import Future
from dataclasses import replace

import pytest
from structlog.testing import capture_logs

from tailrace.protocol.errors import SetupError
from tailrace.worker.distributed import handshake, rendezvous
from tailrace.worker.distributed.listeners import NewListeners
from tailrace.worker.distributed.messages import ANSWER
from tailrace.worker.settings import WorkerSettings
from tests.support.processes import free_port, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has several nodes")


def in_thread(function, *arguments):
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Group:
    """Of three nodes, with two ranks each."""

    def __init__(self, logs):
        self.logs = logs
        self.address = "127.0.0.1", free_port()
        self.settings = WorkerSettings(
            model="m",
            device="cpu",
            tensor_parallel_size=6,
            nnodes=3,
            master_port=self.address[1],
            node_secret=secrets.token_hex(32),
            hf_overrides={"a": 1, "b": 2},
        )

    def start(self, node, fingerprint="weights", terms=(), **changes):
        settings = replace(self.settings, node_rank=node, **changes)
        terms = rendezvous.terms_of(settings, fingerprint) | dict(terms)
        return in_thread(rendezvous.attend if node else rendezvous.gather, settings, terms)

    def await_line(self, event):
        wait_until(lambda: any(line["event"] == event for line in self.logs))

    def lead(self):
        leader = self.start(0)
        self.await_line("waiting for the other nodes")
        return leader

    def check_formed(self, leader, *others):
        """Each rank's commands reach that rank."""
        (network, peers), *others = (each.result(30) for each in (leader, *others))
        assert [each for each, _ in others] == [network] * 2
        for rank, channel in enumerate((x for peer in peers for x in peer.commands), 2):
            channel.send(rank)
        assert [x.receive(ANSWER, 10) for _, peer in others for x in peer.commands] == [2, 3, 4, 5]


@pytest.fixture
def group():
    with capture_logs() as logs:
        yield Group(logs)


def test_nodes_meet_in_any_order_and_then_the_port_is_closed(group):
    last = group.start(2, model="elsewhere", threads=3, hf_overrides={"b": 2, "a": 1})
    group.await_line("waiting for node 0")
    leader = group.lead()
    group.await_line("joined node 0")
    group.check_formed(leader, group.start(1), last)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(group.address)


def test_node_that_differs_is_refused_with_the_cause_and_the_group_still_forms(group):
    leader, first = group.lead(), group.start(1)
    group.await_line("joined node 0")
    for node, changes, cause in [
        (2, {"node_secret": secrets.token_hex(32)}, "has another --node-secret"),
        (2, {"fingerprint": "other"}, "weights is other on node 2 and weights on node 0"),
        (2, {"terms": {"the release": "0.0.1"}}, "the release is 0.0.1 on node 2"),
        (2, {"quantize": "int8"}, "--quantize is int8 on node 2 and unset on node 0"),
        (5, {"nnodes": 6}, "--nnodes is 6 on node 5 and 3 on node 0"),
        (1, {}, "another has joined as node 1"),
    ]:
        with pytest.raises(SetupError, match=cause):
            group.start(node, **changes).result(30)
    group.check_formed(leader, first, group.start(2))


def test_node_that_leaves_before_the_others_come_may_come_again(group):
    leader = group.lead()
    connection = handshake.connect(*group.address, handshake.Secret(group.settings.node_secret))
    terms = rendezvous.terms_of(group.settings, "weights")
    with contextlib.closing(rendezvous.Channel.over(connection)) as link:
        link.send({"node": 1, "connection": 0, "terms": terms, "addresses": []})
        group.await_line("a node has joined")
    group.check_formed(leader, group.start(1), group.start(2))


def test_stray_and_silent_connections_learn_nothing_and_keep_nobody_out(group):
    leader = group.lead()
    with contextlib.ExitStack() as stack:
        strays = [
            stack.enter_context(socket.create_connection(group.address, 10))
            for _ in range(handshake.MOST_UNPROVEN + 8)
        ]
        strays[-1].sendall(b"half")
        strays[-2].close()
        for talker in strays[-4:-2]:
            talker.sendall(bytes(64))
            heard = stack.enter_context(talker.makefile("rb")).read()
            assert heard == handshake.GREETING + heard[-64:-32] + bytes(32)
        group.check_formed(leader, group.start(1), group.start(2))
    assert sum("lacks --node-secret" in line["event"] for line in group.logs) == 1


@pytest.mark.parametrize("relays", [False, True], ids=["echoing", "relaying"])
def test_program_that_holds_node_0s_port_cannot_pass_for_it(group, relays):
    leader = group.lead()
    with (
        socket.create_server(("127.0.0.1", 0)) as impostor,
        socket.create_connection(group.address, 10) as real,
    ):
        misled = group.start(1, master_port=impostor.getsockname()[1])
        with impostor.accept()[0] as caller:
            caller.sendall(real.recv(100))
            real.sendall(answer := caller.recv(100))
            caller.sendall(real.recv(100) if relays else answer[32:])
            with pytest.raises(SetupError, match="another --node-secret"):
                misled.result(30)
    group.check_formed(leader, group.start(1), group.start(2))


def test_port_that_is_taken_is_reported(group):
    with socket.create_server(group.address), pytest.raises(SetupError, match="already in use"):
        group.start(0).result(30)


def test_name_that_means_loopback_on_node_0_alone_is_refused(group, monkeypatch):
    """Debian and Ubuntu give a machine's own name 127.0.1.1, where no other node could call."""
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *x, **y: resolve("127.0.1.1", *x, **y))
    with pytest.raises(SetupError, match=r"gpu-0 is 127\.0\.1\.1 on this machine"):
        group.start(0, master_addr="gpu-0").result(3)
    for host in ("localhost", "127.0.1.1"):
        with handshake.Listener(host, 0, None) as listener:
            assert listener.address == "127.0.1.1"


def test_new_listener_admits_only_the_given_addresses_and_keeps_its_connections():
    def call(server, source):
        return socket.create_connection(server.getsockname(), 0.2, (source, 0))

    with socket.create_server(("127.0.0.1", 0)) as earlier:
        listeners = NewListeners()
        with socket.create_server(("127.0.0.1", 0)) as server:
            listeners.admit_only(["::1", "127.0.0.2", "127.0.0.3"])
            with pytest.raises(TimeoutError):
                call(server, "127.0.0.4")
            with call(server, "127.0.0.2") as member, server.accept()[0] as accepted:
                call(server, "127.0.0.3").close()
                listeners.admit_only([])
                with pytest.raises(TimeoutError):
                    call(server, "127.0.0.2")
                member.sendall(b"still here")
                assert accepted.recv(100) == b"still here"
        call(earlier, "127.0.0.4").close()
