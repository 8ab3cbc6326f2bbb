"""Reading server-sent events, however their bytes are split."""

from __future__ import annotations

from typing import NamedTuple


class _SseFrame(NamedTuple):
    id: str | None
    data: bytes  # Empty for a comment.


class _SseParser:
    """A frame that the end of the connection cuts short is never given out."""

    def __init__(self) -> None:
        self._rest = bytearray()
        self._id: str | None = None
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> list[_SseFrame]:
        self._rest += chunk
        if b"\n" not in chunk:
            return []
        *lines, self._rest = self._rest.split(b"\n")
        return [frame for line in lines if (frame := self._take(bytes(line.removesuffix(b"\r"))))]

    def _take(self, line: bytes) -> _SseFrame | None:
        name, colon, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            self._data.append(value)
        elif name == b"id":
            self._id = value.decode()
        elif colon and not name:
            return _SseFrame(None, b"")
        elif not line and self._data:
            frame = _SseFrame(self._id, b"\n".join(self._data))
            self._id, self._data = None, []
            return frame
        return None
