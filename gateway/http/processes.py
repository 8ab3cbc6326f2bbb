"""What the processes of one gateway share: its listening sockets, and its counts of requests."""

from __future__ import annotations

import collections
import contextlib
import errno
import itertools
import json
import mmap
import os
import socket
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import SetupError

_VARIABLE = "_TAILRACE_GATEWAY_PROCESS"
_STATUSES = 600
_MOST_ROUTES = 128
_ROW = 1 + _MOST_ROUTES * _STATUSES  # A process's id, and its count for each route and status.
_CELL = 8  # Bytes.


class ProcessTable:
    """A row of shared memory for each process, which it alone writes to, and its successor next."""

    def __init__(self, file: int) -> None:
        self.file = file
        cells = memoryview(mmap.mmap(file, 0)).cast("Q")
        self.rows = [cells[start : start + _ROW] for start in range(0, len(cells), _ROW)]

    @property
    def pids(self) -> list[int]:
        """Of each process, or 0 until it listens."""
        return [row[0] for row in self.rows]

    def set_pid(self, number: int, pid: int) -> None:
        self.rows[number][0] = pid


@dataclass(frozen=True)
class GatewayProcess:
    """One process's place in its gateway."""

    number: int
    sockets: Sequence[socket.socket]
    table: ProcessTable

    @property
    def descriptors(self) -> list[int]:
        return [self.table.file, *(each.fileno() for each in self.sockets)]

    @property
    def variables(self) -> dict[str, str]:
        """By which a child that inherits `descriptors` finds its place."""
        return {_VARIABLE: json.dumps([self.number, *self.descriptors])}

    @classmethod
    def inherited(cls) -> GatewayProcess | None:
        if not (given := os.environ.pop(_VARIABLE, None)):
            return None
        number, table, *sockets = json.loads(given)
        for descriptor in (table, *sockets):
            os.set_inheritable(descriptor, False)  # Or a reply's process would hold the port.
        return cls(number, [socket.socket(fileno=each) for each in sockets], ProcessTable(table))


class RequestCounts:
    """How many requests the whole gateway has answered, by route and status."""

    def __init__(self, routes: Iterable[str], process: GatewayProcess | None) -> None:
        self._routes = sorted(set(routes))
        assert len(self._routes) <= _MOST_ROUTES
        self._starts = {route: 1 + index * _STATUSES for index, route in enumerate(self._routes)}
        self._rows = (
            process.table.rows if process else [memoryview(bytearray(_ROW * _CELL)).cast("Q")]
        )
        self._own = self._rows[process.number if process else 0]

    def add(self, route: str, status: int) -> None:
        self._own[self._starts[route] + status] += 1

    def read(self) -> collections.Counter[tuple[str, int]]:
        counts: collections.Counter[tuple[str, int]] = collections.Counter()
        for row in self._rows:
            for route, start in self._starts.items():
                cells = row[start : start + _STATUSES]
                for status in itertools.compress(range(_STATUSES), cells):
                    counts[route, status] += cells[status]
        return counts


@contextlib.contextmanager
def gateway_processes(settings: GatewaySettings) -> Iterator[list[GatewayProcess]]:
    """Bind the port, and make a place for each process.

    All accept from the same sockets. With SO_REUSEPORT, connections would wait for a process that
    has died, and a second gateway could take the port too.
    """
    with contextlib.ExitStack() as stack:
        try:
            sockets = [stack.enter_context(each) for each in _bind(settings.host, settings.port)]
        except (OSError, OverflowError, UnicodeError) as error:
            raise cannot_listen(settings, error) from None
        file = stack.enter_context(_shared_file())
        file.truncate(settings.processes * _ROW * _CELL)
        table = ProcessTable(file.fileno())
        yield [GatewayProcess(number, sockets, table) for number in range(settings.processes)]


def cannot_listen(settings: GatewaySettings, error: Exception) -> SetupError:
    if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
        reason = "the port is in use; stop what holds it, or choose another with --port"
    else:
        reason = f"{error}; check --host and --port"
    return SetupError(f"Cannot listen on {settings.host}:{settings.port}: {reason}")


def _shared_file() -> IO[bytes]:
    if sys.platform == "linux":  # It needs no folder that can be written to, nor room on a disk.
        return os.fdopen(os.memfd_create("tailrace-gateway"), "r+b")
    return tempfile.TemporaryFile()


def _bind(host: str, port: int) -> Iterator[socket.socket]:
    """A socket for each of the host's addresses. None listens until a process is ready."""
    found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    addresses = dict.fromkeys((family, address) for family, *_, address in found)
    for family, address in addresses:
        with contextlib.ExitStack() as on_error:
            try:
                listener = on_error.enter_context(socket.socket(family))
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
                if family == socket.AF_INET6:
                    listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, True)
                listener.bind(address)
            except OSError as error:
                is_optional = family == socket.AF_INET6 and socket.AF_INET in dict(addresses.keys())
                if is_optional and error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                    continue  # IPv6 is switched off, though `localhost` still has such an address.
                raise
            on_error.pop_all()
        yield listener
