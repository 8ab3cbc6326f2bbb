"""How the processes of a group talk, on one machine or between two. Nothing is pickled."""

import socket
from multiprocessing.connection import Connection
from typing import Self, TypeVar

from msgspec import msgpack

Message = TypeVar("Message")


class Channel:
    """One end of a stream of messages in MessagePack, each decoded as the type that is expected.

    The other end's loss is an `OSError` or an `EOFError`.
    """

    def __init__(self, descriptor: int) -> None:
        frames = Connection(descriptor)  # Its own `send` and `recv` pickle, so they stay hidden.
        self.send_bytes, self.receive_bytes = frames.send_bytes, frames.recv_bytes
        self.poll, self.fileno, self.close = frames.poll, frames.fileno, frames.close

    @classmethod
    def over(cls, connection: socket.socket) -> Self:
        """Takes the socket over."""
        connection.setblocking(True)
        return cls(connection.detach())

    def send(self, message: object) -> None:
        self.send_bytes(msgpack.encode(message))

    def receive(self, decoder: "msgpack.Decoder[Message]", timeout: float | None = None) -> Message:
        if timeout is not None and not self.poll(timeout):
            raise TimeoutError(f"no word for {timeout:g} s")
        return decoder.decode(self.receive_bytes())
