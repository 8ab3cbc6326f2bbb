"""The reader of batch files."""

from __future__ import annotations

from tailrace.protocol.batchfile.cursor import _TextCursor
from tailrace.protocol.batchfile.formats import _TextDecoder, describe, wrong_format
from tailrace.protocol.batchfile.lines import InputLine
from tailrace.protocol.batchfile.splitter import Splitter
from tailrace.protocol.errors import RequestError

MAX_LINE = 64 * 2**20
_PIECE = 2**16  # Bounds what one match of a pattern can cost.
_PREAMBLE = 100  # Lines with no object, after which a file is taken for another format.


class BatchFileReader:
    """Gives the same lines however the file is cut into chunks, and holds one line at most.

    A file in another format raises `RequestError`, once and before it has given any line.
    """

    def __init__(self, max_line: int = MAX_LINE) -> None:
        self._decoder = _TextDecoder()
        self._cursor = _TextCursor(max_line)
        self._splitting = Splitter(self._cursor, max_line, self._found).run()
        self._lines: list[InputLine] = []
        self._is_batch = False

    def feed(self, chunk: bytes) -> list[InputLine]:
        for start in range(0, len(chunk), _PIECE):
            self._read(chunk[start : start + _PIECE], final=False)
        return self._hand_over()

    def close(self) -> list[InputLine]:
        self._read(b"", final=True)
        return self._hand_over()

    def _read(self, piece: bytes, *, final: bool) -> None:
        if self._cursor.ended:
            return
        try:
            self._cursor.extend(self._decoder.decode(piece, final=final))
            self._cursor.ended = final
            next(self._splitting, None)
            if final and not self._is_batch:
                raise self._refusal()
        except RequestError:
            self._cursor.ended = True
            raise

    def _found(self, line: InputLine) -> None:
        self._lines.append(line)
        self._is_batch = self._is_batch or line.data.startswith(b"{")
        if not self._is_batch and len(self._lines) > _PREAMBLE:
            raise self._refusal()

    def _refusal(self) -> RequestError:
        return wrong_format(describe([line.data for line in self._lines]))

    def _hand_over(self) -> list[InputLine]:
        if not self._is_batch:
            return []
        lines, self._lines = self._lines, []
        return lines
