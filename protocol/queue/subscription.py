"""Listening to a shard's channels.

The scripts use PUBLISH on one Redis and SPUBLISH in a cluster, so a subscription takes both.
It yields `(channel, None)` once a channel is subscribed, and then `(channel, data)`. It ends after
`silence` seconds without a message, since a dead link raises nothing, or when its slot moves.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterable
from typing import Any

import redis
import redis.asyncio

from tailrace.protocol.queue.connection import TIMEOUT

Message = tuple[bytes, bytes | None]


def subscribe(
    client: redis.Redis, channels: Iterable[str | bytes], silence: int
) -> Generator[Message, None, None]:
    connection: Any = client.connection_pool.get_connection()
    try:
        connection.send_packed_command(_requests(connection, *channels))
        silent = 0
        while silent < silence and not getattr(connection, "is_misplaced", False):
            if not connection.can_read(timeout=1):
                silent += 1
                continue
            silent = 0
            kind, channel, data = connection.read_response(push_request=True)
            if kind == b"sunsubscribe":
                return
            if kind != b"subscribe":
                yield channel, None if kind == b"ssubscribe" else data
    finally:
        connection.disconnect()
        client.connection_pool.release(connection)


async def subscribe_async(
    client: redis.asyncio.Redis, channels: Iterable[str | bytes], silence: float
) -> AsyncGenerator[Message, None]:
    """Close it with `contextlib.aclosing`."""
    async with asyncio.timeout(TIMEOUT):
        connection = await client.connection_pool.get_connection()
    try:
        await connection.send_packed_command(_requests(connection, *channels))
        while reply := await connection.read_response(timeout=silence, push_request=True):
            kind, channel, data = reply
            if kind == b"sunsubscribe":
                return
            if kind != b"subscribe":
                yield channel, None if kind == b"ssubscribe" else data
    finally:
        await connection.disconnect(nowait=True)
        await client.connection_pool.release(connection)


def _requests(connection: Any, *channels: str | bytes) -> Any:
    return connection.pack_commands([("SUBSCRIBE", *channels), ("SSUBSCRIBE", *channels)])
