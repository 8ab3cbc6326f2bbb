"""Which worker wrote which stretch of a log.

The log does not say. A claim notes its worker and the log's length in the job's hash, and from the
second on it also sends each reader a delivery with no records.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable

ReadShifts = Callable[[], Awaitable[bytes | None]]  # `None` while Redis is away.


class WorkerTracker:
    """Looks at the job's hash only after a hint that it has changed, so not for every token."""

    def __init__(self, read: ReadShifts) -> None:
        self.worker = b""  # Wrote the last stretch. Empty if that is unknown.
        self.may_have_changed = True
        self._read = read
        self._starts: list[tuple[int, bytes]] = []

    async def stretch(self, offset: int, size: int) -> int:
        """How many of the `size` bytes at `offset` are one worker's."""
        if self.may_have_changed:
            self.may_have_changed = False  # Before the read, during which a hint may come.
            if (noted := await self._read()) is not None:
                words = noted.split()
                self._starts = list(zip(map(int, words[::2]), words[1::2], strict=True))
            # The first claim that is noted sends no hint, and older workers note none.
            self.may_have_changed |= not noted
        for start, worker in self._starts:
            if start > offset:
                return min(size, start - offset)
            self.worker = worker
        return size
