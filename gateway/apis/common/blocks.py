"""The state machine behind Messages and Responses, whose replies are a row of blocks.

One block is open at a time. A stream sends each step that the events cause, and a whole reply
takes the same steps and sends what they built, so the two cannot differ.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from tailrace.gateway.apis.common.api import ReplyMeta, ReplyStream
from tailrace.gateway.http.bodies import Json, dump
from tailrace.protocol.events import (
    Accepted,
    Arguments,
    CallEnd,
    CallStart,
    Done,
    Event,
    Failed,
    Finish,
    Reasoning,
    Text,
    Tokens,
)

Opener = Text | Reasoning | CallStart


class ReplyBlock(ABC):
    """One run of text or reasoning, or one call. Each method returns the events to send."""

    @abstractmethod
    def open(self) -> list[Json]: ...

    @abstractmethod
    def add(self, text: str) -> list[Json]: ...

    @abstractmethod
    def close(self, complete: bool) -> list[Json]: ...


class BlocksReply(ReplyStream):
    """A reply that is built block by block. A subclass gives the events of its own API."""

    finish: Finish
    body: Json  # The whole reply, once `end` has run.

    _block: ReplyBlock | None = None
    _opened_by: type[Opener] | None = None

    @abstractmethod
    def __init__(self, meta: ReplyMeta, view: Any) -> None: ...

    @abstractmethod
    def begin(self, accepted: Accepted) -> list[Json]: ...

    @abstractmethod
    def new_block(self, opener: Opener) -> ReplyBlock: ...

    @abstractmethod
    def end(self, done: Done) -> list[Json]: ...

    @abstractmethod
    def fail(self, failure: Failed) -> list[Json]: ...

    def frames(self, event: Event) -> Sequence[bytes]:
        return [self.encode(step) for step in self.steps(event)]

    def encode(self, step: Json) -> bytes:
        return frame(step)

    @classmethod
    def fold(cls, meta: ReplyMeta, view: Any, events: Sequence[Event]) -> Json:
        """The whole reply."""
        reply = cls(meta, view)
        for event in events:
            reply.steps(event)
        return reply.body

    def steps(self, event: Event) -> list[Json]:
        if type(event) is Tokens:
            return []
        if isinstance(event, Text | Reasoning | Arguments):
            steps = []
            if not isinstance(event, Arguments) and type(event) is not self._opened_by:
                steps = self._open(event)
            assert self._block is not None
            return steps + self._block.add(event.text)
        if isinstance(event, CallStart):
            return self._open(event)
        if isinstance(event, CallEnd):
            return self._close(complete=True)
        if isinstance(event, Finish):
            self.finish = event
            return self._close(event.reason != "length" and self._opened_by is not CallStart)
        if isinstance(event, Accepted):
            return self.begin(event)
        if isinstance(event, Done):
            return self.end(event)
        return self.fail(event) if isinstance(event, Failed) else []

    def _open(self, opener: Opener) -> list[Json]:
        steps = self._close(complete=self._opened_by is not CallStart)
        self._block, self._opened_by = self.new_block(opener), type(opener)
        return steps + self._block.open()

    def _close(self, complete: bool) -> list[Json]:
        block, self._block, self._opened_by = self._block, None, None
        return block.close(complete) if block else []


def frame(step: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (step["type"].encode(), dump(step))
