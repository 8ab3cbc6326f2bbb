"""Making a whole reply of a job's log, at no cost to the streams on the event loop.

A log may have 128 MiB, which take gigabytes once decoded. A thread would hold the GIL for seconds
to decode, encode and free those, so a large log gets a process, which runs this module.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import os
import pickle
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from tailrace.gateway.apis.common.api import ReplyMeta
from tailrace.gateway.apis.table import APIS
from tailrace.gateway.http.bodies import Json, dump
from tailrace.gateway.http.sharing import compute
from tailrace.protocol.events import Accepted, Done, Event, Failed
from tailrace.protocol.queue.turns import Turns
from tailrace.protocol.records import BrokenLog, iter_records

LARGE_LOG = 2**21  # Bytes, whose reply takes longer to make than a process to start.
_EVENT_SIZE = 256  # Bytes that an event has in a log with log-probabilities.
_PIECE = 2**20

_PROCESSES = Turns(2)


class WholeReply(NamedTuple):
    """A reply that is not streamed, and what else its log says."""

    body: bytes | bytearray  # JSON. Empty if the job has failed.
    last: Done | Failed | None  # `None` for the tasks that generate nothing.
    unenforced: tuple[str, ...] = ()


async def build_reply(path: str, meta: ReplyMeta, view: Any, log: bytes | bytearray) -> WholeReply:
    """The reply of the API at `path`, in the current owner's turn. Raises `BrokenLog`."""
    if (size := len(log)) < LARGE_LOG:
        size *= repeats(next(iter_records(log)).events[0])
    if size < LARGE_LOG:
        return await compute(size, _build, path, meta, view, log)
    async with _PROCESSES:
        return await _build_in_process(path, meta, view, log)


async def fold_events(path: str, meta: ReplyMeta, view: Any, events: Sequence[Event]) -> Json:
    """The same for one choice's events that have been decoded already, before it is encoded."""
    return await compute(_EVENT_SIZE * len(events), APIS[path].whole, meta, view, events)


def repeats(first: Event | None) -> int:
    """How often a reply may hold a part of its log: each choice gets its prompt's echo."""
    if not isinstance(first, Accepted):
        return 1
    return first.n if first.reporting.echo or first.reporting.prompt_logprobs is not None else 1


def events_in(log: bytes | bytearray) -> list[Event]:
    return [event for record in iter_records(log) for event in record.events]


def _build(path: str, meta: ReplyMeta, view: Any, log: bytes | bytearray) -> WholeReply:
    events = events_in(log)
    first, last = events[0], events[-1]
    if isinstance(last, Failed):
        return WholeReply(b"", last)
    return WholeReply(
        dump(APIS[path].whole(meta, view, events)),
        last if isinstance(last, Done) else None,
        first.unenforced if isinstance(first, Accepted) else (),
    )


async def _build_in_process(
    path: str, meta: ReplyMeta, view: Any, log: bytes | bytearray
) -> WholeReply:
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__),
        stdin=pipe,
        stdout=pipe,
        limit=_PIECE,
        start_new_session=True,  # Or Ctrl-C would end it during the grace period.
    )
    assert process.stdin
    assert process.stdout
    try:
        process.stdin.write(pickle.dumps((path, meta, view)))
        for start in range(0, len(log), _PIECE):
            process.stdin.write(log[start : start + _PIECE])
            await process.stdin.drain()
        process.stdin.close()
        head = await process.stdout.readexactly(int.from_bytes(await process.stdout.readexactly(4)))
        body = bytearray()
        while piece := await process.stdout.read(_PIECE):
            body += piece
        await process.wait()
    except (ConnectionError, asyncio.IncompleteReadError):
        await process.wait()
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
    if process.returncode:
        raise RuntimeError(f"the process that made a reply ended with status {process.returncode}")
    if isinstance(rest := pickle.loads(head), BrokenLog):
        raise rest
    return WholeReply(body, *rest)


def _serve_parent() -> None:
    """Reads `_build`'s arguments. Writes the length of the reply's head, the head and the body."""
    os.nice(10)
    gc.disable()
    path, meta, view = pickle.load(sys.stdin.buffer)
    try:
        reply = _build(path, meta, view, sys.stdin.buffer.read())
        head, body = pickle.dumps(reply[1:]), reply.body
    except BrokenLog as error:
        head, body = pickle.dumps(error), b""
    sys.stdout.buffer.writelines([len(head).to_bytes(4), head, body])


if __name__ == "__main__":
    _serve_parent()
