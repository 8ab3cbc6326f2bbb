"""Starts exchanges at a steady rate, and notes those that go wrong."""

import asyncio
import random
import string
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
CACHED_WORDS = 10_000  # By the `tokenizers` library, in each thread: over 4 MiB.


class Traffic:
    def __init__(self, http: aiohttp.ClientSession, inbox: AsyncBatchClient, seed: int) -> None:
        self._caller = Caller(http, inbox, random.Random(seed))
        self._order = random.Random(seed)
        self.done: Counter[str] = Counter()
        self.wrong: list[str] = []

    @property
    def requests(self) -> int:
        return self._caller.requests

    async def fill_caches(self) -> None:
        """No flag shrinks these, and the steady traffic would take too long to fill them."""
        for _ in range(4):  # In pairs, so that each of the worker's two intake threads gets some.
            await asyncio.gather(self._tokenize_new_words(), self._tokenize_new_words())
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

    async def _tokenize_new_words(self) -> None:
        letters = self._caller.rng.choices
        words = ("".join(letters(string.ascii_lowercase, k=8)) for _ in range(CACHED_WORDS))
        await self._caller.ask("POST", "/tokenize", json={"prompt": " ".join(words)})

    async def _try(self, exchange: Exchange) -> None:
        try:
            async with asyncio.timeout(HUNG_AFTER):
                await exchange(self._caller)
            self.done[exchange.__name__] += 1
        except Exception:
            self.wrong.append(f"{exchange.__name__}: {traceback.format_exc(limit=-2)[-1500:]}")
