"""FlashInfer's paged attention, for prompts and for the tokens of images.

Prompts go to FA3 where the card has it and they fill the card, and to FA2 otherwise. Both load
zeros in place of values past a sequence's end, where stale slots may hold NaN.

A wrapper's `plan` keeps two pinned buffers, and so waits only for the upload of its plan before
last, which is over when the host is one step ahead.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.cuda.launch import Card
from tailrace.kernels.cuda.page_tables import PageLists
from tailrace.kernels.cuda.staging import Staged
from tailrace.kernels.cuda.tables import Spans
from tailrace.kernels.interface.state import Cache, LatentKV, Paged, PagedKV

FA3_HEAD_DIMS = (64, 128, 256)
FA3_TILE = 128  # Queries.
_LAYOUT = "NHD"
_WORKSPACE_BYTES = 128 * 2**20  # The size that FlashInfer recommends.
_EXPANSION_BYTES = 512 * 2**20  # Four of DeepSeek's heads, for 128,000 tokens.

Wrapper = Any


class MlaPath(NamedTuple):
    """How FlashInfer attends to one shape of latent pages."""

    kernels: str
    expands: bool  # Whether a long prompt may have its context expanded.


@dataclass(frozen=True)
class AttentionOptions:
    """The paths that attention may take, and where it changes from one to another."""

    graphs: bool = True
    short_rows: bool = True  # Our own kernel. Without, short spans go with the prompts.
    kept_tables: bool = True
    fa3: frozenset[PagedKV] = frozenset()
    # FA3 never splits a context, so prompts that fill less than this share of the SMs go to FA2.
    fa3_fill: float = 0.5
    mla: Mapping[LatentKV, MlaPath] = field(default_factory=dict)  # Others take our own kernel.


class Planned(NamedTuple):
    """A wrapper that is planned for some of a step's tokens. That lasts until its next plan."""

    wrapper: Wrapper
    tokens: slice

    def run(self, q: Tensor, cache: Cache, out: Tensor, log2_mass: Tensor | None) -> None:
        options: dict[str, object] = {}
        if log2_mass is not None:
            options |= {"lse": log2_mass[self.tokens], "return_lse": True}
        if cache.scales is not None:
            options["kv_cache_sf"] = cache.scales.unbind(1)
        self.wrapper.run(q[self.tokens], cache.data, out=out[self.tokens], **options)


class PlannedImages(NamedTuple):
    """A wrapper that is planned for the tokens of a step's images, each of which sees all of it."""

    wrapper: Wrapper
    rows: Tensor

    def run(self, q: Tensor, cache: Cache, out: Tensor) -> None:
        """Replaces those rows of `out`."""
        own = out.new_empty(len(self.rows), *out.shape[1:])
        Planned(self.wrapper, slice(None)).run(q[self.rows], cache, own, None)
        out[self.rows] = own


class AttentionPlanner:
    """A card's FlashInfer, with the wrappers for prompts, which all of its models share."""

    def __init__(
        self,
        library: ModuleType,
        device: torch.device,
        dtype: torch.dtype,
        page_dtype: torch.dtype,
        page_size: int,
    ) -> None:
        self.device = device
        self.page_size = page_size
        self.card = Card.of(device)
        self.library = library
        self.dtype = dtype
        self.page_dtype = page_dtype
        self.workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._wrappers: dict[tuple[Paged, str, bool], Wrapper] = {}

    @cached_property
    def expansion_room(self) -> Tensor:
        """For expanded latents. The comparison at start takes it, before the cache is sized."""
        size = _EXPANSION_BYTES // self.dtype.itemsize
        with torch.inference_mode(False):
            return torch.empty(size, dtype=self.dtype, device=self.device)

    def ragged_wrapper(self, shape: LatentKV, backend: str) -> Wrapper:
        """For keys and values that lie end to end."""
        if (key := (shape, backend, True)) not in self._wrappers:
            new = self.library.BatchPrefillWithRaggedKVCacheWrapper
            self._wrappers[key] = new(self.workspace, _LAYOUT, backend=backend)
        return self._wrappers[key]

    def prompts(
        self, shape: PagedKV, spans: Spans, lists: PageLists, first: int, options: AttentionOptions
    ) -> Planned:
        """Plans the spans from `first` on, whatever their lengths."""
        lengths = spans.lengths[first:]
        fa3_blocks = shape.heads * int((-(-lengths[spans.prompts[first:]] // FA3_TILE)).sum())
        fa3 = shape in options.fa3 and fa3_blocks > options.fa3_fill * self.card.sms
        wrapper = self._wrapper_for(shape, "fa3" if fa3 else "fa2")
        tokens, pages = spans.token_offsets[first:], lists.offsets[first:]
        columns = tokens - tokens[0], pages - pages[0], lists.last_page_fill[first:]
        tables = Staged(columns, self.device, torch.int32)
        self._plan(wrapper, shape, tables, lists.pages[int(pages[0]) :])
        return Planned(wrapper, slice(int(tokens[0]), spans.tokens))

    def images(
        self, shape: PagedKV, spans: Spans, images: Mapping[int, Sequence[range]]
    ) -> PlannedImages:
        """Each image is a request that is not causal, and whose keys end where it does."""
        rows: list[int] = []
        pages: list[int] = []
        token_offsets, page_offsets, last_page_fill = [0], [0], []
        for index, runs in images.items():
            span = spans.each[index]
            first = span.first_visible(shape) // self.page_size
            shift = int(spans.token_offsets[index]) - span.start
            for image in runs:
                last, slot = divmod(image[-1], self.page_size)
                rows += range(image.start + shift, image.stop + shift)
                pages += span.table(shape)[first : last + 1]
                token_offsets.append(len(rows))
                page_offsets.append(len(pages))
                last_page_fill.append(slot + 1)
        tables = Staged([token_offsets, page_offsets, last_page_fill], self.device, torch.int32)
        own_rows, own_pages = Staged([rows, pages], self.device, torch.int32).upload()
        wrapper = self._wrapper_for(shape, "fa2", causal=False)
        self._plan(wrapper, shape, tables, own_pages, causal=False)
        return PlannedImages(wrapper, own_rows)

    def _plan(
        self,
        wrapper: Wrapper,
        shape: PagedKV,
        tables: Staged,
        pages: Tensor,
        *,
        causal: bool = True,
    ) -> None:
        """FlashInfer divides the work by `tables`, on the host. It would wait to copy `pages`."""
        token_offsets, page_offsets, last_page_fill = tables.split(tables.host)
        wrapper.plan(
            token_offsets,
            page_offsets,
            pages,
            last_page_fill,
            shape.heads,
            shape.kv_heads,
            shape.head_dim,
            self.page_size,
            causal=causal,
            sm_scale=shape.scale,
            window_left=-1 if shape.window is None else shape.window - 1,
            q_data_type=self.dtype,
            kv_data_type=self.page_dtype,
            use_token_head_sf=self.page_dtype == torch.float8_e4m3fn,
            disable_split_kv=not causal,  # Chunks cover a window only up to a tile's last query.
        )

    def _wrapper_for(self, shape: PagedKV, backend: str, *, causal: bool = True) -> Wrapper:
        if (key := (shape, backend, causal)) not in self._wrappers:
            new = self.library.BatchPrefillWithPagedKVCacheWrapper
            self._wrappers[key] = new(self.workspace, _LAYOUT, backend=backend)
        return self._wrappers[key]


def aligned(x: Tensor) -> Tensor:
    """FlashInfer reads 16 bytes at a time, and a view may begin anywhere."""
    *outer, inner = x.stride()
    if inner == 1 and math.gcd(x.storage_offset(), *outer) * x.itemsize % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)
