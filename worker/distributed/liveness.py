"""How ranks watch each other. It needs no torch, so a follower watches from its first moment."""

import mmap
import signal
import time
from pathlib import Path

import psutil

from tailrace.protocol.errors import SetupError

POLL_INTERVAL = 0.2  # Seconds.
# Counted in polls, not seconds, so that a group which is paused as a whole blames nobody.
_POLLS_WHILE_STOPPED = 10
_MARKS_IN_A_STEP = 1 << 20  # At most.

DRAIN = signal.SIGUSR1
"""From a follower that got SIGTERM. Unlike a second SIGTERM, it never ends a grace period."""

FAILURE = "a rank failed; the group exits"


class StopDetector:
    """Tells when a process has been stopped for 2 s.

    It asks the system, because a rank that is merely busy may send no sign of life for long.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._polls = 0

    def has_lasted(self) -> bool:
        """Call once at each poll."""
        try:
            is_stopped = psutil.Process(self._pid).status() == psutil.STATUS_STOPPED
        except psutil.Error:
            is_stopped = False
        self._polls = self._polls + 1 if is_stopped else 0
        return self._polls >= _POLLS_WHILE_STOPPED


def cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"


def exit_note(folder: Path, rank: int) -> Path:
    """Where a follower says why it exits. Rank 0 may be too busy, or stuck, to read an answer."""
    return folder / f"rank-{rank}"


class RankProgress:
    """How far each rank has come, in a file that all of them map, as a stuck one cannot answer.

    What it says of another node's ranks is late by a moment, which only makes a verdict later.
    """

    def __init__(self, folder: Path, rank: int, size: int) -> None:
        with (folder / "progress").open("a+b") as file:
            file.truncate(2 * 8 * size)
            self._words = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self._marks, self._failures = self._words[:size], self._words[size:]
        self._rank = rank

    def snapshot(self) -> list[int]:
        return list(self._words)

    def merge(self, snapshot: list[int]) -> None:
        """Takes in another node's. Words only grow, so no rank's own is ever written over."""
        for index, word in enumerate(snapshot):
            if word > self._words[index]:
                self._words[index] = word

    def next_stage(self) -> None:
        """At a step's start and end. It evens out the marks that a failed capture left out."""
        self._marks[self._rank] += _MARKS_IN_A_STEP - self._marks[self._rank] % _MARKS_IN_A_STEP

    def mark(self) -> None:
        self._marks[self._rank] += 1

    def all_fail_here(self) -> bool:
        """For a rank whose step raised. Waits until all have failed at its mark, or one is past."""
        here = self._failures[self._rank] = self._marks[self._rank]
        while any(failure != here for failure in self._failures):
            if max(self._marks) > here:
                return False
            time.sleep(0.001)
        return True

    def laggard(self) -> int | None:
        """The rank that the others wait for. `None` unless exactly one is last."""
        marks = list(self._marks)
        return marks.index(min(marks)) if marks.count(min(marks)) == 1 else None
