"""The batch client for plain code. Only Redis's calls leave the caller's thread."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Iterable
from typing import Self

from tailrace.protocol.client.asynchronous import PATIENCE
from tailrace.protocol.client.background import wait_for
from tailrace.protocol.client.batches.link import InboxClient
from tailrace.protocol.client.batches.pages import ResultReader
from tailrace.protocol.client.batches.reporter import RunReporter
from tailrace.protocol.client.batches.values import (
    Backlog,
    BatchResult,
    Request,
    check_many,
    encode,
    groups,
)
from tailrace.protocol.client.batches.window import LINES, SIZE, SendWindow


class BatchClient:
    """`AsyncBatchClient`, blocking. Threads may share one."""

    def __init__(self, redis_url: str, cell: str = "main", *, patience: float = PATIENCE) -> None:
        self._arguments = (redis_url, cell, patience)
        self._links = {os.getpid(): InboxClient(*self._arguments)}

    def submit(self, batch: str, requests: Iterable[Request]) -> int:
        """Add each request to the inbox once, and return their number."""
        count = 0
        for group in groups(requests):
            wait_for(self._link.add(batch, group))
            count += len(group)
        return count

    def results(
        self, batch: str, count: int | None = None, *, delete: bool = False
    ) -> Generator[BatchResult, None, None]:
        """The first `count` results, or else those of all the lines submitted so far.

        With `delete`, a result leaves Redis only after the next was asked for.
        """
        pages = ResultReader(self._link, batch, count, delete)
        while not pages.is_over:
            page, used = wait_for(pages.turn()), 0
            try:
                for result in page:
                    yield result
                    used += 1
            finally:
                wait_for(pages.release(used))

    def backlog(self, batch: str) -> Backlog:
        return wait_for(self._link.look(batch)).backlog

    def cancel(self, batch: str) -> None:
        """Each unfinished line that was submitted so far gets a `batch_cancelled` result."""
        wait_for(self._link.cancel(batch))

    def run(
        self, requests: Iterable[Request], *, max_lines: int = LINES, max_bytes: int = SIZE
    ) -> Generator[BatchResult, None, None]:
        """One result for each request, as they finish. Closing it cancels those in flight."""
        check_many(requests)
        window, source = SendWindow(self._link, max_lines, max_bytes), map(encode, requests)
        wait_for(window.open())
        reporter = RunReporter(self._link, window.name, lambda: window.progress(requests))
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
        wait_for(self._link.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _link(self) -> InboxClient:
        """A forked process that numbered its calls as its parent does would lose lines."""
        if os.getpid() not in self._links:
            self._links[os.getpid()] = InboxClient(*self._arguments)
        return self._links[os.getpid()]
