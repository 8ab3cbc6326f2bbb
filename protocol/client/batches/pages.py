"""Reading a batch's results, a page at a time."""

from __future__ import annotations

from tailrace.protocol.client.batches.link import START, EntryId, InboxClient, ResultEntry
from tailrace.protocol.client.batches.values import BatchResult, decode_result

_WAIT = 0.25  # Seconds.


class ResultReader:
    """Ends after `count` results, or else once all that was submitted before it has been read."""

    def __init__(self, link: InboxClient, name: str, count: int | None, delete: bool) -> None:
        self.is_over = count is not None and count <= 0
        self._link = link
        self._name = name
        self._left = count
        self._delete = delete
        self._page: list[ResultEntry] = []
        self._after = START
        self._newest_line: EntryId | None = None

    async def turn(self) -> list[BatchResult]:
        """The next results, which may be none yet."""
        if self._left is None and not self._page and await self._is_all_read():
            self.is_over = True
            return []
        self._page = (await self._link.read(self._name, self._after, _WAIT))[: self._left]
        if self._page:
            self._after = self._page[-1].id
        if self._left is not None:
            self._left -= len(self._page)
            self.is_over = not self._left
        return [decode_result(entry.line) for entry in self._page]

    async def release(self, count: int) -> None:
        """The reader has dealt with this many of the page's results."""
        if self._delete:
            await self._link.delete(self._name, self._page[:count])

    async def _is_all_read(self) -> bool:
        now = await self._link.look(self._name)
        if self._newest_line is None:
            self._newest_line = now.newest_line
        is_all_taken = not START < now.oldest_line <= self._newest_line
        return is_all_taken and not now.backlog.unfinished and now.newest_result <= self._after
