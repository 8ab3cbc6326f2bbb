"""A loaded model, as the engine sees it: how much memory its state takes, and how to run it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from tailrace.kernels.interface.backend import Executor


@dataclass(frozen=True)
class Footprint:
    """Bytes over all layers. Zero means that the model has no state of that kind."""

    page: int = 0
    window_page: int = 0
    slot: int = 0
    window: int = 0  # The widest, in tokens.
    private_pages: bool = False  # Sequences with one prefix each hold a copy of its state.


@dataclass(frozen=True)
class Capacity:
    """A step's spans name only pages and slots below these numbers."""

    pages: int
    window_pages: int = 0
    slots: int = 0


class LanguageModel(Protocol):
    @property
    def implementation(self) -> str:
        """`native` or `transformers`."""

    @property
    def footprint(self) -> Footprint: ...

    def executor(self, capacity: Capacity, max_spans: int) -> Executor:
        """Allocates the state."""

    def room(self) -> int:
        """The fewest bytes that a GPU has had free since the last call, or what a CPU has now.

        Memory that is no longer in use, as that of a dropped executor, is then handed back.
        """

    def counters(self) -> dict[str, int]:
        """For the worker's report. Called from another thread."""
