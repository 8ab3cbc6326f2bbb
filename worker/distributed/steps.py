"""A step on its way to the followers, who are sent only the pages that they do not have."""

from bisect import bisect_left
from typing import NamedTuple

import torch

from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.state import NOWHERE, SequenceMetadata

# A span whose tables lack their first entries, then how many of them that is, and how many pages
# its window has left behind. It is a plain tuple because those are made several times faster.
_Span = tuple[int, int, list[int], list[int], int, int, int | None, int, int, int]


class EncodedStep(NamedTuple):
    """A `ForwardBatch`, with only the sizes of its tensors. Those go from device to device."""

    tokens: list[int]
    spans: list[_Span]
    rows: list[int]
    places: list[int] | None
    embeddings: tuple[int, ...] | None
    pending: dict[int, int]
    sampled: int


class StepEncoder:
    """Rank 0's end. Every step that it encodes must reach each `StepDecoder`, in order."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._starts: dict[int | None, int] = {}  # Of the last step's spans, by key.

    def __call__(self, batch: ForwardBatch) -> EncodedStep:
        before, self._starts = self._starts, {}
        spans: list[_Span] = []
        for start, length, pages, window_pages, source, target, key, adapter in batch.spans:
            kept = min(start, before.pop(key, 0)) // self._page_size
            if key is not None:
                self._starts[key] = start
            behind = bisect_left(window_pages, True, key=NOWHERE.__ne__)
            new = list(pages[kept:]), list(window_pages[kept:])
            spans.append((start, length, *new, source, target, key, adapter, kept, behind))
        embeddings = None if batch.embeddings is None else tuple(batch.embeddings.shape)
        sampled = len(batch.sampled) if batch.pending and batch.sampled is not None else 0
        return EncodedStep(
            batch.tokens, spans, batch.rows, batch.places, embeddings, batch.pending, sampled
        )


class StepDecoder:
    """A follower's end, which keeps the last step's tables. A batch's tensors are left blank."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tables: dict[int | None, tuple[list[int], list[int], int]] = {}

    def __call__(self, step: EncodedStep) -> ForwardBatch:
        before, self._tables = self._tables, {}
        batch = ForwardBatch(step.tokens, [], step.rows, step.places, pending=step.pending)
        for start, length, new, new_window, source, target, key, slot, kept, behind in step.spans:
            pages, window_pages, cleared = before.pop(key) if kept else ([], [], behind)
            pages[kept:], window_pages[kept:] = new, new_window
            window_pages[cleared:behind] = [NOWHERE] * (behind - cleared)
            self._tables[key] = pages, window_pages, behind
            span = SequenceMetadata(start, length, pages, window_pages, source, target, key, slot)
            batch.spans.append(span)
        if step.embeddings is not None:
            batch.embeddings = torch.empty(
                step.embeddings, dtype=torch.float32, device=self._device
            )
        if step.sampled:
            batch.sampled = torch.empty(step.sampled, dtype=torch.int64, device=self._device)
        return batch
