"""How far each rank has come. When a step hangs, the one that is behind holds up the others."""

from __future__ import annotations

import mmap
from pathlib import Path

_MARKS_IN_A_STEP = 1 << 20  # At most.


class RankProgress:
    """A counter for each rank, in a file that all of them map: a stuck rank answers no question."""

    def __init__(self, folder: Path, rank: int, size: int) -> None:
        with (folder / "progress").open("a+b") as file:
            file.truncate(8 * size)
            self._marks = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self._rank = rank

    def next_stage(self) -> None:
        """At a step's start and at its end. It evens out the marks that a failed step left out."""
        self._marks[self._rank] += _MARKS_IN_A_STEP - self._marks[self._rank] % _MARKS_IN_A_STEP

    def mark(self) -> None:
        self._marks[self._rank] += 1

    def laggard(self) -> int | None:
        """`None` unless exactly one rank is last."""
        marks = list(self._marks)
        return marks.index(min(marks)) if marks.count(min(marks)) == 1 else None
