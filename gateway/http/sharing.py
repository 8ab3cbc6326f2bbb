"""What tenants share in a gateway's process: its event loop, its threads and its memory.

All of it is charged to the current owner, of `protocol/queue/turns.py`.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import gc
import sys
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from tailrace.protocol.errors import TooManyRequests
from tailrace.protocol.queue.turns import CURRENT_OWNER, Turns

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
Hold = Callable[[int], None]  # Takes so much more of a `Budget`.

SMALL = 2**14  # Bytes of input that take the event loop a few milliseconds at worst.
_MEDIUM = 2**20
_MOST_WAITING = 1024  # Of one owner's claims on a budget.

_LOOP = Turns(16)


def tune_interpreter() -> None:
    """Keep other threads, and the garbage collector, from holding up the event loop."""
    sys.setswitchinterval(0.0002)  # The loop waits this long for the GIL at every callback.
    gc.freeze()
    gc.set_threshold(10_000, 2, 100)  # A full collection visits every open request.


async def take_turn() -> None:
    """Wait to use the event loop. Each of its rounds lets a few tasks on, so streams never wait."""
    async with _LOOP:
        await asyncio.sleep(0)


class _SharedThread:
    """A thread at which owners take turns. Work that is cancelled before its turn is never done."""

    def __init__(self, name: str) -> None:
        self._turns = Turns(1)
        self._thread = ThreadPoolExecutor(1, name)

    async def run(self, work: Callable[[], T]) -> T:
        async with self._turns:
            return await asyncio.wrap_future(
                self._thread.submit(contextvars.copy_context().run, work)
            )


# Two, so that an agent's long conversation never waits behind the largest body there can be.
_FOR_MEDIUM, _FOR_LARGE = _SharedThread("medium"), _SharedThread("large")


async def compute(size: int, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Do work on `size` bytes in the current owner's turn, and off the event loop if it is long."""
    if size <= SMALL:
        await take_turn()
        return work(*arguments)
    thread = _FOR_MEDIUM if size <= _MEDIUM else _FOR_LARGE
    return await thread.run(lambda: work(*arguments))


class Budget:
    """A quantity, such as bytes of memory, of which no owner can take all.

    An owner who is alone may hold `most`, which leaves `spare`. Each further one may hold the same
    fraction of what the others leave. An owner who holds nothing is never kept out.
    """

    def __init__(self, most: int, spare: int, refusal: str, code: str) -> None:
        self._most = most
        self._spare = spare
        self._refusal = refusal, code, 1
        self._free = most + spare
        self._held: Counter[str | None] = Counter()
        self._waiting: Counter[str | None] = Counter()
        self._lines: defaultdict[str | None, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._freed = asyncio.Event()

    @contextlib.contextmanager
    def holding(self) -> Iterator[Hold]:
        """Gives a function that takes more until the block ends, or raises `TooManyRequests`.

        It never waits: tasks that each held a part would wait for each other. A negative size
        gives some back.
        """
        owner, held = CURRENT_OWNER.get(), 0

        def hold(size: int) -> None:
            nonlocal held
            if size <= 0:
                self._freed.set()
            elif not self._fits(owner, size):
                raise TooManyRequests(*self._refusal)
            self._free -= size
            self._held[owner] += size
            held += size

        try:
            yield hold
        finally:
            hold(-held)

    @contextlib.asynccontextmanager
    async def reserving(self, size: int) -> AsyncIterator[Hold]:
        """Wait for all of `size`, behind the same owner's earlier claims, and hold it."""
        owner = CURRENT_OWNER.get()
        if self._waiting[owner] >= _MOST_WAITING:
            raise TooManyRequests(*self._refusal)
        self._waiting[owner] += 1
        try:
            async with self._lines[owner]:
                while not self._fits(owner, size):
                    self._freed.clear()
                    await self._freed.wait()
        finally:
            self._waiting[owner] -= 1
        with self.holding() as hold:
            hold(size)
            yield hold

    def _fits(self, owner: str | None, size: int) -> bool:
        held = self._held[owner]
        if not held:
            return size <= self._most
        return (held + size) * self._spare <= (self._free - size) * self._most
