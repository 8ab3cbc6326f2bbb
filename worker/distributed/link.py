"""The link between node 0 and another node, which makes their two private folders look like one.

The ranks of a machine meet in a folder, which holds their store and their progress. Links copy
both from node to node, so a rank need not know where the others are.
"""

import os
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, msgpack

from tailrace.worker.distributed.channel import Channel
from tailrace.worker.distributed.liveness import RankProgress
from tailrace.worker.distributed.store import StoreFiles

CUT_AFTER = 10  # Seconds without a packet. The kernel answers for a process that is merely busy.
FROZEN_AFTER = 120.0  # Seconds without a pulse, from a node whose kernel still answers.


class Pulse(Struct, tag=True):
    """What each end tells the other, several times a second."""

    progress: list[int]
    entries: dict[bytes, bytes]  # Of the store, that the other end may lack.
    serving: bool
    draining: bool


class End(Struct, tag=True):
    """A node's last word. It has no cause if the group has drained."""

    rank: int | None = None
    cause: str | None = None


_WORD: "msgpack.Decoder[Pulse | End]" = msgpack.Decoder(Pulse | End)


class Link:
    """One end. Its owner calls `exchange` over and over, and so does the other end's."""

    def __init__(self, channel: Channel, folder: Path, progress: RankProgress) -> None:
        self._channel = channel
        self._entries = StoreFiles(folder)
        self._progress = progress
        self._shared: set[bytes] = set()
        self._sending = threading.Lock()

    def exchange(self, *, serving: bool, draining: bool) -> Pulse | End:
        """Raises `OSError` or `EOFError` once the link is lost."""
        new = {name: self._entries.read(name) for name in self._entries.names() - self._shared}
        self._shared.update(new)
        self.send(Pulse(self._progress.snapshot(), new, serving, draining))
        word = self._channel.receive(_WORD, FROZEN_AFTER)
        if isinstance(word, Pulse):
            self._progress.merge(word.progress)
            self._shared.update(word.entries)
            for name, value in word.entries.items():
                self._entries.write(name, value)
        return word

    def send(self, word: Pulse | End) -> None:
        with self._sending, suppress(OSError):  # The other's last word may still wait to be read.
            self._channel.send(word)


def detect_cuts(channel: Channel) -> None:
    """Makes a link fail when its packets vanish, as they do with no reset if a cable is pulled."""
    assert sys.platform == "linux"
    with socket.socket(fileno=os.dup(channel.fileno())) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * CUT_AFTER)
