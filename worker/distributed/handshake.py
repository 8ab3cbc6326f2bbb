"""Connections between nodes, whose ends each prove that they know the group's secret.

Node 0 sends a challenge, the other node answers with a proof and a challenge of its own, and only
then does node 0 give its proof. So all that a stranger gets is random bytes, and all that is read
of it is 64 bytes, which are compared and never parsed.
"""

import hashlib
import hmac
import os
import secrets
import selectors
import socket
from ipaddress import ip_address
from typing import Any, Self

import structlog

from tailrace.protocol.errors import SetupError

GREETING = b"tailrace node 1\n"
MOST_UNPROVEN = 128  # Connections. One more closes the oldest, so silent ones keep nobody out.
TIMEOUT = 10.0  # Seconds that an answer may take.
_SIZE = 32  # Bytes in a challenge, and in a proof.

log = structlog.get_logger()


class Secret:
    """What the nodes of a group know, and nobody else."""

    def __init__(self, text: str) -> None:
        # A proof lets its reader try guesses at leisure, so each is made to cost.
        self._key = hashlib.scrypt(text.encode(), salt=GREETING, n=2**14, r=8, p=1)

    def proofs(self, challenges: bytes, caller: tuple[Any, ...]) -> tuple[bytes, bytes]:
        """The caller's and node 0's. With the caller's address in them, they cannot be relayed."""
        about = challenges + f"{caller[0].partition('%')[0]} {caller[1]}".encode()
        first, second = (hmac.digest(self._key, role + about, "sha256") for role in (b"1", b"0"))
        return first, second


class Listener:
    """Node 0's port, which hands out only the connections that have proved themselves."""

    def __init__(self, host: str, port: int, secret: Secret) -> None:
        try:
            family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            _check_reach(host, str(address[0]))
            self._server = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", None)
            cause = os.strerror(number) if number and number > 0 else "unknown host"
            raise SetupError(
                f"Cannot listen on {host}:{port}: {cause}; --master-addr must be an address of "
                "node 0, and --master-port free there"
            ) from error
        self._server.setblocking(False)
        self.address = self._server.getsockname()[0]
        self._secret = secret
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)
        # Our challenge, and then what has come of the answer. The oldest is first.
        self._unproven: dict[socket.socket, bytearray] = {}
        self._has_warned = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._selector.close()
        for each in (self._server, *self._unproven):
            each.close()

    def accept(self) -> socket.socket:
        while True:
            ready = {key.fileobj for key, _ in self._selector.select()}
            for connection in [each for each in self._unproven if each in ready]:
                try:
                    if self._is_proven(connection):
                        return self._forget(connection)
                except (OSError, EOFError):
                    self._forget(connection).close()
            if self._server in ready:
                self._challenge()

    def _challenge(self) -> None:
        try:
            connection, _ = self._server.accept()
        except (BlockingIOError, ConnectionError):  # It has gone again.
            return
        if len(self._unproven) == MOST_UNPROVEN:
            self._forget(next(iter(self._unproven))).close()
        connection.setblocking(False)
        challenge = secrets.token_bytes(_SIZE)
        try:
            connection.sendall(GREETING + challenge)
        except OSError:
            connection.close()
            return
        self._unproven[connection] = bytearray(challenge)
        self._selector.register(connection, selectors.EVENT_READ)

    def _is_proven(self, connection: socket.socket) -> bool:
        """Reads what has come. It raises once there can be no proof."""
        said = self._unproven[connection]
        said += _some(connection, 3 * _SIZE - len(said))
        if len(said) < 3 * _SIZE:
            return False
        caller = connection.getpeername()
        theirs, ours = self._secret.proofs(bytes(said[:-_SIZE]), caller)
        if hmac.compare_digest(said[-_SIZE:], theirs):
            connection.sendall(ours)
            return True
        if not self._has_warned:  # Or a stranger could fill the log.
            log.warning("refused a connection that lacks --node-secret", address=caller[0])
            self._has_warned = True
        connection.sendall(bytes(_SIZE))
        raise PermissionError

    def _forget(self, connection: socket.socket) -> socket.socket:
        self._selector.unregister(connection)
        del self._unproven[connection]
        return connection


def _check_reach(host: str, address: str) -> None:
    """Many systems map their own name to loopback, where node 0 would wait for ever."""
    if ip_address(address).is_loopback and host not in (address, "localhost"):
        raise SetupError(
            f"--master-addr {host} is {address} on this machine, which no other can reach; give "
            "its address on the nodes' network"
        )


def connect(host: str, port: int, secret: Secret) -> socket.socket:
    """To node 0. After an `OSError` or an `EOFError`, another try may succeed."""
    with socket.create_connection((host, port), TIMEOUT) as connection:
        if _exactly(connection, len(GREETING)) != GREETING:
            raise ConnectionError("another program answers there")
        challenges = _exactly(connection, _SIZE) + secrets.token_bytes(_SIZE)
        ours, theirs = secret.proofs(challenges, connection.getsockname())
        connection.sendall(challenges[_SIZE:] + ours)
        if not hmac.compare_digest(_exactly(connection, _SIZE), theirs):
            raise SetupError(
                f"Node 0 at {host}:{port} has another --node-secret, or is behind a proxy or NAT; "
                "give all nodes the same secret, and a direct route to each other"
            )
        return connection.dup()


def _some(connection: socket.socket, most: int) -> bytes:
    if not (data := connection.recv(most)):
        raise EOFError("the connection was closed")
    return data


def _exactly(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += _some(connection, size - len(data))
    return data
