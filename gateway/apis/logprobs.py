"""Log-probabilities in their three shapes: chat's, plain completions' and vLLM's for a prompt."""

from __future__ import annotations

import codecs
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from tailrace.gateway.bodies import Json
from tailrace.protocol.events import Scored, Text

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def spell(piece: bytes) -> str:
    """A token as text. Parts of characters are spelled out, so that no two look alike."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


@dataclass
class ShownToken:
    """A generated token, and the part of it that is in the answer's text."""

    scored: Scored
    shown: bytes = b""


class TextScores:
    """Matches one choice's scored tokens with its text.

    Reasoning, calls, markup and stop strings are no part of the text, and may share a token with
    it. A token's entry waits until it is known how much of the token the text holds.
    """

    def __init__(self) -> None:
        self._settled: list[ShownToken] = []
        self._waiting: deque[ShownToken] = deque()
        self._start = 0  # Of the first that waits, in the bytes of all the tokens.

    def __bool__(self) -> bool:
        """Whether `take` would give any of the text."""
        return any(entry.shown for entry in reversed(self._settled))

    def add(self, scores: Sequence[Scored]) -> None:
        self._waiting.extend(map(ShownToken, scores))

    def show(self, text: Text) -> None:
        if not self._waiting:
            return
        source = text.source
        if source is None:  # The first logs give none, so every token so far counts.
            size = sum(len(entry.scored.token.piece) for entry in self._waiting)
            source = ((self._start, self._start + size),)
        for start, end in source:
            while self._waiting and self._start < end:
                entry = self._waiting[0]
                piece = entry.scored.token.piece
                entry.shown += piece[max(start - self._start, 0) : end - self._start]
                if end < self._start + len(piece):
                    break
                self._settled.append(self._waiting.popleft())
                self._start += len(piece)

    def close(self) -> None:
        self._settled += self._waiting
        self._waiting.clear()

    def take(self) -> list[ShownToken]:
        entries, self._settled = self._settled, []
        return entries


def chat_logprobs(entries: Sequence[ShownToken]) -> Json:
    """End to end, the bytes in `content` are the text."""
    content = [
        _candidate(entry.shown, entry.scored.token.logprob)
        | {"top_logprobs": [_candidate(x.piece, x.logprob) for x in entry.scored.top]}
        for entry in entries
        if entry.shown
    ]
    return {"content": content, "refusal": None}


def _candidate(piece: bytes, logprob: float) -> Json:
    return {"token": spell(piece), "logprob": logprob, "bytes": list(piece)}


def prompt_logprobs(scores: Sequence[Scored], top: int) -> list[Json | None]:
    return [
        {
            str(c.id): {"logprob": c.logprob, "rank": c.rank, "decoded_token": spell(c.piece)}
            for c in (scored.token, *scored.top[:top])
        }
        if scored.token.rank
        else None
        for scored in scores
    ]


def completion_logprobs(scores: Sequence[Scored], offsets: list[int], top: int) -> Json:
    return {
        "tokens": [spell(scored.token.piece) for scored in scores],
        "token_logprobs": [s.token.logprob if s.token.rank else None for s in scores],
        "top_logprobs": [_alternatives(s, top) if s.token.rank else None for s in scores],
        "text_offset": offsets,
    }


def _alternatives(scored: Scored, top: int) -> dict[str, float]:
    alternatives: dict[str, float] = {}
    for candidate in (*scored.top[:top], scored.token):
        # Two ids may share a spelling. Harnesses look for the maximum, so the likelier stays.
        alternatives.setdefault(spell(candidate.piece), candidate.logprob)
    return alternatives


class TextOffsets:
    """Counts characters through a run of tokens. The parts of one character share its offset."""

    def __init__(self, start: int = 0) -> None:
        self.position = start
        self._decoder = _Utf8Decoder(errors="replace")

    def advance(self, piece: bytes) -> int:
        """Pass a token, and return where it began."""
        start = self.position
        self.position += len(self._decoder.decode(piece))
        return start


def prompt_offsets(scores: Sequence[Scored], text: str) -> list[int]:
    counter = TextOffsets()
    offsets = []
    for scored in scores:
        offsets.append(min(start := counter.advance(scored.token.piece), len(text)))
        if start == 0 and counter.position:
            # A tokenizer may put a start token and a space before the text. They take no room.
            seen = text[: counter.position]
            piece = scored.token.piece.decode(errors="ignore")
            if piece not in seen:
                counter.position = counter.position - 1 if piece.removeprefix(" ") in seen else 0
    return offsets
