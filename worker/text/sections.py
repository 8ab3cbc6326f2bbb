"""Tokenizes a long chat section by section, and remembers the sections for its next turn.

Sections also keep each call into the tokenizer short. Its results are read and freed with the GIL
held, which for a whole long chat would hold up the engine.
"""

from __future__ import annotations

import hashlib
import re
import threading
from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence

from tailrace.worker.text.markers import MarkerEncoder
from tailrace.worker.text.tokenizer import Tokenizer

_SHORTEST = 2048  # Characters in a section.
_REMEMBERED = 2**22  # Tokens, of four bytes each.


class SectionEncoder:
    """Gives the ids that `encoder` gives for the whole text. Threads may share it."""

    def __init__(self, encoder: MarkerEncoder, tokenizer: Tokenizer, used: Collection[str]) -> None:
        """`used` holds the tokens that the template is likely to write."""
        self._encoder = encoder
        seams = _seams(tokenizer, set(used) & set(encoder.markers.values()))
        self._seam = re.compile("|".join(map(re.escape, seams)) or "(?!)")
        self._known: OrderedDict[bytes, array[int]] = OrderedDict()  # Least recently used first.
        self._tokens = 0
        self._lock = threading.Lock()

    def encode(self, text: str, tagged: Sequence[int], salt: str | None) -> list[int]:
        """Only texts with the same `salt` share sections, so timing betrays nobody else's text."""
        ids: list[int] = []
        start = 0
        for end in (*self._cuts(text, tagged), len(text)):
            own = tagged[bisect_left(tagged, start) : bisect_left(tagged, end)]
            section = text[start:end], [offset - start for offset in own]
            if salt is None or end == len(text):  # The last section grows with the next turn.
                ids += self._encoder.encode(*section)
            else:
                ids += self._recall(*section, salt)
            start = end
        return ids

    def _cuts(self, text: str, tagged: Sequence[int]) -> Iterator[int]:
        """Each depends only on the text up to it, so a chat that grows keeps its cuts."""
        position = _SHORTEST
        while match := self._seam.search(text, position):
            position = match.end()
            if bisect_left(tagged, match.start()) == bisect_left(tagged, match.end()):
                yield match.start()
                position += _SHORTEST

    def _recall(self, text: str, tagged: list[int], salt: str) -> array[int]:
        name = hashlib.blake2b(f"{salt!r}{tagged}{text}".encode(), digest_size=16).digest()
        with self._lock:
            if name in self._known:
                self._known.move_to_end(name)
                return self._known[name]
        ids = array("I", self._encoder.encode(text, tagged))
        with self._lock:
            if self._known.setdefault(name, ids) is ids:
                self._tokens += len(ids)
            while self._tokens > _REMEMBERED:
                self._tokens -= len(self._known.popitem(last=False)[1])
        return ids


def _seams(tokenizer: Tokenizer, markers: Collection[str]) -> list[str]:
    """The markers before which the tokenizer always splits, whatever stands around them."""
    added = tokenizer.backend.get_added_tokens_decoder().values()
    joined = "\0".join(token.content for token in added)
    tails = {token.content[n:] for token in added for n in range(1, len(token.content))}
    return [
        marker
        for token in added
        if (marker := token.content) in markers
        and not (token.normalized or token.lstrip or token.single_word)
        and re.match(r"[^\w\s]", marker)  # The token before may strip space, or be a single word.
        # No other token overlaps its start.
        and joined.count(marker) == 1
        and not any(marker[:n] in tails for n in range(1, len(marker)))
    ]
