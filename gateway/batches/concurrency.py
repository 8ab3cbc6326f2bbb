"""Sharing the event loop with live streams."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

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
