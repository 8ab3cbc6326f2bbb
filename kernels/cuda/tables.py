"""A step as arrays of indices, which reach the device in few copies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace.kernels.cuda.staging import Column, Staged
from tailrace.kernels.interface.backend import AXES, ForwardBatch
from tailrace.kernels.interface.lora import NO_ADAPTER
from tailrace.kernels.interface.state import Paged, SequenceMetadata
from tailrace.kernels.reference.attention import slot_columns as slot_columns

Indices = NDArray[np.int64]

SHORT_SPAN = 32  # Tokens. Up to here a span is a decode, a draft or a forced run; then a prompt.


def indices(values: Sequence[int]) -> Indices:
    return np.fromiter(values, np.int64, len(values))


def offsets_of(counts: Indices) -> Indices:
    """Where each of a row of runs begins, and where the last ends."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=offsets[1:])
    return offsets


def padded(values: Indices | Sequence[int], size: int, fill: int = 0) -> Indices:
    result = np.empty(size, np.int64)
    result[: len(values)], result[len(values) :] = values, fill
    return result


class Spans:
    """A step's `SequenceMetadata`, at least one, in columns."""

    def __init__(self, spans: Sequence[SequenceMetadata]) -> None:
        starts, lengths, self._pages, self._window_pages, *rest = zip(*spans, strict=True)
        self.sources, self.targets, self.keys, self.adapters = rest
        self.each = spans
        self.starts, self.lengths = indices(starts), indices(lengths)
        self.token_offsets = offsets_of(self.lengths)
        self.tokens = int(self.token_offsets[-1])
        self.token_spans = np.arange(len(spans)).repeat(self.lengths)
        shifts = self.starts - self.token_offsets[:-1]
        self.positions = np.arange(self.tokens) + shifts[self.token_spans]
        self.prompts = self.lengths > SHORT_SPAN
        self.leading_short = int(self.prompts.argmax()) if self.prompts.any() else len(spans)

    def __len__(self) -> int:
        return len(self.each)

    def tables(self, shape: Paged) -> Sequence[Sequence[int]]:
        return self._pages if shape.window is None else self._window_pages


def short_first(step: ForwardBatch) -> tuple[ForwardBatch, Spans]:
    """The step with its prompts last. Its logits keep their order, so `rows` may not ascend."""
    spans = Spans(step.spans)
    if spans.prompts[spans.leading_short :].all():
        return step, spans
    order = spans.prompts[spans.token_spans].argsort(kind="stable")
    moved = order.argsort()
    step = replace(
        step,
        tokens=indices(step.tokens)[order].tolist(),
        spans=sorted(step.spans, key=lambda span: span.length > SHORT_SPAN),
        rows=moved[indices(step.rows)].tolist(),
        places=step.places and indices(step.places).reshape(-1, AXES)[order].ravel().tolist(),
        pending={int(moved[at]): source for at, source in step.pending.items()},
    )
    return step, Spans(step.spans)


def token_columns(
    step: ForwardBatch, spans: Spans, tokens: int, rows: int, first: int
) -> list[Indices]:
    """Tokens, origins, positions, rows, places and adapters, padded to so many tokens and rows.

    An origin is a token's index in an array of `step.sampled` and, from `first` on, the tokens.
    """
    origins = np.arange(first, first + tokens)
    origins[indices(list(step.pending))] = indices(list(step.pending.values()))
    positions = padded(spans.positions, tokens)
    places = padded(step.places, tokens * AXES) if step.places else positions.repeat(AXES)
    adapters = padded(indices(spans.adapters)[spans.token_spans], tokens, NO_ADAPTER)
    ids, wanted = padded(step.tokens, tokens), padded(step.rows, rows)
    return [ids, origins, positions, wanted, places, adapters]


class LatentTables(NamedTuple):
    """Where a step's tokens find their entries in one shape of latent pages.

    Token `t` has position `p` in page `pages[bases[t] + p // page_size]`.
    """

    pages: Tensor  # Int32.
    bases: Tensor  # `[tokens]`, int64.
    positions: Tensor  # `[tokens]`, int64. A padding token has -1, and sees nothing.


class SlotTables(NamedTuple):
    """A step's spans, as the int64 arrays that the recurrent kernels read."""

    token_offsets: Tensor
    token_spans: Tensor
    sources: Tensor
    targets: Tensor


def upload(columns: Sequence[Column], device: torch.device) -> list[Tensor]:
    return Staged(columns, device).upload()
