"""The kinds of state that a layer can keep, and where a step finds a sequence's own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from tailrace.kernels.interface.lora import NO_ADAPTER


@dataclass(frozen=True)
class PagedKV:
    """The state of an attention layer: a key and a value for past tokens, in pages."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # A token sees this many, itself included.
    sinks: bool = False  # Each head has a logit of its own, which takes a share of the softmax.
    bidirectional: bool = False  # A token of an image also sees the rest of that image.


@dataclass(frozen=True)
class LatentKV:
    """The state of latent attention: one entry for past tokens, which all heads share, in pages.

    All of an entry is its key, and its first `latent` elements are also its value. Entry `e` stands
    for the `stride` tokens from `e * stride` on. The last of them writes it to that token's own
    page, and is the first to see it.
    """

    heads: int
    latent: int
    rope: int  # The elements that are only a key.
    scale: float
    window: int | None = None  # As in `PagedKV`. Only with a stride of one.
    stride: int = 1  # A power of two.
    # The widths of the key and the value that a head makes of a latent, if every token sees all the
    # entries before it. A back end may then expand them, where that is cheaper.
    expanded: tuple[int, int] | None = None

    @property
    def width(self) -> int:
        return self.latent + self.rope

    def page_entries(self, page_size: int) -> int:
        return max(page_size // self.stride, 1)


@dataclass(frozen=True)
class Recurrent:
    """State of a fixed size, in float32. Each copy of it takes a slot."""

    size: tuple[int, ...]

    @classmethod
    def of_convolution(cls, channels: int, taps: int) -> Recurrent:
        """The inputs before the current one, oldest first."""
        return cls((taps - 1, channels))

    @classmethod
    def of_compressor(cls, series: int, width: int) -> Recurrent:
        """The entries that have begun, each as a softmax under way."""
        return cls((series, 3, width))

    @classmethod
    def of_delta_rule(cls, value_heads: int, key_dim: int, value_dim: int) -> Recurrent:
        return HeadMatrices((value_heads, key_dim, value_dim))


@dataclass(frozen=True)
class HeadMatrices(Recurrent):
    """The state of DeltaNet or Mamba-2, whose size is `[heads, key_dim, value_dim]`."""


Paged = PagedKV | LatentKV
State = Paged | Recurrent


@dataclass(frozen=True)
class Cache:
    """The pages or slots of one state. Only the back end that allocated them knows their layout.

    What has not been written for a sequence may hold anything, NaN included.
    """

    shape: State
    data: Tensor
    scales: Tensor | None = None  # Of pages in FP8.


NO_ENTRY = -1


class Entries(NamedTuple):
    """A cache of `LatentKV` to attend to: all that a token sees of it, or only those `chosen`.

    `chosen` is `[tokens, count]`, int32, and names no entry twice. Those that are negative, or that
    the token cannot see yet, are passed over. A cache with a window has none.
    """

    cache: Cache
    chosen: Tensor | None = None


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
    # Lets a device keep the tables. Those of two successive spans with one key are the same before
    # the page of the lower `start`, apart from pages that a window has left behind.
    key: int | None = None
    adapter: int = NO_ADAPTER  # Its slot in every `LoraBank`.

    def table(self, shape: Paged) -> Sequence[int]:
        return self.pages if shape.window is None else self.window_pages

    def first_visible(self, shape: Paged) -> int:
        """The first position that any of the new tokens attends to."""
        return 0 if shape.window is None else max(0, self.start + 1 - shape.window)
