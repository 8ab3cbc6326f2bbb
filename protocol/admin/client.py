"""An operator's connection to a cell."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import Any

import redis.asyncio

from tailrace.protocol.queue.cell import Keys, Scripts
from tailrace.protocol.queue.connection import TIMEOUT


class AdminClient:
    """A runner of the scripts in `lua/` here. It raises `TimeoutError` if Redis is silent."""

    def __init__(self, client: redis.asyncio.Redis, keys: Keys) -> None:
        self.client = client
        self.keys = keys
        # A script sees a stream's entry only as a copy, and a large job's stalls Redis. So each
        # reading tells the scripts what the last one found, and they look again only on a change.
        self.first_waiting: dict[str, str] = {}  # By model.
        self.newest_letters: tuple[bytes, list[Any]] = b"", []  # The stream's stamp, and rows.
        self._scripts = Scripts(client, keys, __package__)

    async def run(self, name: str, *arguments: str | bytes | int) -> Any:
        return await self.reply(self._scripts.run(name, *arguments))

    async def reply(self, command: Awaitable[Any] | Any) -> Any:
        """Await a command of `client`."""
        async with asyncio.timeout(TIMEOUT):
            return await command


def text(stored: bytes) -> str:
    """A producer's names need not be UTF-8."""
    return stored.decode(errors="replace")
