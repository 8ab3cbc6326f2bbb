"""Sharing a gateway among tenants: whose work a task does, and whose turn it is."""

from __future__ import annotations

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from contextvars import ContextVar

CURRENT_OWNER: ContextVar[str | None] = ContextVar("current_owner", default=None)
"""The owner for whom this task works. `None` is the gateway itself."""


@contextlib.contextmanager
def on_behalf_of(owner: str) -> Iterator[None]:
    """Count what the block does, and the tasks that it starts, as this owner's work."""
    token = CURRENT_OWNER.set(owner)
    try:
        yield
    finally:
        CURRENT_OWNER.reset(token)


class Turns:
    """A semaphore that goes round the owners who wait for it, and serves each one's tasks in order.

    However many tasks one owner has waiting, another's first is behind one of them at most.
    """

    def __init__(self, places: int) -> None:
        self._free = places
        self._waiting: OrderedDict[str | None, OrderedDict[asyncio.Future[None], None]]
        self._waiting = OrderedDict()

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *exception: object) -> None:
        self.release()

    async def acquire(self) -> None:
        if self._free:
            self._free -= 1
            return
        turn = asyncio.get_running_loop().create_future()
        line = self._waiting.setdefault(CURRENT_OWNER.get(), OrderedDict())
        line[turn] = None
        try:
            await turn
        except asyncio.CancelledError:
            line.pop(turn, None)
            if not turn.cancelled():  # Its turn had just come.
                self.release()
            raise

    def release(self) -> None:
        while self._waiting:
            owner, line = next(iter(self._waiting.items()))
            if not line:
                del self._waiting[owner]
            elif not (turn := line.popitem(last=False)[0]).cancelled():
                self._waiting.move_to_end(owner)
                turn.set_result(None)
                return
        self._free += 1
