"""A gateway's one subscription, which serves every stream."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator

import redis.asyncio

from tailrace.protocol.connection import TIMEOUT
from tailrace.protocol.feed import LogReader
from tailrace.protocol.records import deliveries

_RETRY = 0.1


class Subscriber:
    def __init__(self, client: redis.asyncio.Redis, channel: str) -> None:
        self.subscribed = asyncio.Event()
        self._client = client
        self._channel = channel
        self._feeds: dict[bytes, list[LogReader]] = {}

    @contextlib.contextmanager
    def feeding(self, feed: LogReader) -> Iterator[LogReader]:
        job_id = feed.job_id.encode()
        readers = self._feeds.setdefault(job_id, [])
        readers.append(feed)
        try:
            yield feed
        finally:
            readers.remove(feed)
            if not readers:
                del self._feeds[job_id]

    def open_feeds(self) -> list[LogReader]:
        return [feed for feeds in self._feeds.values() for feed in feeds if feed.exists]

    async def run(self) -> None:
        """Hand each frame's records to their feeds, until cancelled."""
        while True:
            with contextlib.suppress(redis.RedisError, OSError):
                await self._listen()
            await asyncio.sleep(_RETRY)

    async def _listen(self) -> None:
        async with self._client.pubsub() as channel:
            async with asyncio.timeout(TIMEOUT):
                await channel.subscribe(self._channel)
            # lua/watch.lua sends an empty frame at every tick, so silence is a dead link.
            while message := await channel.get_message(timeout=TIMEOUT):
                self.subscribed.set()
                if message["type"] == "message":
                    for job_id, offset, records in deliveries(message["data"]):
                        for feed in self._feeds.get(job_id, ()):
                            feed.deliver(offset, records)
                else:  # Hints may have been sent while there was no subscription.
                    for feed in self.open_feeds():
                        feed.doubt_worker()
