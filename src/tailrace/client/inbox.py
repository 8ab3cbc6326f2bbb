"""The inbox of batches in Redis, as a client sees it: what goes in, and what comes back."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec
from redis import exceptions

from tailrace.client.errors import TailraceError, Unreachable
from tailrace.protocol.errors import SetupError
from tailrace.protocol.queue.connection import TIMEOUT, address
from tailrace.protocol.queue.replicas import Attempt, Replicas
from tailrace.protocol.queue.shards import Shards

_GROUP_LINES, _GROUP_SIZE = 256, 2**17


class BatchResult(msgspec.Struct, frozen=True):
    """One line of OpenAI batch output."""

    id: str
    custom_id: str | None
    response: dict[str, Any] | None  # `status_code`, `request_id` and `body`.
    error: dict[str, Any] | None  # `code` and `message`, for a line that never ran.

    @property
    def ok(self) -> bool:
        return self.response is not None and self.response.get("status_code") == 200


class Backlog(NamedTuple):
    """How much work is still ahead of a batch."""

    inbox: int  # Lines that no gateway has taken, of all batches.
    unfinished: int  # Lines of this batch that were taken and have no result yet.


decode_result = msgspec.json.Decoder(BatchResult).decode


def is_full_group(count: int, size: int) -> bool:
    """Redis takes a group whole even if that overfills it, so groups are small."""
    return count >= _GROUP_LINES or size >= _GROUP_SIZE


# A client numbers its calls, and `producer:ID` keeps the last number for a day, so a call that is
# repeated after a lost reply adds nothing. A full Redis refuses a script only at its first write.
_ADD = """
if tonumber(redis.call('GET', KEYS[2]) or 0) >= tonumber(ARGV[1]) then return end
redis.call('SET', KEYS[2], ARGV[1], 'EX', 86400)
for index = 4, #ARGV do
  redis.call('XADD', KEYS[1], '*', 'batch', ARGV[2], ARGV[3], ARGV[index])
end
"""
_ADD_EVEN_IF_FULL = f"#!lua flags=allow-oom{_ADD}"
_LOOK = """
local function id(entries) return entries[1] and entries[1][1] or '0-0' end
return {
  redis.call('XLEN', KEYS[1]),
  tonumber(redis.call('HGET', KEYS[2], ARGV[1]) or 0),
  id(redis.call('XRANGE', KEYS[1], '-', '+', 'COUNT', 1)),
  id(redis.call('XREVRANGE', KEYS[1], '+', '-', 'COUNT', 1)),
  id(redis.call('XREVRANGE', KEYS[3], '+', '-', 'COUNT', 1)),
}
"""
# It keeps the reports of the 50 runs that were heard from last, and so may write to a full Redis.
# A report that was held up on another connection does not replace the run's last.
_REPORT = """#!lua flags=allow-oom
local stored = redis.call('HGET', KEYS[1], ARGV[1])
if stored and cjson.decode(stored).status ~= 'in_progress' then return end
local time = redis.call('TIME')
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
redis.call('ZADD', KEYS[2], time[1] * 1000 + math.floor(time[2] / 1000), ARGV[1])
for _, name in ipairs(redis.call('ZRANGE', KEYS[2], 0, -51)) do
  redis.call('HDEL', KEYS[1], name)
  redis.call('ZREM', KEYS[2], name)
end
for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, 86400) end
"""
_PAGE = 256
_SILENCE = 10.0  # Seconds. It doubles at each timeout, in case the link is only slow.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_PASSING = ("BUSY", "MISCONF", "UNBLOCKED", "NOREPLICAS", "MASTERDOWN", "Link with MASTER")
_AWAY = (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.ReadOnlyError, OSError)

EntryId = tuple[int, ...]
START: EntryId = (0, 0)  # Precedes every entry, and stands for none.


class ResultEntry(NamedTuple):
    """One entry of a batch's stream of results."""

    id: EntryId
    line: bytes


class InboxState(NamedTuple):
    """One look at the inbox and at a batch's results."""

    backlog: Backlog
    oldest_line: EntryId
    newest_line: EntryId
    newest_result: EntryId


class InboxClient:
    """A batch client's Redis commands, each repeated until it has taken effect once.

    Adding, reading and deleting wait for Redis's replicas, so a failover undoes none of them.
    """

    def __init__(self, url: str, cell: str, patience: float) -> None:
        try:
            home = Shards(url, cell).home
            self._redis = home.connect_async()
        except SetupError as error:
            raise ValueError(str(error).replace("--redis-url", "The URL of Redis")) from None
        self.patience = patience
        self.trouble: str | None = None  # Why a call is being repeated.
        self.where = f"Redis at {address(url)}"
        self._keys = home.keys
        self._replicas = Replicas(self._redis, home.keys)
        self._inbox = f"{self._keys.prefix}inbox"
        self._producer = f"{self._keys.prefix}producer:{secrets.token_hex(16)}"
        self._calls = 0
        self._turn = asyncio.Lock()  # Numbered calls must arrive in order.

    async def close(self) -> None:
        await self._redis.aclose()

    async def add(self, name: str, lines: Sequence[bytes]) -> None:
        await self._add(_ADD, name, "line", lines, waits_for_room=True)

    async def try_to_add(self, name: str, lines: Sequence[bytes]) -> bool:
        """False if Redis is full. Only the caller may be able to make room."""
        try:
            await self._add(_ADD, name, "line", lines, waits_for_room=False)
        except exceptions.OutOfMemoryError:
            return False
        return True

    async def cancel(self, name: str) -> None:
        await self._add(_ADD_EVEN_IF_FULL, name, "cancel", [b"1"], waits_for_room=True)

    async def try_to_cancel(self, name: str) -> None:
        """For a caller on its way out, which will not wait for a Redis that is away."""
        with contextlib.suppress(TailraceError, TimeoutError):
            async with asyncio.timeout(TIMEOUT):
                await self.cancel(name)

    async def try_to_report(self, name: str, report: bytes) -> None:
        """One attempt, which neither holds a run up nor changes `trouble`."""
        keys = (f"{self._keys.prefix}runs", f"{self._keys.prefix}runs:reported")
        with contextlib.suppress(exceptions.RedisError, OSError):
            async with asyncio.timeout(TIMEOUT):
                await self._redis.execute_command("EVAL", _REPORT, len(keys), *keys, name, report)  # type: ignore[no-untyped-call]

    async def read(self, name: str, after: EntryId, wait: float) -> list[ResultEntry]:
        streams = ("STREAMS", self._results(name), _show(after))
        block = ("BLOCK", round(wait * 1000)) if wait else ()
        reply = await self._confirm("XREAD", "COUNT", _PAGE, *block, *streams)
        entries = reply[0][1] if reply else []
        return [ResultEntry(_parse(entry_id), fields[b"line"]) for entry_id, fields in entries]

    async def delete(self, name: str, entries: Sequence[ResultEntry]) -> None:
        if entries:
            ids = (_show(entry.id) for entry in entries)
            await self._confirm("XDEL", self._results(name), *ids)

    async def look(self, name: str) -> InboxState:
        keys = (self._inbox, f"{self._keys.prefix}backlog", self._results(name))
        inbox, unfinished, *ids = await self._call("EVAL", _LOOK, len(keys), *keys, name)
        return InboxState(Backlog(inbox, unfinished), *map(_parse, ids))

    async def count_workers(self) -> int:
        return int(await self._call("ZCARD", self._keys.workers))

    async def memory_limit(self) -> int | None:
        try:
            return int((await self._call("INFO", "memory")).get("maxmemory", 0)) or None
        except TailraceError as error:
            if not isinstance(error.__cause__, exceptions.NoPermissionError):
                raise
            return None

    def _results(self, name: str) -> str:
        return f"{self._keys.prefix}results:{name}"

    async def _add(
        self, script: str, name: str, field: str, values: Sequence[bytes], *, waits_for_room: bool
    ) -> None:
        async with self._turn:
            self._calls += 1
            arguments = (self._inbox, self._producer, self._calls, name, field, *values)
            await self._confirm("EVAL", script, 2, *arguments, waits_for_room=waits_for_room)

    async def _call(self, *command: object) -> Any:
        return await self._retry(partial(self._redis.execute_command, *command))

    async def _confirm(self, *command: object, waits_for_room: bool = True) -> Any:
        retry = partial(self._retry, waits_for_room=waits_for_room)
        return await self._replicas.confirm(retry, *command)

    async def _retry(self, attempt: Attempt, waits_for_room: bool = True) -> Any:
        deadline, pause, silence = time.monotonic() + self.patience, _FIRST_PAUSE, _SILENCE
        try:
            while True:
                try:
                    async with asyncio.timeout(silence):
                        return await attempt()
                except TimeoutError:
                    self.trouble, silence = f"{self.where} does not answer", 2 * silence
                except (exceptions.RedisError, OSError) as error:
                    if isinstance(error, exceptions.OutOfMemoryError) and not waits_for_room:
                        raise
                    self.trouble = self._explain(error)
                    if isinstance(error, exceptions.ReadOnlyError):  # Another is now the primary.
                        await self._redis.connection_pool.disconnect(inuse_connections=False)
                if time.monotonic() + pause > deadline:
                    raise Unreachable(f"Gave up after {self.patience:g} s: {self.trouble}")
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
        finally:
            self.trouble = None

    def _explain(self, error: Exception) -> str:
        """Raises `TailraceError` for what waiting cannot mend."""
        if isinstance(error, exceptions.AuthenticationError):
            raise TailraceError(f"{self.where} refused the user or password") from error
        if isinstance(error, exceptions.OutOfMemoryError):
            return f"{self.where} is full"
        if isinstance(error, _AWAY) or str(error).startswith(_PASSING):
            return f"{self.where} is out of service ({str(error).rstrip('.')})"
        raise TailraceError(f"{self.where} refused a command: {error}") from error


def _parse(entry_id: bytes) -> EntryId:
    return tuple(map(int, entry_id.split(b"-")))


def _show(entry_id: EntryId) -> str:
    return "-".join(map(str, entry_id))
