"""FlashInfer's paged attention, with windows and sinks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tailrace.kernels.cuda.tables import PageTables
from tailrace.kernels.interface.backend import Cache, PagedKV, SequenceMetadata, State

_LAYOUT = "NHD"
# Stale slots may hold NaN. These kernels load zeros in place of values past a sequence's end, and
# serve both prefill and decode from one compiled module.
_KERNELS = "fa2"
_WORKSPACE_BYTES = 128 * 2**20  # The size that FlashInfer recommends.


def attention_shapes(caches: Iterable[Cache]) -> set[PagedKV]:
    return {cache.shape for cache in caches if isinstance(cache.shape, PagedKV)}


class AttentionPlanner:
    """The owner of FlashInfer's attention wrappers, on which it plans steps.

    A wrapper holds one plan, for one shape, so a plan lasts only until the next on its wrapper.
    """

    def __init__(
        self, library: ModuleType, device: torch.device, dtype: torch.dtype, page_size: int
    ) -> None:
        self.device = device
        self.page_size = page_size
        self._library = library
        self._dtype = dtype
        self._workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._wrappers: dict[tuple[PagedKV, bool], Any] = {}
        self._plans_uploaded = torch.cuda.Event()

    def plan(
        self, spans: Sequence[SequenceMetadata], shapes: Iterable[PagedKV]
    ) -> dict[State, PlannedAttention]:
        tables = {shape: PageTables.of(spans, shape, self.page_size) for shape in shapes}
        planned: dict[State, PlannedAttention] = {
            shape: PlannedAttention(
                self._library, self._eager_wrapper(shape, table.is_decode), table.to(self.device)
            )
            for shape, table in tables.items()
        }
        self.prepare(planned, tables)
        return planned

    def prepare(
        self, planned: dict[State, PlannedAttention], tables: dict[PagedKV, PageTables]
    ) -> None:
        """`tables` are on the host, where FlashInfer divides up the work. `pages` need not be."""
        # Planning overwrites a pinned buffer, so the previous plan must have left it. It did so
        # before its step's first kernel: this never waits for that step.
        self._plans_uploaded.synchronize()
        for shape, table in tables.items():
            wrapper = planned[shape].wrapper
            pages = (table.page_offsets, table.pages, table.last_page_fill)
            sizes = (shape.heads, shape.kv_heads, shape.head_dim, self.page_size)
            options = {
                "sm_scale": shape.scale,
                "window_left": -1 if shape.window is None else shape.window - 1,
                "q_data_type": self._dtype,
                "kv_data_type": self._dtype,
            }
            if table.is_decode:
                wrapper.plan(*pages, *sizes, **options)
            else:
                wrapper.plan(table.token_offsets, *pages, *sizes, causal=True, **options)
        self._plans_uploaded.record()

    def for_graph(self, buffers: PageTables) -> PlannedAttention:
        """For decode steps of one batch size. `prepare` copies their pages into `buffers`."""
        wrapper = self._decode_wrapper(
            use_cuda_graph=True,
            paged_kv_indptr_buffer=buffers.page_offsets,
            paged_kv_indices_buffer=buffers.pages,
            paged_kv_last_page_len_buffer=buffers.last_page_fill,
        )
        return PlannedAttention(self._library, wrapper, buffers)

    def _eager_wrapper(self, shape: PagedKV, decode: bool) -> Any:
        if (shape, decode) not in self._wrappers:
            make = self._decode_wrapper if decode else self._prefill_wrapper
            self._wrappers[shape, decode] = make()
        return self._wrappers[shape, decode]

    def _prefill_wrapper(self) -> Any:
        return self._library.BatchPrefillWithPagedKVCacheWrapper(
            self._workspace, _LAYOUT, backend=_KERNELS
        )

    def _decode_wrapper(self, **options: object) -> Any:
        # Without tensor cores, only some ratios of query heads to KV heads have a kernel.
        return self._library.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace, _LAYOUT, use_tensor_cores=True, backend=_KERNELS, **options
        )


@dataclass(frozen=True)
class PlannedAttention:
    """A wrapper that is planned for one step and one shape of attention."""

    library: ModuleType
    wrapper: Any
    tables: PageTables  # On the device.

    def run(self, q: Tensor, k: Tensor, v: Tensor, pages: Tensor, sinks: Tensor | None) -> Tensor:
        q, k, v = map(aligned, (q, k, v))
        self.library.append_paged_kv_cache(
            k,
            v,
            batch_indices=self.tables.token_spans,
            positions=self.tables.token_positions,
            paged_kv_cache=pages,
            kv_indices=self.tables.pages,
            kv_indptr=self.tables.page_offsets,
            kv_last_page_len=self.tables.last_page_fill,
            kv_layout=_LAYOUT,
        )
        if sinks is None:
            attended = self.wrapper.run(q, pages)
        else:
            # The tokens keep `mass / (mass + exp(sink))` of the softmax.
            attended, log2_mass = self.wrapper.run(q, pages, return_lse=True)
            attended.mul_(torch.sigmoid(log2_mass * math.log(2) - sinks)[..., None])
        out: Tensor = attended.flatten(1)
        return out


def is_aligned(x: Tensor) -> bool:
    """FlashInfer reads 16 bytes at a time, and a view may begin anywhere."""
    *outer, inner = x.stride()
    return inner == 1 and math.gcd(x.storage_offset(), *outer) * x.itemsize % 16 == 0


def aligned(x: Tensor) -> Tensor:
    return x if is_aligned(x) else x.clone(memory_format=torch.contiguous_format)
