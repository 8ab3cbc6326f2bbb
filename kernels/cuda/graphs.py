"""Decode steps as CUDA graphs, which spare the host the launch of each kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.cuda.attention import Attention, AttentionPlan, PageTables
from tailrace.kernels.interface import Forward, Inputs, Step
from tailrace.kernels.state import Cache, Span

# Past the largest, a step takes so long that launches no longer matter.
BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
# Sequences that share a prefix each list its pages, so the pool's size is no bound on a table's.
MAX_TABLE_PAGES = 2**22


class _Graph(NamedTuple):
    plan: AttentionPlan
    recording: torch.cuda.CUDAGraph


class DecodeGraphs:
    """One graph for each batch size. All of them read and write the same buffers.

    A step is padded to the next size with one-token sequences on the scratch page.
    """

    def __init__(
        self,
        attention: Attention,
        forward: Forward,
        caches: Sequence[Cache],
        max_spans: int,
        scratch_page: int,
    ) -> None:
        self._attention = attention
        self._padding = Span(0, 1, [scratch_page])
        sizes = sorted({min(size, max_spans) for size in BATCH_SIZES})
        largest, device = sizes[-1], attention.device
        self._tokens = torch.zeros(largest, dtype=torch.int64, device=device)
        self._counting = torch.arange(largest + 1, dtype=torch.int32, device=device)
        self._positions = self._counting.new_zeros(largest)
        self._page_offsets = self._counting.new_zeros(largest + 1)
        self._last_page_fill = self._counting.new_zeros(largest)
        self._pages = self._counting.new_zeros(min(largest * (scratch_page + 1), MAX_TABLE_PAGES))
        self._logits: Tensor | None = None
        self._pool = torch.cuda.graph_pool_handle()
        # Largest first, so that the others fit into the memory that it leaves in the pool.
        self._graphs = {size: self._capture(forward, caches, size) for size in reversed(sizes)}

    def run(self, step: Step) -> Tensor | None:
        """The step's logits, or `None` if no graph fits it."""
        count = len(step.spans)
        size = min((size for size in self._graphs if size >= count), default=None)
        if size is None or len(step.tokens) != count:
            return None
        tables = self._padded(step.spans, size)
        if len(tables.pages) > len(self._pages):
            return None
        graph = self._graphs[size]
        self._load(graph.plan, step.tokens, tables)
        graph.recording.replay()
        assert self._logits is not None
        return self._logits[:count] if len(step.rows) == count else self._logits[step.rows]

    def _capture(self, forward: Forward, caches: Sequence[Cache], size: int) -> _Graph:
        buffers = PageTables(
            token_offsets=self._counting[: size + 1],
            page_offsets=self._page_offsets[: size + 1],
            pages=self._pages,
            last_page_fill=self._last_page_fill[:size],
            token_spans=self._counting[:size],
            token_positions=self._positions[:size],
        )
        shapes = {cache.shape for cache in caches}
        wrappers = {shape: self._attention.graph_wrapper(buffers) for shape in shapes}
        plan = AttentionPlan(self._attention.library, wrappers, buffers)
        self._load(plan, [], self._padded([], size))

        def logits() -> Tensor:
            positions, rows = buffers.token_positions.long(), buffers.token_spans.long()
            return forward(Inputs(self._tokens[:size], positions, rows, plan, positions), caches)

        warm_up = logits()  # Libraries set themselves up on first use, which capture forbids.
        if self._logits is None:
            self._logits = warm_up
        recording = torch.cuda.CUDAGraph()
        with torch.cuda.graph(recording, pool=self._pool, capture_error_mode="thread_local"):
            # Copied out, or each graph would keep logits of its own for good.
            self._logits[:size].copy_(logits())
        return _Graph(plan, recording)

    def _padded(self, spans: list[Span], size: int) -> PageTables:
        padding = [self._padding] * (size - len(spans))
        return PageTables.of(spans + padding, self._attention.page_size)

    def _load(self, plan: AttentionPlan, tokens: list[int], tables: PageTables) -> None:
        size = len(tables.token_positions)
        self._attention.prepare(plan.wrappers, tables)
        self._tokens[:size].copy_(torch.tensor(tokens + [0] * (size - len(tokens))))
        self._positions[:size].copy_(tables.token_positions)
