"""Work that a gateway repeats for as long as it runs."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

import structlog

log = structlog.get_logger()


async def repeat(name: str, step: Callable[[], Awaitable[object]], pause: float) -> None:
    """Run `step` again and again until cancelled. No fault ends this.

    Nobody awaits such a task, so a fault is logged here: once, for as long as it keeps coming.
    """
    last_fault = None
    while True:
        try:
            await step()
            last_fault = None
        except Exception as error:
            if type(error) is not last_fault:
                log.exception("a background task failed, and will try again", task=name)
            last_fault = type(error)
        await asyncio.sleep(pause)
