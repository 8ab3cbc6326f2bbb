"""How the nodes of a group find each other, in any order, and make sure that they are alike.

A node makes several connections to node 0: its link, and then one for each of its ranks' commands.
"""

import hashlib
import socket
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

import structlog
import torch
from msgspec import Struct, msgpack

from tailrace import kernels, worker
from tailrace.protocol.errors import SetupError
from tailrace.version import version
from tailrace.worker.distributed import handshake
from tailrace.worker.distributed.channel import Channel
from tailrace.worker.distributed.link import detect_cuts
from tailrace.worker.distributed.placement import Network, interface_of, rank_devices
from tailrace.worker.settings import WorkerSettings

# They shape a rank's share or its steps. Other flags are a node's own, or only node 0 reads them.
_SHARED_FLAGS = (
    "nnodes",
    "tensor_parallel_size",
    "hf_overrides",
    "dtype",
    "quantize",
    "kernels",
    "max_model_len",
    "kv_cache_size",
    "kv_cache_dtype",
    "host_cache_size",
    "expert_cache",
    "max_sequences",
    "max_step_tokens",
)
_RETRY_INTERVAL = 0.5  # Seconds.

Terms = dict[str, str]
"""What must be the same on all nodes, under the names that an error gives it."""

log = structlog.get_logger()


class Peer(NamedTuple):
    """The connections between node 0 and another node, at either end."""

    node: int  # At the far end.
    link: Channel
    commands: list[Channel]  # For each rank of the node that is not node 0.


class _Hello(Struct):
    """Opens each connection, and is answered with a refusal or `None`.

    Every release must be able to read it, so as to say that the releases differ.
    """

    node: int
    connection: int  # 0 for the link.
    terms: Terms
    addresses: list[str]


class _Welcome(Struct):
    """Sent over each link, once all nodes are there."""

    key: bytes
    members: list[str]


_HELLO, _WELCOME = msgpack.Decoder(_Hello), msgpack.Decoder(_Welcome)
_REFUSAL: "msgpack.Decoder[str | None]" = msgpack.Decoder(str | None)


def terms_of(settings: WorkerSettings, fingerprint: str) -> Terms:
    """`fingerprint` is the strict one, since every node's weights shape the blocks on a disk."""
    flags = {name: getattr(settings, name) for name in _SHARED_FLAGS}
    flags["hf_overrides"] = msgpack.decode(msgpack.encode(settings.hf_overrides, order="sorted"))
    return {
        "the release": f"{version()} ({source_digest()})",
        "torch": str(torch.__version__),
        "the device": rank_devices(settings)[0].partition(":")[0],
        "the fingerprint of the config and weights": fingerprint,
        "--disk-cache": "unset" if settings.disk_cache is None else "set",  # Paths may differ.
    } | {f"--{name.replace('_', '-')}": str(value or "unset") for name, value in flags.items()}


def source_digest() -> str:
    """All the commits between two releases have one version."""
    digest = hashlib.sha256()
    for folder in (*worker.__path__, *kernels.__path__):
        for path in sorted(Path(folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


def gather(settings: WorkerSettings, terms: Terms) -> tuple[Network, list[Peer]]:
    """For node 0. It waits until all the others are there, and then closes its port."""
    assert settings.node_secret
    secret = handshake.Secret(settings.node_secret)
    arrivals = _Arrivals(settings, terms)
    with handshake.Listener(settings.master_addr, settings.master_port, secret) as listener:
        log.info("waiting for the other nodes", address=listener.address, port=settings.master_port)
        while not arrivals.are_complete():
            connection = listener.accept()
            local = connection.getsockname()[0]
            with suppress(OSError, EOFError):  # If that node lives, it tries again.
                arrivals.take(connection)
    interface, addresses = interface_of(local)
    network = Network(interface=interface, members=[*addresses, *arrivals.addresses])
    for peer in arrivals.peers:
        with suppress(OSError):  # Its link is about to report the loss.
            peer.link.send(_Welcome(network.key, network.members))
    return network, arrivals.peers


class _Arrivals:
    """The nodes that have come so far. One that goes again leaves its place free."""

    def __init__(self, settings: WorkerSettings, terms: Terms) -> None:
        self._settings = settings
        self._terms = terms
        self._nodes: dict[int, tuple[Peer, list[str]]] = {}

    @property
    def peers(self) -> list[Peer]:
        return [self._nodes[node][0] for node in sorted(self._nodes)]

    @property
    def addresses(self) -> list[str]:
        return [address for _, addresses in self._nodes.values() for address in addresses]

    def are_complete(self) -> bool:
        self._drop_those_gone()
        ranks = self._settings.node_size + sum(len(peer.commands) for peer in self.peers)
        return ranks == self._settings.tensor_parallel_size

    def take(self, connection: socket.socket) -> None:
        channel = _channel(connection)
        hello = channel.receive(_HELLO, handshake.TIMEOUT)
        self._drop_those_gone()
        if refusal := self._refusal(hello):
            log.error("refused a node", node=hello.node, cause=refusal)
            channel.send(refusal)
        elif not hello.connection:
            detect_cuts(channel)
            channel.send(None)
            self._nodes[hello.node] = Peer(hello.node, channel, []), hello.addresses
            log.info("a node has joined", node=hello.node)
        elif hello.node in self._nodes:
            channel.send(None)
            self._nodes[hello.node][0].commands.append(channel)

    def _refusal(self, hello: _Hello) -> str | None:
        differences = [
            f"{name} is {hello.terms.get(name, 'unknown')} on node {hello.node} and {own} on node 0"
            for name, own in self._terms.items()
            if hello.terms.get(name) != own
        ]
        if differences:
            return f"{', and '.join(differences)}; start all nodes alike"
        if not hello.connection and hello.node in self._nodes:
            return f"another has joined as node {hello.node}; give each its own --node-rank"
        return None

    def _drop_those_gone(self) -> None:
        for peer in self.peers:
            if peer.link.poll():  # A node that waits says nothing, so this is its end.
                log.warning("a node has left", node=peer.node)
                del self._nodes[peer.node]


def attend(settings: WorkerSettings, terms: Terms) -> tuple[Network, Peer]:
    """For any other node. It waits until all are there, however often node 0 comes and goes."""
    assert settings.node_secret
    secret, last_cause = handshake.Secret(settings.node_secret), None
    while True:
        try:
            return _attend(settings, terms, secret)
        except (OSError, EOFError, UnicodeError) as error:
            if (cause := str(error) or "it has left") != last_cause:
                address, port = settings.master_addr, settings.master_port
                log.info("waiting for node 0", address=address, port=port, cause=cause)
            last_cause = cause
        time.sleep(_RETRY_INTERVAL)


def _attend(
    settings: WorkerSettings, terms: Terms, secret: handshake.Secret
) -> tuple[Network, Peer]:
    channels = []
    with ExitStack() as on_failure:
        for number in range(1 + settings.node_size):
            connection = handshake.connect(settings.master_addr, settings.master_port, secret)
            interface, addresses = interface_of(connection.getsockname()[0])
            channels.append(channel := on_failure.enter_context(closing(_channel(connection))))
            channel.send(_Hello(settings.node_rank, number, terms, addresses))
            if refusal := channel.receive(_REFUSAL, handshake.TIMEOUT):
                raise SetupError(f"Node 0 refuses this node: {refusal}")
        link, *commands = channels
        detect_cuts(link)
        log.info("joined node 0", node=settings.node_rank)
        welcome = link.receive(_WELCOME)
        on_failure.pop_all()
    return Network(welcome.key, interface, welcome.members), Peer(0, link, commands)


def _channel(connection: socket.socket) -> Channel:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Channel.over(connection)
