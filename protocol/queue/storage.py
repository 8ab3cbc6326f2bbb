"""How much of Redis's memory each key holds, by the accounts of lua/accounts.lua."""

from __future__ import annotations

import redis.asyncio
from msgspec import Struct

from tailrace.protocol.queue.cell import Keys, Scripts
from tailrace.protocol.tenants import unnamed


class KeyStorage(Struct, frozen=True):
    """What one key holds: its jobs and their logs, stored responses, files and batches."""

    key: str  # The tenant's name.
    bytes: int
    limit: int | None  # Its own `storage`, if it has one.
    is_full: bool  # At that limit or at the one that `maxmemory` sets, so it is refused or paused.


async def read_storage(client: redis.asyncio.Redis, keys: Keys) -> list[KeyStorage]:
    """The keys that hold anything, the largest first."""
    rows = [
        KeyStorage(name.decode() or unnamed(owner.decode()).name, held, limit or None, bool(full))
        for owner, name, held, limit, full in await Scripts(client, keys).run("storage")
    ]
    return sorted(rows, key=lambda row: -row.bytes)
