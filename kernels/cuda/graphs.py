"""Decode steps as CUDA graphs, which spare the host the launch of each kernel."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.cuda.attention import AttentionPlanner, PlannedAttention, attention_shapes
from tailrace.kernels.cuda.delta_net import DeltaKernels, DeltaOperands
from tailrace.kernels.cuda.probing import summary
from tailrace.kernels.cuda.recurrent import convolve
from tailrace.kernels.cuda.tables import (
    Columns,
    PageTables,
    SlotTables,
    all_resume,
    pack,
    slot_columns,
    token_columns,
    unpack,
)
from tailrace.kernels.interface.backend import (
    AXES,
    Agree,
    Cache,
    Convolution,
    Decay,
    Forward,
    ForwardBatch,
    ModelInputs,
    PagedKV,
    Recurrent,
    SequenceMetadata,
    State,
)

# Past the largest, a step takes so long that launches no longer matter.
BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
# Sequences that share a prefix each list its pages, so the pool's size is no bound on a table's.
MAX_TABLE_PAGES = 2**22


@dataclass(frozen=True)
class CudaMetadata:
    """The GPU's `AttentionMetadata`, for a graph or for a step without one."""

    attention: dict[State, PlannedAttention]
    slots: SlotTables
    delta: DeltaKernels
    resumes: bool  # Every span but a graph's padding has a source.

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Cache, sinks: Tensor | None = None
    ) -> Tensor:
        return self.attention[cache.shape].run(q, k, v, cache.data, sinks)

    def convolve(self, x: Tensor, convolution: Convolution, cache: Cache) -> Tensor:
        return convolve(x, convolution, cache.data, self.slots)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, decay: Decay, cache: Cache
    ) -> Tensor:
        return self.delta.run(
            DeltaOperands(q, k, v, a, b, decay), cache.data, self.slots, self.resumes
        )


class NotCaptured(Exception):
    """A failure to capture graphs, raised on every rank or on none, after the same collectives."""


class _Graph(NamedTuple):
    packed: Tensor  # The columns of a step.
    plan: CudaMetadata
    recording: torch.cuda.CUDAGraph


class DecodeGraphs:
    """One CUDA graph for each batch size. All of them share their page tables and their logits.

    A step is padded to the next size with one-token sequences on each cache's last page or slot.
    That changes the size of its collectives, so all ranks must replay the same steps.
    """

    def __init__(
        self,
        attention: AttentionPlanner,
        delta: DeltaKernels,
        forward: Forward,
        caches: Sequence[Cache],
        max_spans: int,
        agree: Agree | None,
    ) -> None:
        self._attention = attention
        self._delta = delta
        self._agree = agree
        self._recurrent = any(isinstance(cache.shape, Recurrent) for cache in caches)
        self._padding = _padding(caches)
        sizes = sorted({min(size, max_spans) for size in BATCH_SIZES})
        pages = min(sizes[-1] * max(len(cache.data) for cache in caches), MAX_TABLE_PAGES)
        with self._together():
            self._buffers = {
                shape: _buffers(sizes[-1], pages, attention.device)
                for shape in attention_shapes(caches)
            }
        self._logits: Tensor | None = None
        self._pool = torch.cuda.graph_pool_handle()
        # Largest first, so that the others fit into the memory that it leaves in the pool.
        self._graphs = {size: self._capture(forward, caches, size) for size in reversed(sizes)}

    def run(self, step: ForwardBatch) -> Tensor | None:
        """The step's logits, or `None` if no graph fits it."""
        count = len(step.spans)
        size = min((size for size in self._graphs if size >= count), default=None)
        if size is None or len(step.tokens) != count or step.embeddings is not None:
            return None
        # FlashInfer's DeltaNet would take a one-token prompt for padding. This holds whichever
        # kernel serves, since that may differ from rank to rank.
        if self._recurrent and not all_resume(step.spans):
            return None
        columns, tables = self._padded(step, size)
        if any(len(tables[shape].pages) > len(own.pages) for shape, own in self._buffers.items()):
            return None
        graph = self._graphs[size]
        self._load(graph, columns, tables)
        graph.recording.replay()
        assert self._logits is not None
        if len(step.rows) == count:
            return self._logits[:count]
        rows = torch.tensor(step.rows, dtype=torch.int64)  # Indexing by a list would synchronise.
        return self._logits[rows.to(self._attention.device, non_blocking=True)]

    @contextmanager
    def _together(self) -> Iterator[None]:
        """Around work that waits for no other rank, and that we can do without if it fails."""
        try:
            yield
        except RuntimeError as error:
            if self._agree is not None:
                self._agree(False)
            raise NotCaptured(summary(error)) from error
        if self._agree is not None and not self._agree(True):
            raise NotCaptured("another rank could not capture them")

    def _capture(self, forward: Forward, caches: Sequence[Cache], size: int) -> _Graph:
        with self._together():
            graph, inputs = self._prepare(size)
        # First use compiles, loads and connects, which capture forbids. A rank that fails halfway
        # leaves the others waiting in a collective, so there is then no carrying on.
        with self._together() if self._agree is None else nullcontext():
            warm_up = forward(inputs, caches)
        if self._logits is None:
            self._logits = warm_up
        with (
            self._together(),
            # A spoilt capture raises before torch has gone back from the stream that it records on.
            torch.cuda.stream(torch.cuda.current_stream()),
            # In the default mode, a query from NCCL's watchdog thread would spoil the capture.
            torch.cuda.graph(graph.recording, pool=self._pool, capture_error_mode="thread_local"),
        ):
            # Copied out, or each graph would keep logits of its own for good.
            self._logits[:size].copy_(forward(inputs, caches))
        return graph

    def _prepare(self, size: int) -> tuple[_Graph, ModelInputs]:
        columns, tables = self._padded(ForwardBatch([], [], []), size)
        packed = pack(columns).to(self._attention.device)
        tokens, positions, rows, places, *slots = unpack(packed, columns)
        plan = CudaMetadata(
            {
                shape: self._attention.for_graph(_first(buffers, size))
                for shape, buffers in self._buffers.items()
            },
            SlotTables(*slots),
            self._delta,
            resumes=True,
        )
        graph = _Graph(packed, plan, torch.cuda.CUDAGraph())
        self._load(graph, columns, tables)
        return graph, ModelInputs(tokens, positions, rows, plan, places.view(-1, AXES))

    def _padded(self, step: ForwardBatch, size: int) -> tuple[Columns, dict[PagedKV, PageTables]]:
        extra = size - len(step.spans)
        spans = step.spans + [self._padding] * extra
        places = step.places and step.places + [0] * (extra * AXES)
        padded = ForwardBatch(step.tokens + [0] * extra, spans, list(range(size)), places)
        page_size = self._attention.page_size
        tables = {shape: PageTables.of(spans, shape, page_size) for shape in self._buffers}
        return token_columns(padded) + slot_columns(spans), tables

    def _load(self, graph: _Graph, columns: Columns, tables: dict[PagedKV, PageTables]) -> None:
        # FlashInfer synchronises to copy a graph's pages, unless they are on the device already.
        device = self._attention.device
        tables = {
            shape: table._replace(pages=table.pages.to(device, non_blocking=True))
            for shape, table in tables.items()
        }
        self._attention.prepare(graph.plan.attention, tables)
        graph.packed.copy_(pack(columns), non_blocking=True)
        for shape, table in tables.items():
            positions = graph.plan.attention[shape].tables.token_positions
            positions.copy_(table.token_positions, non_blocking=True)


def _padding(caches: Sequence[Cache]) -> SequenceMetadata:
    span = SequenceMetadata(0, 1, ())
    for cache in caches:
        scratch = len(cache.data) - 1
        if not isinstance(cache.shape, PagedKV):
            span = span._replace(target=scratch)
        elif cache.shape.window is None:
            span = span._replace(pages=[scratch])
        else:
            span = span._replace(window_pages=[scratch])
    return span


def _buffers(spans: int, pages: int, device: torch.device) -> PageTables:
    counting = torch.arange(spans + 1, dtype=torch.int32, device=device)
    return PageTables(
        token_offsets=counting,
        page_offsets=counting.new_zeros(spans + 1),
        pages=counting.new_zeros(pages),
        last_page_fill=counting.new_zeros(spans),
        token_spans=counting[:spans],
        token_positions=counting.new_zeros(spans),
    )


def _first(buffers: PageTables, spans: int) -> PageTables:
    return PageTables(
        token_offsets=buffers.token_offsets[: spans + 1],
        page_offsets=buffers.page_offsets[: spans + 1],
        pages=buffers.pages,
        last_page_fill=buffers.last_page_fill[:spans],
        token_spans=buffers.token_spans[:spans],
        token_positions=buffers.token_positions[:spans],
    )
