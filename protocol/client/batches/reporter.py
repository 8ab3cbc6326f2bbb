"""Showing a run's progress in the snapshot of the fleet."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable

import msgspec

from tailrace.protocol.client.batches.link import InboxClient
from tailrace.protocol.client.errors import TailraceError
from tailrace.protocol.fleet.runs import RunProgress, RunReport, RunStatus

_INTERVAL = 1.0  # Seconds.


class RunReporter:
    """Reports a run's progress once a second, and at the end of its block how it ended."""

    def __init__(self, link: InboxClient, name: str, progress: Callable[[], RunProgress]) -> None:
        self.failure: str | None = None  # For a caller that can name the cause of its error.
        self._link = link
        self._name = name
        self._progress = progress
        self._started = time.monotonic()

    async def __aenter__(self) -> None:
        self._repeating = asyncio.create_task(self._repeat())

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._repeating.cancel()
        await asyncio.wait([self._repeating])
        progress = self._progress()
        if isinstance(error, Exception):
            await self._report("failed", self.failure or _explain(error))
        elif progress.may_grow or progress.done < progress.total:
            await self._report("cancelled", "It was interrupted")
        else:
            await self._report("completed")

    async def _repeat(self) -> None:
        while True:
            await self._report("in_progress")
            await asyncio.sleep(_INTERVAL)

    async def _report(self, status: RunStatus, reason: str | None = None) -> None:
        age = round(time.monotonic() - self._started, 3)
        report = RunReport(status=status, reason=reason, progress=self._progress(), age=age)
        await self._link.try_to_report(self._name, msgspec.json.encode(report))


def _explain(error: Exception) -> str:
    """An error's own message may quote a path or a request."""
    if isinstance(error, TailraceError):
        return "Redis was away or full, or refused a command"
    if isinstance(error, OSError) and error.errno:
        return f"It could not read or write: {os.strerror(error.errno)}"
    return f"Its program raised {type(error).__name__}"
