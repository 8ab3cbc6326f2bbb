"""FlashInfer's paged attention, behind `Plan`."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tailrace.kernels.state import Cache, PagedKV, Span

_LAYOUT = "NHD"
# Stale slots may hold NaN. These kernels load zeros in place of values past a sequence's end, and
# serve both prefill and decode from one compiled module.
_KERNELS = "fa2"
_WORKSPACE_BYTES = 128 * 2**20  # The size that FlashInfer recommends.


@dataclass(frozen=True)
class PageTables:
    """A step's spans, as the int32 arrays that FlashInfer reads."""

    token_offsets: Tensor  # Where each span's new tokens begin, and where the last span's end.
    page_offsets: Tensor  # The same, within `pages`.
    pages: Tensor
    last_page_fill: Tensor  # From 1 to the page size.
    token_spans: Tensor  # The span of each new token.
    token_positions: Tensor

    @classmethod
    def of(cls, spans: Sequence[Span], page_size: int) -> PageTables:
        token_offsets, page_offsets = array("i", [0]), array("i", [0])
        pages, fills, owners, positions = (array("i") for _ in range(4))
        for index, span in enumerate(spans):
            end = span.start + span.length
            last_page, last_slot = divmod(end - 1, page_size)
            # FlashInfer takes a sequence's length from its pages, so spare ones must stay out.
            pages.extend(span.pages[: last_page + 1])
            fills.append(last_slot + 1)
            owners.extend([index] * span.length)
            positions.extend(range(span.start, end))
            token_offsets.append(len(positions))
            page_offsets.append(len(pages))
        columns = (token_offsets, page_offsets, pages, fills, owners, positions)
        return cls(*(torch.frombuffer(column, dtype=torch.int32) for column in columns))

    @property
    def is_decode(self) -> bool:
        return len(self.token_spans) == len(self.last_page_fill)

    def to(self, device: torch.device) -> PageTables:
        return PageTables(*(getattr(self, field.name).to(device) for field in fields(self)))


class Attention:
    """Makes FlashInfer's wrappers, and plans steps on them.

    A wrapper holds one plan, for one shape, so a `Plan` lasts only until the next on its wrappers.
    """

    def __init__(
        self, library: ModuleType, device: torch.device, dtype: torch.dtype, page_size: int
    ) -> None:
        self.library = library
        self.device = device
        self.page_size = page_size
        self._dtype = dtype
        self._workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._wrappers: dict[tuple[PagedKV, bool], Any] = {}

    def plan(self, spans: Sequence[Span], shapes: Iterable[PagedKV]) -> AttentionPlan:
        tables = PageTables.of(spans, self.page_size)
        wrappers = {shape: self._eager_wrapper(shape, tables.is_decode) for shape in set(shapes)}
        self.prepare(wrappers, tables)
        return AttentionPlan(self.library, wrappers, tables.to(self.device))

    def prepare(self, wrappers: dict[PagedKV, Any], tables: PageTables) -> None:
        """`tables` are on the host, where FlashInfer divides up the work."""
        # Planning overwrites a pinned buffer, which the device may not have finished copying.
        torch.cuda.synchronize(self.device)
        pages = (tables.page_offsets, tables.pages, tables.last_page_fill)
        for shape, wrapper in wrappers.items():
            sizes = (shape.heads, shape.kv_heads, shape.head_dim, self.page_size)
            options = {
                "sm_scale": shape.scale,
                "q_data_type": self._dtype,
                "kv_data_type": self._dtype,
            }
            if tables.is_decode:
                wrapper.plan(*pages, *sizes, **options)
            else:
                wrapper.plan(tables.token_offsets, *pages, *sizes, causal=True, **options)

    def graph_wrapper(self, buffers: PageTables) -> Any:
        """A decode wrapper of one batch size, which copies each plan's pages into `buffers`."""
        return self._decode_wrapper(
            use_cuda_graph=True,
            paged_kv_indptr_buffer=buffers.page_offsets,
            paged_kv_indices_buffer=buffers.pages,
            paged_kv_last_page_len_buffer=buffers.last_page_fill,
        )

    def _eager_wrapper(self, shape: PagedKV, decode: bool) -> Any:
        if (shape, decode) not in self._wrappers:
            make = self._decode_wrapper if decode else self._prefill_wrapper
            self._wrappers[shape, decode] = make()
        return self._wrappers[shape, decode]

    def _prefill_wrapper(self) -> Any:
        return self.library.BatchPrefillWithPagedKVCacheWrapper(
            self._workspace, _LAYOUT, backend=_KERNELS
        )

    def _decode_wrapper(self, **options: object) -> Any:
        # Without tensor cores, only some ratios of query heads to KV heads have a kernel.
        return self.library.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace, _LAYOUT, use_tensor_cores=True, backend=_KERNELS, **options
        )


@dataclass(frozen=True)
class AttentionPlan:
    library: ModuleType
    wrappers: dict[PagedKV, Any]
    tables: PageTables  # On the device.

    def run(self, q: Tensor, k: Tensor, v: Tensor, cache: Cache) -> Tensor:
        self.library.append_paged_kv_cache(
            k,
            v,
            batch_indices=self.tables.token_spans,
            positions=self.tables.token_positions,
            paged_kv_cache=cache.data,
            kv_indices=self.tables.pages,
            kv_indptr=self.tables.page_offsets,
            kv_last_page_len=self.tables.last_page_fill,
            kv_layout=_LAYOUT,
        )
        attended: Tensor = self.wrappers[cache.shape].run(q, cache.data)
        return attended.flatten(1)
