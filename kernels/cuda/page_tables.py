"""The page tables that attention reads, kept on the device from one step to the next.

FlashInfer wants the spans' tables end to end, so a page that one span gains moves all the later
ones. A kernel therefore builds each step's list from the last step's, and from the few entries
that the host sends.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.staging import Staged
from tailrace.kernels.cuda.tables import Indices, Spans, indices, offsets_of
from tailrace.kernels.interface.state import Paged

_BLOCK = 2048


class PageLists(NamedTuple):
    """The pages that each of a step's spans attends to. Those before a window are left out."""

    pages: Tensor  # On the device, in int32. It may go on past the last span's.
    offsets: Indices  # Where each span's begin, and where the last span's end.
    last_page_fill: Indices  # From 1 to the page size.
    token_slots: Indices  # `page * page_size + offset`, for each new token.


class _Listed(NamedTuple):
    """What the device holds of each span of the last step."""

    keys: tuple[int | None, ...]
    first: Indices  # The first entry of its table that is listed.
    settled: Indices  # The entries before this one do not change.
    offsets: Indices
    message: tuple[object, ...]  # If the next step's is equal, so is its list.


class PageTable:
    """One shape's `PageLists`, step after step, in `pages` while they fit its `capacity`.

    Unless it `keeps` them, the host sends every entry at every step.
    """

    def __init__(
        self, shape: Paged, page_size: int, device: torch.device, capacity: int, *, keeps: bool
    ) -> None:
        self.pages = torch.zeros(capacity, dtype=torch.int32, device=device)
        self._shape = shape
        self._page_size = page_size
        # A graph reads `pages` at one address, so the last step's list needs a copy of its own.
        self._copies = [torch.empty_like(self.pages) for _ in range(2 * keeps)]
        self._last: _Listed | None = None

    def update(self, spans: Spans) -> PageLists:
        window, page_size = self._shape.window, self._page_size
        last, self._last = self._last, None
        settled = spans.starts // page_size
        first = np.zeros_like(settled)
        if window is not None:
            first = np.maximum(spans.starts + 1 - window, 0) // page_size
        # FlashInfer takes a sequence's length from its pages, so spare ones must stay out.
        last_page, last_slot = np.divmod(spans.starts + spans.lengths - 1, page_size)
        ends = last_page + 1
        offsets = offsets_of(ends - first)
        fits = offsets[-1] <= len(self.pages)

        kept = sources = np.zeros_like(first)
        if fits and last is not None:
            kept, sources = _kept(last, spans.keys, first, settled)
        begins = first + kept
        fresh: list[int] = []
        runs = zip(spans.tables(self._shape), begins.tolist(), ends.tolist(), strict=True)
        for table, begin, end in runs:
            fresh += table[begin:end]
        sent, sent_offsets = indices(fresh), offsets_of(ends - begins)
        if len(sent) != sent_offsets[-1]:
            raise ValueError("a page table ends before its span does")

        pages, device = self.pages, self.pages.device
        if fits and self._copies:
            message = spans.keys, first.tobytes(), kept.tobytes(), offsets.tobytes(), fresh
            if last is None or message != last.message:
                edits = Staged([offsets, kept, sources, sent_offsets, sent], device, torch.int32)
                splice(*[*edits.upload(), *self._copies, pages])
                self._copies.reverse()
            self._last = _Listed(spans.keys, first, settled, offsets, message)
        elif fits:
            whole = Staged([sent], device, torch.int32).host[: len(sent)]
            pages[: len(sent)].copy_(whole, non_blocking=True)
        else:
            (pages,) = Staged([sent], device, torch.int32).upload()

        entries, within = np.divmod(spans.positions, page_size)
        entries += (sent_offsets[:-1] - begins)[spans.token_spans]
        return PageLists(pages, offsets, last_slot + 1, sent[entries] * page_size + within)


def _kept(
    last: _Listed, keys: tuple[int | None, ...], first: Indices, settled: Indices
) -> tuple[Indices, Indices]:
    """How many entries of each span the last step's list has, and where they begin in it."""
    if keys == last.keys and None not in keys:
        before = np.arange(len(keys))
    else:
        known = dict(zip(last.keys, range(len(last.keys)), strict=True))
        known.pop(None, None)
        before = indices([known.get(key, -1) for key in keys])
    passed = first - last.first[before]  # Negative if a window went back, after a draft.
    kept = np.maximum(np.minimum(settled, last.settled[before]) - first, 0)
    return kept * ((before >= 0) & (passed >= 0)), last.offsets[before] + passed


def splice(
    offsets: Tensor,
    kept: Tensor,
    sources: Tensor,
    sent_offsets: Tensor,
    sent: Tensor,
    old: Tensor,
    new: Tensor,
    pages: Tensor,
) -> None:
    """Writes to `new` and to `pages` each span's `kept` entries of `old`, then those `sent`."""
    _splice[(len(kept),)](offsets, kept, sources, sent_offsets, sent, old, new, pages, _BLOCK)


@triton.jit
def _splice(offsets, kept, sources, sent_offsets, sent, old, new, pages, BLOCK: tl.constexpr):
    span = tl.program_id(0)
    first, end = tl.load(offsets + span), tl.load(offsets + span + 1)
    reused, source = tl.load(kept + span), tl.load(sources + span)
    own = sent + tl.load(sent_offsets + span) - reused
    base = first
    while base < end:
        at = base + tl.arange(0, BLOCK)
        entry, inside = at - first, at < end
        page = tl.load(old + source + entry, entry < reused, 0)
        page += tl.load(own + entry, inside & (entry >= reused), 0)
        tl.store(new + at, page, inside)
        tl.store(pages + at, page, inside)
        base += BLOCK
