"""An operator's connections to a cell: one for each shard, which are asked all at once."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import redis.asyncio

from tailrace.protocol.errors import RequestError
from tailrace.protocol.queue.cell import Scripts
from tailrace.protocol.queue.connection import TIMEOUT
from tailrace.protocol.queue.shards import Shard

_Answer = TypeVar("_Answer")
Question = Callable[["AdminClient"], Awaitable[_Answer]]


class ShardAway(Exception):
    """A shard gave no answer, and the others' answers would be wrong without it."""


class AdminClient:
    """Runs the scripts in `lua/` on one shard. It raises `TimeoutError` if that is silent."""

    def __init__(self, client: redis.asyncio.Redis, shard: Shard) -> None:
        self.client = client
        self.shard = shard
        self.keys = shard.keys
        # A script sees a stream's entry only as a copy, and a large job's stalls Redis. So each
        # reading tells the scripts what the last one found, and they look again only on a change.
        self.first_waiting: dict[str, str] = {}  # By model.
        self.newest_letters: tuple[bytes, list[Any]] = b"", []  # The stream's stamp, and rows.
        self._scripts = Scripts(client, shard.keys, __package__)

    async def ask(self, question: Question[_Answer]) -> _Answer:
        return await question(self)

    async def run(self, name: str, *arguments: str | bytes | int) -> Any:
        return await self.reply(self._scripts.run(name, *arguments))

    async def reply(self, command: Awaitable[Any] | Any) -> Any:
        """Await a command of `client`."""
        async with asyncio.timeout(TIMEOUT):
            return await command


async def ask_each(
    admins: Sequence[AdminClient], question: Question[_Answer]
) -> dict[AdminClient, _Answer]:
    """The answers of the shards that give one, in order. If none does, the first's error."""
    replies = await asyncio.gather(*(x.ask(question) for x in admins), return_exceptions=True)
    answers, errors = {}, []
    for admin, reply in zip(admins, replies, strict=True):
        if isinstance(reply, redis.RedisError | TimeoutError | RequestError):
            errors.append(reply)
        elif isinstance(reply, BaseException):
            raise reply
        else:
            answers[admin] = reply
    if not answers:
        raise errors[0]
    return answers


async def ask_all(admins: Sequence[AdminClient], question: Question[_Answer]) -> list[_Answer]:
    """Every shard's answer, or `ShardAway`."""
    answers = await ask_each(admins, question)
    for admin in admins:
        if admin not in answers:
            raise ShardAway(f"{label(admin.shard.name, admin.shard.master)} does not answer")
    return list(answers.values())


def label(shard: str, master: str | None) -> str:
    return f"Shard {shard} on {master}" if master else f"Shard {shard}"


def text(stored: bytes) -> str:
    """A producer's names need not be UTF-8."""
    return stored.decode(errors="replace")
