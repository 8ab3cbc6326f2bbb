"""The page boundaries at which a later request is likely to start."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from tailrace.worker.engine.sequence import Sequence


class CheckpointBoundaries:
    """Holds the hash of the page before each. One lasts as long as the sequence that set it."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._marks = Counter[bytes]()
        self._marks_of: dict[Sequence, set[bytes]] = {}
        self._pages = Counter[bytes]()  # Of all sequences, computed or not.
        self._pages_of: dict[Sequence, list[bytes]] = {}

    def __contains__(self, page_hash: object) -> bool:
        return page_hash in self._marks

    def add(self, sequence: Sequence) -> None:
        """Mark the end of its prompt, and where it parts from the sequences that are here."""
        count = (len(sequence.tokens) - 1) // self._page_size
        pages = sequence.page_hashes(range(count), self._page_size)
        self._marks_of[sequence] = set()
        self.mark(sequence, len(self._pages.keys() & pages))
        self.mark(sequence, self.of_prompt(sequence))
        self._pages_of[sequence] = pages
        self._pages.update(pages)

    def remove(self, sequence: Sequence) -> None:
        _subtract(self._marks, self._marks_of.pop(sequence, ()))
        _subtract(self._pages, self._pages_of.pop(sequence, ()))

    def mark(self, sequence: Sequence, boundary: int) -> None:
        marks = self._marks_of[sequence]
        if boundary and (page := sequence.page_hash(boundary - 1, self._page_size)) not in marks:
            marks.add(page)
            self._marks[page] += 1

    def of_prompt(self, sequence: Sequence) -> int:
        """It leaves a token to compute, so that the same prompt can start there again."""
        return (sequence.prompt_length - 1) // self._page_size


def _subtract(counts: Counter[bytes], names: Iterable[bytes]) -> None:
    for name in names:
        if (count := counts.pop(name)) > 1:
            counts[name] = count - 1
