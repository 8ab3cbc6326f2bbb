"""A step as arrays of indices, which reach the device in few copies."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import (
    AXES,
    NOWHERE,
    ForwardBatch,
    PagedKV,
    SequenceMetadata,
)

Columns = list[list[int]]


class PageTables(NamedTuple):
    """A step's spans, as the int32 arrays that FlashInfer reads.

    Pages out of a window's reach are left out, and positions count from the first that is left.
    """

    token_offsets: Tensor  # Where each span's new tokens begin, and where the last span's end.
    page_offsets: Tensor  # The same, within `pages`.
    pages: Tensor
    last_page_fill: Tensor  # From 1 to the page size.
    token_spans: Tensor  # The span of each new token.
    token_positions: Tensor

    @classmethod
    def of(cls, spans: Sequence[SequenceMetadata], shape: PagedKV, page_size: int) -> PageTables:
        columns: Columns = [[0], [0], [], [], [], []]
        token_offsets, page_offsets, pages, fills, owners, positions = columns
        for index, span in enumerate(spans):
            first_page = span.first_visible(shape) // page_size
            last_page, last_slot = divmod(span.start + span.length - 1, page_size)
            # FlashInfer takes a sequence's length from its pages, so spare ones must stay out.
            pages.extend(span.table(shape)[first_page : last_page + 1])
            fills.append(last_slot + 1)
            owners.extend([index] * span.length)
            start = span.start - first_page * page_size
            positions.extend(range(start, start + span.length))
            token_offsets.append(len(positions))
            page_offsets.append(len(pages))
        return cls(*map(_int32, columns))

    @property
    def is_decode(self) -> bool:
        return len(self.token_spans) == len(self.last_page_fill)

    def to(self, device: torch.device) -> PageTables:
        together = torch.cat(self).to(device, non_blocking=True)
        return PageTables(*together.split_with_sizes([len(column) for column in self]))


def _int32(values: list[int]) -> Tensor:
    # A full batch lists tens of thousands of pages, which `struct` converts faster than `array`.
    packed = bytearray(struct.Struct(f"{len(values)}i").pack(*values))
    return torch.frombuffer(packed, dtype=torch.int32)


class SlotTables(NamedTuple):
    """A step's spans, as the int64 arrays that the recurrent kernels read."""

    token_offsets: Tensor
    token_spans: Tensor
    sources: Tensor
    targets: Tensor


def slot_columns(spans: Sequence[SequenceMetadata]) -> Columns:
    """In the order of `SlotTables`."""
    return [
        list(accumulate((span.length for span in spans), initial=0)),
        [index for index, span in enumerate(spans) for _ in range(span.length)],
        [span.source for span in spans],
        [span.target for span in spans],
    ]


def all_resume(spans: Sequence[SequenceMetadata]) -> bool:
    return all(span.source != NOWHERE for span in spans)


def token_columns(step: ForwardBatch) -> Columns:
    """Tokens, positions, rows and places."""
    positions = [p for span in step.spans for p in range(span.start, span.start + span.length)]
    places = step.places or [position for position in positions for _ in range(AXES)]
    return [step.tokens, positions, step.rows, places]


def pack(columns: Columns) -> Tensor:
    """Each column begins on 16 bytes, or Triton would compile for each mix of alignments."""
    packed = array("q")
    for column in columns:
        packed.fromlist(column)
        if len(column) % 2:
            packed.append(0)
    return torch.frombuffer(packed, dtype=torch.int64)


def unpack(packed: Tensor, columns: Columns) -> list[Tensor]:
    sizes = [size for column in columns for size in (len(column), len(column) % 2)]
    return list(packed.split_with_sizes(sizes)[::2])


def upload(columns: Columns, device: torch.device) -> list[Tensor]:
    return unpack(pack(columns).to(device, non_blocking=True), columns)
