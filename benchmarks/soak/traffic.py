"""Starts exchanges at a steady rate, and notes those that go wrong."""

import asyncio
import random
import time
import traceback
from collections import Counter

import aiohttp

from benchmarks.soak.caller import Caller
from benchmarks.soak.exchanges import MIX, Exchange, long_chat
from tailrace import AsyncBatchClient

MOST_OPEN = 32
HUNG_AFTER = 120  # Seconds.
SECTION_TOKENS = 2**22  # What a worker remembers of the chats that it has tokenized.


class Traffic:
    def __init__(self, http: aiohttp.ClientSession, inbox: AsyncBatchClient, seed: int) -> None:
        self._caller = Caller(http, inbox, random.Random(seed))
        self._order = random.Random(seed)
        self.done: Counter[str] = Counter()
        self.wrong: list[str] = []

    @property
    def requests(self) -> int:
        return self._caller.requests

    async def fill_sections(self) -> None:
        """No flag shrinks this cache, and the steady traffic would take hours to fill it."""
        tokens = 0
        while tokens < SECTION_TOKENS * 1.1:
            tokens += await long_chat(self._caller, turns=12)
        self._caller.requests = 0

    async def run(self, seconds: float, rate: float) -> None:
        """A machine that falls behind skips its turns, since a burst would pass for growth."""
        room = asyncio.Semaphore(MOST_OPEN)
        due = time.monotonic()
        end, waiting = due + seconds, []
        async with asyncio.TaskGroup() as tasks:
            while due < end:
                await asyncio.sleep(due - time.monotonic())
                await room.acquire()
                if not waiting:  # Dealt like cards, so that every minute has the same mix.
                    waiting = self._order.sample(list(MIX), sum(MIX.values()), counts=MIX.values())
                task = tasks.create_task(self._try(waiting.pop()))
                task.add_done_callback(lambda _: room.release())
                due = max(due + 1 / rate, time.monotonic())

    async def _try(self, exchange: Exchange) -> None:
        try:
            async with asyncio.timeout(HUNG_AFTER):
                await exchange(self._caller)
            self.done[exchange.__name__] += 1
        except Exception:
            self.wrong.append(f"{exchange.__name__}: {traceback.format_exc(limit=-2)[-1500:]}")
