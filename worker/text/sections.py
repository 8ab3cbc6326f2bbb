"""Tokenizes a long chat section by section, and remembers the sections for its next turn.

Sections also keep each call into the tokenizer short. Its results are read and freed with the GIL
held, which for a whole long chat would hold up the engine.
"""

from __future__ import annotations

import hashlib
import re
from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence

from tailrace.worker.recent import LRUCache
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
        self._known: LRUCache[bytes, array[int]] = LRUCache(_REMEMBERED)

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
        if (ids := self._known.get(name)) is None:
            ids = array("I", self._encoder.encode(text, tagged))
            self._known.put(name, ids, cost=len(ids))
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
