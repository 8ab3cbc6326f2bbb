"""Turns generated tokens into text, one at a time."""

from __future__ import annotations

import codecs
from array import array
from collections.abc import Iterable

import structlog

from tailrace.worker.text.tokenizer.stops import TextSpan
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer

log = structlog.get_logger()

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Yields whole characters, and U+FFFD for bytes that cannot be one.

    SentencePiece puts a space before the first word of a text. `starts_text` drops it, as a chat
    answer needs; a completion continues its prompt, and keeps it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        starts_text: bool,
        skip_special_tokens: bool,
        alignment: ByteAlignment | None = None,
    ) -> None:
        self.length = 0  # Characters so far.
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._drop_space = starts_text and tokenizer.drops_leading_space
        self._decoder = _Utf8Decoder(errors="replace")
        self._alignment = alignment

    def push(self, id: int) -> str:
        piece = self._tokenizer.piece(id)
        if id in self._skipped:
            return self._decode(b"", dropped=len(piece))
        if not piece:
            # Output heads are often padded past the vocabulary, so a model can draw such an id.
            log.warning("token is not in the tokenizer's vocabulary", token_id=id)
            return ""
        dropped = self._drop_space and piece.startswith(b" ")
        self._drop_space = False
        return self._decode(piece[dropped:], dropped=dropped)

    def spell(self, id: int) -> TextSpan:
        """A special token, even if those are skipped. Call `flush` first."""
        return TextSpan(self.length, self._decode(self._tokenizer.piece(id)))

    def flush(self) -> str:
        """Ends the text. An unfinished character becomes U+FFFD."""
        return self._decode(b"", final=True)

    def _decode(self, data: bytes, *, dropped: int = 0, final: bool = False) -> str:
        text = self._decoder.decode(data, final)
        self.length += len(text)
        if self._alignment:
            self._alignment.add(dropped, data, text)
        return text


class ByteAlignment:
    """Which bytes of the tokens' pieces, end to end, each character was decoded from."""

    def __init__(self) -> None:
        self._size = 0
        self._pending = bytearray()  # Of an unfinished character.
        self._positions = array("L")  # Of each byte that went to the decoder.
        self._bounds = array("L", [0])  # Where each character begins in `_positions`.

    def add(self, dropped: int, data: bytes, text: str) -> None:
        """After `dropped` bytes that it never saw, the decoder took `data` and gave `text`."""
        self._size += dropped + len(data)
        self._positions.extend(range(self._size - len(data), self._size))
        self._pending += data
        for character in text:
            size = len(character.encode())
            try:
                self._pending[:size].decode()
            except UnicodeDecodeError as error:  # The character is a U+FFFD for these bytes.
                size = error.end
            del self._pending[:size]
            self._bounds.append(self._bounds[-1] + size)

    def source(self, spans: Iterable[TextSpan]) -> tuple[tuple[int, int], ...]:
        """The ranges of bytes that spell the spans."""
        ranges: list[tuple[int, int]] = []
        for span in spans:
            first, last = self._bounds[span.start], self._bounds[span.start + len(span.text)]
            for position in self._positions[first:last]:
                start = ranges.pop()[0] if ranges and ranges[-1][1] == position else position
                ranges.append((start, position + 1))
        return tuple(ranges)
