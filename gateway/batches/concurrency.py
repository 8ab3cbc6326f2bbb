"""Background work on an event loop that also carries live streams."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

_SLICE = 0.001  # Seconds.


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Yield the items, and let other tasks run whenever the work on them has taken a slice."""
    due = time.monotonic() + _SLICE
    for item in items:
        yield item
        if time.monotonic() > due:
            await asyncio.sleep(0)
            due = time.monotonic() + _SLICE


async def cancel_all(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancel until they end: the Redis library's timeouts can swallow a cancellation."""
    stopping = list(tasks)
    while running := [task for task in stopping if not task.done()]:
        for task in running:
            task.cancel()
        await asyncio.wait(running, timeout=1)
    await asyncio.gather(*stopping, return_exceptions=True)
