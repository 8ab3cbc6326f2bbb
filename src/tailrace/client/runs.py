"""The parts of a batch run: sending lines, reading results, and reporting progress."""

from __future__ import annotations

import asyncio
import os
import secrets
import time
from collections import deque
from collections.abc import Callable, Sized
from dataclasses import dataclass

import msgspec

from tailrace.client.errors import TailraceError, Unreachable
from tailrace.client.inbox import (
    START,
    BatchResult,
    EntryId,
    InboxClient,
    ResultEntry,
    decode_result,
    is_full_group,
)
from tailrace.protocol.batchfile import custom_id, error_line
from tailrace.protocol.reports import RunProgress, RunReport, RunStatus

LINES, SIZE = 4096, 32 * 2**20

# A line is also held as a job, a log and a result, and others need Redis too.
_SHARE_OF_MEMORY = 8
_LARGEST_SHARE = 4
_OVERHEAD = 1024  # Bytes that even the shortest line counts for.
_LOST_AFTER = 2.0  # Seconds for which Redis must show no trace of lines that it took.
_ATTEMPTS = 5
_WAIT = 0.25  # Seconds for which a read waits for results.
_REPORT_INTERVAL = 1.0  # Seconds.


class ResultReader:
    """A reader of one batch's results, a page at a time.

    It ends after `count` results, or else once all that was submitted before it has been read.
    """

    def __init__(self, inbox: InboxClient, name: str, count: int | None, delete: bool) -> None:
        self.is_over = count is not None and count <= 0
        self._inbox = inbox
        self._name = name
        self._left = count
        self._delete = delete
        self._page: list[ResultEntry] = []
        self._after = START
        self._newest_line: EntryId | None = None

    async def next_page(self) -> list[BatchResult]:
        """The next results, which may be none yet."""
        if self._left is None and not self._page and await self._is_all_read():
            self.is_over = True
            return []
        self._page = (await self._inbox.read(self._name, self._after, _WAIT))[: self._left]
        if self._page:
            self._after = self._page[-1].id
        if self._left is not None:
            self._left -= len(self._page)
            self.is_over = not self._left
        return [decode_result(entry.line) for entry in self._page]

    async def release(self, count: int) -> None:
        """The reader has dealt with this many of the page's results."""
        if self._delete:
            await self._inbox.delete(self._name, self._page[:count])

    async def _is_all_read(self) -> bool:
        now = await self._inbox.look(self._name)
        if self._newest_line is None:
            self._newest_line = now.newest_line
        is_all_taken = not START < now.oldest_line <= self._newest_line
        return is_all_taken and not now.backlog.unfinished and now.newest_result <= self._after


@dataclass
class _PendingLine:
    custom_id: str
    data: bytes
    attempts: int = 0


class SendWindow:
    """A run's lines in flight, each held until its result is back in case Redis loses it."""

    def __init__(self, inbox: InboxClient, lines: int = LINES, size: int = SIZE) -> None:
        if min(lines, size) < 1:
            raise ValueError("A window needs room for at least one line and one byte")
        self.name = f"run-{secrets.token_hex(16)}"
        self.is_blocked = False  # Redis is too full for the next lines.
        self.has_all = False  # Its owner has no more lines to add.
        self._added = self._done = self._failed = 0
        self._inbox = inbox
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
        self._memory = await self._inbox.memory_limit()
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
        entries = await self._inbox.read(self.name, START, 0 if self._refused else _WAIT)
        await self._inbox.delete(self.name, entries)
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
        await self._inbox.try_to_cancel(self.name)

    async def _send(self) -> None:
        self.is_blocked = False
        while group := self._next_group():
            if not await self._inbox.try_to_add(self.name, [line.data for line in group]):
                self.is_blocked = True
                self._unsent.extendleft(self._sent.pop(line.custom_id) for line in reversed(group))
                if not self._sent and time.monotonic() - self._moved_at > self._inbox.patience:
                    raise Unreachable(
                        f"Gave up after {self._inbox.patience:g} s: {self._inbox.where} is full"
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
        now = await self._inbox.look(self.name)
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
        self._refused.append(decode_result(error_line(name, code, message)))


class RunReporter:
    """A context that reports a run's progress once a second, and at its exit how the run ended."""

    def __init__(self, inbox: InboxClient, name: str, progress: Callable[[], RunProgress]) -> None:
        self.failure: str | None = None  # For a caller that can name the cause of its error.
        self._inbox = inbox
        self._name = name
        self._progress = progress
        self._started = time.monotonic()

    async def __aenter__(self) -> None:
        self._repeating = asyncio.create_task(self._repeat())

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._repeating.cancel()
        await asyncio.wait([self._repeating])
        progress = self._progress()
        if isinstance(error, Exception):
            await self._report("failed", self.failure or _explain(error))
        elif progress.may_grow or progress.done < progress.total:
            await self._report("cancelled", "It was interrupted")
        else:
            await self._report("completed")

    async def _repeat(self) -> None:
        while True:
            await self._report("in_progress")
            await asyncio.sleep(_REPORT_INTERVAL)

    async def _report(self, status: RunStatus, reason: str | None = None) -> None:
        age = round(time.monotonic() - self._started, 3)
        report = RunReport(status=status, reason=reason, progress=self._progress(), age=age)
        await self._inbox.try_to_report(self._name, msgspec.json.encode(report))


def _explain(error: Exception) -> str:
    """An error's own message may quote a path or a request."""
    if isinstance(error, TailraceError):
        return "Redis was away or full, or refused a command"
    if isinstance(error, OSError) and error.errno:
        return f"It could not read or write: {os.strerror(error.errno)}"
    return f"Its program raised {type(error).__name__}"
