"""A loaded model, as the engine sees it: how much memory its state takes, and how to run it."""

from dataclasses import dataclass
from typing import Protocol

from tailrace.kernels.interface.backend import Executor
from tailrace.worker.models.offload.interface import DiskCache, Transfers


@dataclass(frozen=True)
class Footprint:
    """The bytes of one page or slot, over all layers. Zero means no state of that kind."""

    page: int = 0
    window_page: int = 0
    slot: int = 0
    window: int = 0  # The widest, in tokens.
    private_pages: bool = False  # Sequences with one prefix each hold a copy of its state.
    # All of the state changes once a sequence is longer than this, as LongRoPE's keys do.
    rope_switch: int | None = None


@dataclass(frozen=True)
class Capacity:
    """The size of a KV cache, in pages and slots. A step names only those below these numbers."""

    pages: int
    window_pages: int = 0
    slots: int = 0


class LanguageModel(Protocol):
    """A model whose weights are loaded, on one rank or several."""

    @property
    def implementation(self) -> str:
        """`native` or `transformers`."""

    @property
    def batched(self) -> bool:
        """Whether a step's sequences share one forward pass."""

    @property
    def footprint(self) -> Footprint: ...

    def executor(self, capacity: Capacity, max_spans: int) -> Executor:
        """Allocates the state."""

    def transfers(
        self, executor: Executor, host: Capacity, disk: DiskCache | None
    ) -> Transfers | None:
        """Allocates `host` blocks on each rank, for an executor that has run a step.

        Only the last that it returned may be used. `None` means that the state cannot move.
        """

    def spare_memory(self) -> int:
        """The fewest bytes that a GPU has had free since the last call, or what a CPU has now.

        Memory that is no longer in use, as that of a dropped executor, is then handed back.
        """

    def counters(self) -> dict[str, int]:
        """For the worker's report. Called from another thread."""
