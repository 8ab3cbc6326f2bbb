"""Any number of lines, passed through Redis a few at a time."""

from __future__ import annotations

import secrets
import time
from collections import deque
from collections.abc import Sized
from dataclasses import dataclass

from tailrace.protocol.batchfile import custom_id
from tailrace.protocol.client.batches.link import START, InboxClient
from tailrace.protocol.client.batches.values import (
    BatchResult,
    decode_result,
    is_full_group,
    never_ran,
)
from tailrace.protocol.client.errors import Unreachable
from tailrace.protocol.fleet.runs import RunProgress

LINES, SIZE = 4096, 32 * 2**20

# A line is also held as a job, a log and a result, and others need Redis too.
_SHARE_OF_MEMORY = 8
_LARGEST_SHARE = 4
_OVERHEAD = 1024  # Bytes that even the shortest line counts for.
_WAIT = 0.25  # Seconds.
_LOST_AFTER = 2.0  # Seconds for which Redis must show no trace of lines that it took.
_ATTEMPTS = 5


@dataclass
class _PendingLine:
    custom_id: str
    data: bytes
    attempts: int = 0


class SendWindow:
    """Holds each line until its result is back, so that it can replace what Redis loses."""

    def __init__(self, link: InboxClient, lines: int = LINES, size: int = SIZE) -> None:
        if min(lines, size) < 1:
            raise ValueError("A window needs room for at least one line and one byte")
        self.name = f"run-{secrets.token_hex(16)}"
        self.is_blocked = False  # Redis is too full for the next lines.
        self.has_all = False  # Its owner has no more lines to add.
        self._added = self._done = self._failed = 0
        self._link = link
        self._max_lines, self._max_size = lines, size
        self._memory: int | None = None
        self._size = 0
        self._unsent: deque[_PendingLine] = deque()
        self._sent: dict[str, _PendingLine] = {}
        self._refused: list[BatchResult] = []
        self._missing_since: float | None = None
        self._moved_at = time.monotonic()

    def __len__(self) -> int:
        return len(self._unsent) + len(self._sent) + len(self._refused)

    @property
    def has_room(self) -> bool:
        return len(self) < self._max_lines and self._size < self._max_size

    def progress(self, source: object) -> RunProgress:
        """`source` is where the lines come from, which may know their number."""
        total, may_grow = self._added, not self.has_all
        if may_grow and isinstance(source, Sized):
            total, may_grow = len(source), False
        return RunProgress(total=total, done=self._done, failed=self._failed, may_grow=may_grow)

    async def open(self) -> None:
        self._memory = await self._link.memory_limit()
        if self._memory:
            self._max_size = min(self._max_size, self._memory // _SHARE_OF_MEMORY)

    def add(self, data: bytes) -> None:
        self._added += 1
        name = custom_id(data)
        if name is None:
            self._refuse(None, "missing_custom_id", "The line is not JSON, or has no custom_id")
        elif self._memory and len(data) > self._memory // _LARGEST_SHARE:
            message = f"The line takes over 1/{_LARGEST_SHARE} of Redis's maxmemory; raise that"
            self._refuse(name, "line_too_large", message)
        else:
            self._unsent.append(_PendingLine(name, data))
            self._size += len(data) + _OVERHEAD

    async def exchange(self) -> list[BatchResult]:
        """Send what Redis has room for, and give the results that have come, which may be none."""
        await self._send()
        entries = await self._link.read(self.name, START, 0 if self._refused else _WAIT)
        await self._link.delete(self.name, entries)
        if entries:
            self._missing_since, self._moved_at = None, time.monotonic()
        elif self._sent:
            await self._replace_lost()
        results, self._refused = self._refused, []
        for result in (decode_result(entry.line) for entry in entries):
            if result.custom_id in self._sent:  # Or it repeats one, from before a restart.
                self._size -= len(self._sent.pop(result.custom_id).data) + _OVERHEAD
                results.append(result)
        self._done += len(results)
        self._failed += sum(not result.ok for result in results)
        return results

    async def close(self) -> None:
        """Cancelling also frees what gateways remember of the batch, so a finished one does too."""
        await self._link.try_to_cancel(self.name)

    async def _send(self) -> None:
        self.is_blocked = False
        while group := self._next_group():
            if not await self._link.try_to_add(self.name, [line.data for line in group]):
                self.is_blocked = True
                self._unsent.extendleft(self._sent.pop(line.custom_id) for line in reversed(group))
                if not self._sent and time.monotonic() - self._moved_at > self._link.patience:
                    raise Unreachable(
                        f"Gave up after {self._link.patience:g} s: {self._link.where} is full"
                    )
                return
            self._missing_since, self._moved_at = None, time.monotonic()

    def _next_group(self) -> list[_PendingLine]:
        """Results are matched by id, so a line waits for an earlier one with the same."""
        group: list[_PendingLine] = []
        size = 0
        while self._unsent and self._unsent[0].custom_id not in self._sent:
            line = self._unsent.popleft()
            self._sent[line.custom_id] = line
            group.append(line)
            size += len(line.data)
            if is_full_group(len(group), size):
                break
        return group

    async def _replace_lost(self) -> None:
        """A Redis that fails over, or restarts without its last writes, forgets lines."""
        now = await self._link.look(self.name)
        if any(now.backlog) or now.newest_result != START:
            self._missing_since = None
        elif self._missing_since is None:
            self._missing_since = time.monotonic()
        elif time.monotonic() - self._missing_since > _LOST_AFTER:
            self._missing_since = None
            while self._sent:
                _, line = self._sent.popitem()
                line.attempts += 1
                if line.attempts < _ATTEMPTS:
                    self._unsent.appendleft(line)
                else:
                    self._size -= len(line.data) + _OVERHEAD
                    message = f"The line was sent {_ATTEMPTS} times, and no result came"
                    self._refuse(line.custom_id, "line_lost", message)

    def _refuse(self, name: str | None, code: str, message: str) -> None:
        self._refused.append(never_ran(name, code, message))
