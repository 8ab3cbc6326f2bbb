"""How ranks watch each other. It needs no torch, so a follower watches from its first moment.

How far each rank has come. When a step hangs, the one that is behind holds up the others.
"""

from __future__ import annotations

import mmap
import signal
from pathlib import Path

import psutil

from tailrace.protocol.errors import SetupError

POLL_INTERVAL = 0.2  # Seconds.
# Counted in looks, not seconds, so that a group which is paused as a whole blames nobody.
_LOOKS_WHILE_STOPPED = 10

DRAIN = signal.SIGUSR1
"""From a follower that got SIGTERM. Unlike a second SIGTERM, it never ends a grace period."""

FAILURE = "a rank failed; the group exits"


class StopDetector:
    """Asks the system, because a rank that is merely busy may send no sign of life for long."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._looks = 0

    def has_lasted(self) -> bool:
        """Call once at each look."""
        try:
            is_stopped = psutil.Process(self._pid).status() == psutil.STATUS_STOPPED
        except psutil.Error:
            is_stopped = False
        self._looks = self._looks + 1 if is_stopped else 0
        return self._looks >= _LOOKS_WHILE_STOPPED


def cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"


def exit_note(folder: Path, rank: int) -> Path:
    """Where a follower says why it exits. Rank 0 may be too busy, or stuck, to read an answer."""
    return folder / f"rank-{rank}"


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
