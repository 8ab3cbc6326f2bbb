"""What a layer keeps of a sequence's past, and how a step says where that lies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class PagedKV:
    """The state of an attention layer: a key and a value for past tokens, in pages."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # A token sees this many, itself included.
    sinks: bool = False  # Each head has a logit of its own, which takes a share of the softmax.


@dataclass(frozen=True)
class Recurrent:
    """State of a fixed size, in float32. Each copy of it takes a slot."""

    size: tuple[int, ...]

    @classmethod
    def of_convolution(cls, channels: int, taps: int) -> Recurrent:
        """The inputs before the current one, oldest first."""
        return cls((taps - 1, channels))

    @classmethod
    def of_delta_rule(cls, value_heads: int, key_dim: int, value_dim: int) -> Recurrent:
        return cls((value_heads, key_dim, value_dim))


State = PagedKV | Recurrent


@dataclass(frozen=True)
class Cache:
    """The pages or slots of one state. Only the back end that allocated them knows their layout.

    What has not been written for a sequence may hold anything, NaN included.
    """

    shape: State
    data: Tensor


NOWHERE = -1
"""A page that is out of every window's reach, or the source of a sequence that has no past."""


class SequenceMetadata(NamedTuple):
    """One sequence's part in a step: `length` new tokens, after `start` that are in the cache.

    Position `p` lies in page `p // page_size` of a table, which reaches at least to the span's end.
    A model may leave a table or the slots unused, and must then not look at them.
    """

    start: int
    length: int
    pages: Sequence[int]  # For layers with no window.
    window_pages: Sequence[int] = ()  # For those with one. Pages before its reach are not read.
    # Recurrent state is read from one slot and written to another, or to the same. Spans may share
    # a source, but no span's target is another's source or target.
    source: int = NOWHERE
    target: int = NOWHERE

    def table(self, shape: PagedKV) -> Sequence[int]:
        return self.pages if shape.window is None else self.window_pages

    def first_visible(self, shape: PagedKV) -> int:
        """The first position that any of the new tokens attends to."""
        return 0 if shape.window is None else max(0, self.start + 1 - shape.window)
