"""Fetches the pictures of batch lines in the background, while the lines behind them go ahead.

Such a line stays among the waiting ones in Redis, so a gateway that dies here loses nothing.
"""

from __future__ import annotations

import asyncio
import functools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tailrace.gateway.batches.agenda import cancel_all
from tailrace.gateway.pictures.gatherer import ImageResolver, ResolvedTask, has_links
from tailrace.protocol.errors import TooManyRequests
from tailrace.protocol.jobs import Task

LineKey = tuple[bytes, bytes]  # A batch, and a line's key in it.

_AT_ONCE = 16  # Lines of one batch.
_MOST_POSTPONED = 1024  # Of one batch. Every look for lines has to step over them.
_RESULT_LIFETIME = 300.0  # Seconds. A line that is cancelled never comes for its pictures.


@dataclass
class _BatchFetches:
    running: dict[bytes, asyncio.Task[ResolvedTask]] = field(default_factory=dict)
    postponed: list[bytes] = field(default_factory=list)


class ImagePrefetcher:
    def __init__(self, gatherer: ImageResolver) -> None:
        self._gatherer = gatherer
        self._batches: dict[bytes, _BatchFetches] = {}
        self._ended: dict[LineKey, asyncio.Task[ResolvedTask]] = {}

    def busy(self) -> Iterator[LineKey]:
        """The lines that are not worth asking about yet."""
        for name, batch in self._batches.items():
            yield from ((name, key) for key in (*batch.running, *batch.postponed))

    async def gather(self, place: LineKey, task: Task) -> ResolvedTask | None:
        """`None` while the line's pictures are on their way. Raises what the online API would."""
        if not has_links(task):
            return await self._gatherer.gather(task)
        if ended := self._ended.get(place):
            return ended.result()
        name, key = place
        batch = self._batches.setdefault(name, _BatchFetches())
        if len(batch.running) < _AT_ONCE:
            batch.running[key] = asyncio.create_task(self._fetch(task))
            batch.running[key].add_done_callback(functools.partial(self._end, place))
        elif len(batch.postponed) < _MOST_POSTPONED:
            batch.postponed.append(key)
        return None

    def forget(self, places: Iterable[LineKey]) -> None:
        for place in places:
            self._ended.pop(place, None)

    async def close(self) -> None:
        await cancel_all(
            [task for batch in self._batches.values() for task in batch.running.values()]
        )

    async def _fetch(self, task: Task) -> ResolvedTask:
        """A line does not fail because the gateway is busy."""
        while True:
            try:
                return await self._gatherer.gather(task)
            except TooManyRequests as busy:
                pause = random.uniform(0, 2 * busy.retry_after)  # Or lines would collide again.
            await asyncio.sleep(pause)

    def _end(self, place: LineKey, task: asyncio.Task[ResolvedTask]) -> None:
        name, key = place
        batch = self._batches[name]
        del batch.running[key], batch.postponed[:1]
        if not batch.running:
            del self._batches[name]
        if not task.cancelled():
            task.exception()  # Or asyncio would log it, should the line never ask.
            self._ended[place] = task
            asyncio.get_running_loop().call_later(_RESULT_LIFETIME, self.forget, [place])
