"""From a log's records to a stream's bytes: event ids, and skipping what a client already has."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from tailrace.gateway.apis.base import ReplyStream
from tailrace.gateway.bodies import invalid
from tailrace.protocol.errors import RequestError
from tailrace.protocol.events import Failed, Terminal
from tailrace.protocol.json_text import escape_line_breaks
from tailrace.protocol.records import Record
from tailrace.protocol.shifts import WorkerTracker

LAST_EVENT_ID = "Last-Event-ID"

_TAG_LENGTH = 8  # Of the job's id, to tell another stream's event from a log that has changed.
_EVENT_ID = re.compile(r"([0-9a-f]{8})-([0-9]{1,10})-([0-9]{1,10})-([0-9a-f]{8})")


class EventPosition(NamedTuple):
    """What an event's id names."""

    record: int
    frame: int  # Among those that the record causes.
    checksum: int  # Of the log up to and including that record.


def read_position(event_id: str, job_id: str) -> EventPosition:
    found = _EVENT_ID.fullmatch(event_id)
    if not found or found[1] != job_id[:_TAG_LENGTH]:
        raise _foreign()
    return EventPosition(int(found[2]), int(found[3]), int(found[4], 16))


class Framer:
    """Takes every record from the first, and leaves out the frames up to `after` or `skip`."""

    def __init__(
        self,
        stream: ReplyStream,
        job_id: str,
        *,
        with_ids: bool = False,
        after: EventPosition | None = None,
        skip: int = 0,
        shifts: WorkerTracker | None = None,
    ) -> None:
        self.stream = stream
        self._tag = job_id[:_TAG_LENGTH].encode() if with_ids else b""
        self._after = after
        self._skip = skip
        self._shifts = shifts
        self._worker = b""  # The last that the client was told of.
        self._index = -1
        self._checksum = 0

    @property
    def is_skipping(self) -> bool:
        return self._after is not None or self._skip > 0

    def render(self, records: Sequence[Record]) -> bytes:
        output: list[bytes] = []
        for record in records:
            frames = [frame for event in record.events for frame in self.stream.frames(event)]
            self._advance(record)
            first = self._seen(record, len(frames)) if self.is_skipping else 0
            if not self._tag:
                output += frames[first:]
            else:
                output += [self._label(frames[at], at) for at in range(first, len(frames))]
        if self._shifts and output and self._shifts.worker != self._worker:
            self._worker = self._shifts.worker
            output.insert(0, b": worker %b\n" % self._worker)  # No blank line; see `ping`.
        return escape_line_breaks(b"".join(output))

    def ping(self) -> bytes:
        ping = self.stream.ping()
        # Once they have seen an id, some SDKs take a comment's blank line for an empty event.
        return ping[:-1] if self._tag and ping.startswith(b":") else ping

    def _advance(self, record: Record) -> None:
        self._index += 1
        # A failure may be a verdict, whose checksum does not cover the records before it.
        earlier = self._checksum if type(record.events[0]) is Failed else 0
        self._checksum = record.checksum ^ earlier

    def _label(self, frame: bytes, at: int) -> bytes:
        """The id comes last, so that a client which has it has the whole event."""
        return b"%bid: %b-%d-%d-%08x\n\n" % (frame[:-1], self._tag, self._index, at, self._checksum)

    def _seen(self, record: Record, count: int) -> int:
        """How many of a record's frames the client has."""
        if (after := self._after) is None:
            seen = min(self._skip, count)
            self._skip -= seen
            return seen
        if self._index < after.record and not isinstance(record.events[-1], Terminal):
            return count
        if (self._index, self._checksum) != (after.record, after.checksum):
            raise RequestError(
                "Redis has lost events that this client received, so the stream cannot go on "
                "from them; send a new request",
                code="stream_diverged",
                status=409,
            )
        if after.frame >= count:
            raise _foreign()
        self._after = None
        return after.frame + 1


def _foreign() -> RequestError:
    return invalid(LAST_EVENT_ID, "it is not the id of an event of this stream")
