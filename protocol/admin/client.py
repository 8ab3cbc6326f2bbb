"""A cell's Redis, and the scripts in `lua/` here."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable
from importlib import resources
from typing import Any

import redis.asyncio

from tailrace.protocol.queue import cell as scripts
from tailrace.protocol.queue.cell import Keys
from tailrace.protocol.queue.connection import TIMEOUT

# A full Redis refuses a retry, as it does any new job. It runs all that only reads.
_FLAGS = {"retry": "", "settle": " flags=allow-oom", "report": " flags=allow-oom"}


def _source(name: str) -> str:
    own = (resources.files(__package__) / "lua" / f"{name}.lua").read_text()
    shebang = "#!lua" + _FLAGS.get(name, " flags=no-writes")
    return "\n".join([shebang, scripts.text("common"), scripts.text("enqueue"), own])


class AdminClient:
    """Its coroutines raise the library's errors, or `TimeoutError` if Redis is silent."""

    def __init__(self, client: redis.asyncio.Redis, keys: Keys) -> None:
        self.client = client
        self.keys = keys
        # A script sees a stream's entry only as a copy, and a large job's stalls Redis. So each
        # reading tells the scripts what the last one found, and they look again only on a change.
        self.first_waiting: dict[str, str] = {}  # By model.
        self.newest_letters: tuple[bytes, list[Any]] = b"", []  # The stream's stamp, and rows.
        self._script = functools.cache(lambda name: client.register_script(_source(name)))

    async def run(self, name: str, *arguments: str | bytes | int) -> Any:
        return await self.reply(self._script(name)([self.keys.prefix], arguments))

    async def reply(self, command: Awaitable[Any] | Any) -> Any:
        """Await a command of `client`."""
        async with asyncio.timeout(TIMEOUT):
            return await command


def text(stored: bytes) -> str:
    """A producer's names need not be UTF-8."""
    return stored.decode(errors="replace")
