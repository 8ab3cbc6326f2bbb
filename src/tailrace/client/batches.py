"""The clients for batches, which speak to Redis and to no gateway."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Iterator, Mapping
from typing import Any

import msgspec

from tailrace.client.background import wait_for
from tailrace.client.inbox import Backlog, BatchResult, InboxClient, is_full_group
from tailrace.client.runs import LINES, SIZE, ResultReader, RunReporter, SendWindow
from tailrace.client.streams import PATIENCE

Request = Mapping[str, Any] | str | bytes
"""One line of an OpenAI batch file."""


class AsyncBatchClient(contextlib.AbstractAsyncContextManager["AsyncBatchClient"]):
    """A batch client for asyncio.

    `patience` is the seconds for which a call waits for a Redis that is away or full.
    """

    def __init__(self, redis_url: str, cell: str = "main", *, patience: float = PATIENCE) -> None:
        self._inbox = InboxClient(redis_url, cell, patience)

    async def submit(self, batch: str, requests: Iterable[Request]) -> int:
        """Add each request to the inbox once, and return their number."""
        count = 0
        for group in _groups(requests):
            await self._inbox.add(batch, group)
            count += len(group)
        return count

    async def results(
        self, batch: str, count: int | None = None, *, delete: bool = False
    ) -> AsyncGenerator[BatchResult, None]:
        """The first `count` results, or else those of all the lines submitted so far.

        With `delete`, a result leaves Redis only after the next was asked for.
        """
        reader = ResultReader(self._inbox, batch, count, delete)
        while not reader.is_over:
            page, used = await reader.next_page(), 0
            try:
                for result in page:
                    yield result
                    used += 1
            finally:
                await reader.release(used)

    async def backlog(self, batch: str) -> Backlog:
        return (await self._inbox.look(batch)).backlog

    async def cancel(self, batch: str) -> None:
        """Each unfinished line that was submitted so far gets a `batch_cancelled` result."""
        await self._inbox.cancel(batch)

    async def run(
        self,
        requests: Iterable[Request] | AsyncIterable[Request],
        *,
        max_lines: int = LINES,
        max_bytes: int = SIZE,
    ) -> AsyncGenerator[BatchResult, None]:
        """One result for each request, as they finish. Closing it cancels those in flight."""
        _check_many(requests)
        window, source = SendWindow(self._inbox, max_lines, max_bytes), _encoded(requests)
        await window.open()
        try:
            async with RunReporter(self._inbox, window.name, lambda: window.progress(requests)):
                while True:
                    while window.has_room and (line := await anext(source, None)) is not None:
                        window.add(line)
                    window.has_all |= window.has_room
                    if not window:
                        return
                    for result in await window.exchange():
                        yield result
        finally:
            await window.close()

    async def aclose(self) -> None:
        await self._inbox.close()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


class BatchClient(contextlib.AbstractContextManager["BatchClient"]):
    """`AsyncBatchClient`, blocking. Threads may share one.

    Only its calls to Redis leave the caller's thread, so `requests` is iterated there.
    """

    def __init__(self, redis_url: str, cell: str = "main", *, patience: float = PATIENCE) -> None:
        self._arguments = (redis_url, cell, patience)
        self._inboxes = {os.getpid(): InboxClient(*self._arguments)}

    def submit(self, batch: str, requests: Iterable[Request]) -> int:
        """Add each request to the inbox once, and return their number."""
        count = 0
        for group in _groups(requests):
            wait_for(self._inbox.add(batch, group))
            count += len(group)
        return count

    def results(
        self, batch: str, count: int | None = None, *, delete: bool = False
    ) -> Generator[BatchResult, None, None]:
        """The first `count` results, or else those of all the lines submitted so far.

        With `delete`, a result leaves Redis only after the next was asked for.
        """
        reader = ResultReader(self._inbox, batch, count, delete)
        while not reader.is_over:
            page, used = wait_for(reader.next_page()), 0
            try:
                for result in page:
                    yield result
                    used += 1
            finally:
                wait_for(reader.release(used))

    def backlog(self, batch: str) -> Backlog:
        return wait_for(self._inbox.look(batch)).backlog

    def cancel(self, batch: str) -> None:
        """Each unfinished line that was submitted so far gets a `batch_cancelled` result."""
        wait_for(self._inbox.cancel(batch))

    def run(
        self, requests: Iterable[Request], *, max_lines: int = LINES, max_bytes: int = SIZE
    ) -> Generator[BatchResult, None, None]:
        """One result for each request, as they finish. Closing it cancels those in flight."""
        _check_many(requests)
        window, source = SendWindow(self._inbox, max_lines, max_bytes), map(_encode, requests)
        wait_for(window.open())
        reporter = RunReporter(self._inbox, window.name, lambda: window.progress(requests))
        with contextlib.ExitStack() as ending:
            ending.callback(lambda: wait_for(window.close()))
            wait_for(reporter.__aenter__())
            ending.push(lambda *exception: wait_for(reporter.__aexit__(*exception)))
            while True:
                while window.has_room and (line := next(source, None)) is not None:
                    window.add(line)
                window.has_all |= window.has_room
                if not window:
                    return
                yield from wait_for(window.exchange())

    def close(self) -> None:
        wait_for(self._inbox.close())

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _inbox(self) -> InboxClient:
        """A forked process that numbered its calls as its parent does would lose lines."""
        if os.getpid() not in self._inboxes:
            self._inboxes[os.getpid()] = InboxClient(*self._arguments)
        return self._inboxes[os.getpid()]


def _encode(request: Request) -> bytes:
    if isinstance(request, Mapping):
        return msgspec.json.encode(dict(request))
    return request.encode(errors="surrogatepass") if isinstance(request, str) else request


def _check_many(requests: object) -> None:
    """A string or a dict would pass for an iterable of lines."""
    if isinstance(requests, str | bytes | Mapping):
        raise TypeError("Expected an iterable of requests; put a single request in a list")


def _groups(requests: Iterable[Request]) -> Iterator[list[bytes]]:
    _check_many(requests)
    group: list[bytes] = []
    size = 0
    for line in map(_encode, requests):
        group.append(line)
        size += len(line)
        if is_full_group(len(group), size):
            yield group
            group, size = [], 0
    if group:
        yield group


async def _encoded(
    requests: Iterable[Request] | AsyncIterable[Request],
) -> AsyncGenerator[bytes, None]:
    if isinstance(requests, AsyncIterable):
        async for request in requests:
            yield _encode(request)
    else:
        for request in requests:
            yield _encode(request)
