"""A model's steps on a GPU: planned on the host, sent in few copies, and replayed as graphs.

A step of short spans is one graph. A step with a prompt is a graph for each stretch between the
prompt's attention calls. Nothing here waits for the device, apart from the capture.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.kernels.cuda.attention import (
    AttentionOptions,
    AttentionPlanner,
    Planned,
    PlannedImages,
    aligned,
)
from tailrace.kernels.cuda.compressor import compress
from tailrace.kernels.cuda.decode import DecodeAttention, PlannedDecode
from tailrace.kernels.cuda.delta_net import DeltaKernels, DeltaStep
from tailrace.kernels.cuda.graphs import CapturedPass, GraphSize, borrowed
from tailrace.kernels.cuda.indexer import IndexerKernels
from tailrace.kernels.cuda.latent_attention import attend as attend_latent
from tailrace.kernels.cuda.launch import blocks
from tailrace.kernels.cuda.mamba import MambaKernels, ScanOperands
from tailrace.kernels.cuda.mla import MlaPlanner, PlannedMla, UpProjections
from tailrace.kernels.cuda.page_tables import PageLists, PageTable
from tailrace.kernels.cuda.probing import summary
from tailrace.kernels.cuda.recurrent import DeltaOperands, convolve
from tailrace.kernels.cuda.staging import Staged
from tailrace.kernels.cuda.tables import (
    Indices,
    LatentTables,
    SlotTables,
    Spans,
    padded,
    short_first,
    token_columns,
    upload,
)
from tailrace.kernels.interface.backend import (
    AXES,
    Agree,
    AttentionMetadata,
    Backend,
    Convolution,
    Decay,
    Forward,
    ForwardBatch,
    ModelInputs,
)
from tailrace.kernels.interface.state import (
    NOWHERE,
    Cache,
    Entries,
    LatentKV,
    Paged,
    PagedKV,
    Recurrent,
    SequenceMetadata,
    State,
)
from tailrace.kernels.reference.attention import append
from tailrace.kernels.reference.latent import AbsorbedAttention, joined

# Sequences that share a prefix each list its pages, so the pool's size is no bound on a table's.
MAX_TABLE_PAGES = 2**22


class ComparedKernels(NamedTuple):
    """Each compares its kernels on first use, so a back end keeps these for all its steps."""

    delta: DeltaKernels
    mamba: MambaKernels
    indexer: IndexerKernels


class HostPlan(NamedTuple):
    """What the host has planned for one step."""

    short: dict[State, PlannedDecode]
    prompts: dict[State, Planned]
    delta: DeltaStep
    spans: int  # Those of the `SlotTables` that DeltaNet and Mamba-2 go through.
    images: dict[State, PlannedImages]  # A step that has any is never a graph.
    mla: dict[State, PlannedMla]
    pages: dict[Paged, Tensor]  # Those of each `PageLists`.


@dataclass(frozen=True)
class CudaMetadata:
    """The GPU's `AttentionMetadata`, for one forward pass, which a graph may be capturing.

    In a graph, a layer's result lasts only until the next layer's attention or recurrence.
    """

    host: HostPlan
    kv_slots: dict[State, Tensor]
    latent_tables: dict[State, LatentTables]
    page_size: int
    slots: SlotTables | None
    kernels: ComparedKernels
    padded: bool = False
    pieces: CapturedPass | None = None  # To be cut wherever the work depends on the prompts.
    _results: dict[tuple[torch.Size, torch.dtype], Tensor] = field(default_factory=dict, init=False)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Cache, sinks: Tensor | None = None
    ) -> Tensor:
        append(k, v, cache, self.token_slots(cache))
        attended, log2_mass = self.attend_cached(q, cache)
        if sinks is not None and log2_mass is not None:
            # The tokens keep `mass / (mass + exp(sink))` of the softmax.
            attended.mul_(torch.sigmoid(log2_mass * math.log(2) - sinks)[..., None])
        return attended.flatten(1)

    def token_slots(self, cache: Cache) -> Tensor:
        """Where each token's key and value go: `page * page_size + offset`."""
        return self.kv_slots[cache.shape]

    def attend_cached(self, q: Tensor, cache: Cache) -> tuple[Tensor, Tensor | None]:
        """Attends over the pages alone. For sinks, also gives the log2 of each softmax's sum."""
        q, shape = aligned(q), cache.shape
        assert isinstance(shape, PagedKV)
        out = self._result(q, q.shape, q.dtype)
        log2_mass = self._result(q, q.shape[:2], torch.float32) if shape.sinks else None
        if shape in self.host.short:
            self.host.short[shape].run(q, cache, out, log2_mass)
        self._outside(_attend_prompts, q, cache, out, log2_mass)
        return out, log2_mass

    def append_latent(self, latent: Tensor, rope: Tensor | None, cache: Cache) -> None:
        cache.data.flatten(0, 1).index_copy_(0, self.token_slots(cache), joined(latent, rope))

    def attend_latent(
        self,
        q: Tensor,
        q_rope: Tensor | None,
        sources: Sequence[Entries],
        sinks: Tensor | None = None,
    ) -> Tensor:
        tables, out = [self.latent_tables[x.cache.shape] for x in sources], q.new_empty(q.shape)
        attend_latent(q, q_rope, sources, tables, sinks, out, self.page_size)
        return out

    def attend_mla(
        self, q: Tensor, q_rope: Tensor, cache: Cache, matrices: UpProjections
    ) -> Tensor:
        """For a shape that the host has planned `mla` for."""
        size = torch.Size((*q.shape[:2], matrices.values.shape[1]))
        out = self._result(q, size, q.dtype)
        if graphed := self.host.mla[cache.shape].graphed:
            graphed.run(q, q_rope, cache, matrices, out)
        self._outside(_attend_mla, q, q_rope, cache, matrices, out)
        return out.flatten(1)

    def choose_entries(self, q: Tensor, weights: Tensor, cache: Cache, count: int) -> Tensor:
        tables = self.latent_tables[cache.shape]
        return self.kernels.indexer.run(q, weights, cache, count, tables, self.page_size)

    def compress(
        self, values: Tensor, gates: Tensor, bias: Tensor, positions: Tensor, cache: Cache
    ) -> Tensor:
        assert self.slots is not None
        return compress(values, gates, bias, positions, cache.data, self.slots)

    def convolve(self, x: Tensor, convolution: Convolution, cache: Cache) -> Tensor:
        assert self.slots is not None
        return convolve(x, convolution, cache.data, self.slots)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, decay: Decay, cache: Cache
    ) -> Tensor:
        out = self._result(v, v.shape, v.dtype)
        self._outside(_delta_rule, self.kernels.delta, cache, self.slots, decay, out, q, k, v, a, b)
        return out

    def selective_scan(
        self, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, decay: Decay, skip: Tensor, cache: Cache
    ) -> Tensor:
        out = self._result(x, x.shape, x.dtype)
        self._outside(
            _selective_scan, self.kernels.mamba, cache, self.slots, decay, skip, out, x, b, c, dt
        )
        return out

    def _result(self, like: Tensor, size: torch.Size, dtype: torch.dtype) -> Tensor:
        """No kernel writes the rows of padding. As zeros they all pick the same few experts."""
        if not self.padded:
            return like.new_empty(size, dtype=dtype)
        if (size, dtype) not in self._results:
            self._results[size, dtype] = like.new_zeros(size, dtype=dtype)
        return self._results[size, dtype]

    def _outside(self, function: Callable[..., None], *operands: object) -> None:
        if self.pieces is None:
            function(self.host, *operands)
        else:
            self.pieces.cut(function, *operands)


class CudaLatentHeads:
    """The GPU's `LatentHeads`: FlashInfer where the step has a plan for it, or else our kernel."""

    def __init__(self, backend: Backend, keys: Tensor, values: Tensor) -> None:
        self._matrices = UpProjections(keys, values)
        self._absorbed = AbsorbedAttention(backend, keys, values)

    def __call__(
        self, q: Tensor, q_rope: Tensor, plan: AttentionMetadata, entries: Entries
    ) -> Tensor:
        if isinstance(plan, CudaMetadata) and entries.cache.shape in plan.host.mla:
            assert entries.chosen is None
            return plan.attend_mla(q, q_rope, entries.cache, self._matrices)
        return self._absorbed(q, q_rope, plan, entries)


def _attend_mla(
    host: HostPlan, q: Tensor, q_rope: Tensor, cache: Cache, matrices: UpProjections, out: Tensor
) -> None:
    for planned in host.mla[cache.shape].others:
        planned.run(q, q_rope, cache, matrices, out)


def _attend_prompts(
    host: HostPlan, q: Tensor, cache: Cache, out: Tensor, log2_mass: Tensor | None
) -> None:
    if cache.shape in host.prompts:
        host.prompts[cache.shape].run(q, cache, out, log2_mass)
    if cache.shape in host.images:
        host.images[cache.shape].run(q, cache, out)


def _delta_rule(
    host: HostPlan,
    kernels: DeltaKernels,
    cache: Cache,
    slots: SlotTables,
    decay: Decay,
    out: Tensor,
    *tokens: Tensor,
) -> None:
    q, k, v, a, b = tokens
    operands = DeltaOperands(q, k, v, a, b, decay)
    kernels.run(operands, cache.data, _filled(slots, host.spans), host.delta, out)


def _selective_scan(
    host: HostPlan,
    kernels: MambaKernels,
    cache: Cache,
    slots: SlotTables,
    decay: Decay,
    skip: Tensor,
    out: Tensor,
    *tokens: Tensor,
) -> None:
    x, b, c, dt = tokens
    operands = ScanOperands(x, b, c, dt, decay, skip)
    kernels.run(operands, cache.data, _filled(slots, host.spans), host.delta, out)


def _filled(slots: SlotTables, spans: int) -> SlotTables:
    """Only the first `spans`, since even an empty one costs its programs."""
    if spans >= len(slots.sources):
        return slots
    offsets, owners, sources, targets = slots
    return SlotTables(offsets[: spans + 1], owners, sources[:spans], targets[:spans])


class StepPlanner:
    """Turns steps into a model's inputs, for one set of caches.

    With `max_spans` it has page tables of its own, and attention for the short spans of `sizes`.
    A padding token writes each cache's last page or slot, which no sequence has.
    """

    def __init__(
        self,
        attention: AttentionPlanner,
        kernels: ComparedKernels,
        caches: Sequence[Cache],
        options: AttentionOptions,
        max_spans: int = 0,
        sizes: Sequence[GraphSize] = (),
    ) -> None:
        self.device = attention.device
        self._attention = attention
        self._kernels = kernels
        self._options = options
        self._scratch = {cache.shape: len(cache.data) - 1 for cache in caches}
        self._scratch_slot = next(
            (last for shape, last in self._scratch.items() if isinstance(shape, Recurrent)), None
        )
        keeps = options.kept_tables and max_spans > 0
        self._most_short = max((size.short_tokens for size in sizes), default=0)
        self._tables: dict[Paged, PageTable] = {}
        self._short: dict[PagedKV, DecodeAttention] = {}
        self._mla: dict[State, MlaPlanner] = {}
        for shape, last in self._scratch.items():
            if isinstance(shape, Recurrent):
                continue
            capacity = min(max_spans * (last + 2), MAX_TABLE_PAGES)
            table = PageTable(shape, attention.page_size, self.device, capacity, keeps=keeps)
            self._tables[shape] = table
            if isinstance(shape, LatentKV):
                if path := options.mla.get(shape):
                    padded_capacity = capacity + self._most_short
                    self._mla[shape] = MlaPlanner(attention, shape, path, last, padded_capacity)
            elif self._most_short:
                self._short[shape] = DecodeAttention(
                    shape,
                    table.pages,
                    attention.page_size,
                    attention.page_dtype,
                    self._most_short,
                    attention.card,
                )
        self._latent = [shape for shape in self._tables if isinstance(shape, LatentKV)]

    def list_pages(self, spans: Spans) -> dict[Paged, PageLists]:
        return {shape: table.update(spans) for shape, table in self._tables.items()}

    def in_place(self, lists: dict[Paged, PageLists]) -> bool:
        """Whether the lists are where graphs read them."""
        return all(lists[shape].pages is table.pages for shape, table in self._tables.items())

    def eager(self, step: ForwardBatch, spans: Spans, lists: dict[Paged, PageLists]) -> ModelInputs:
        """For a pass without a graph, and without padding."""
        short_tokens = self._most_short if self.in_place(lists) else 0
        size = GraphSize(spans.tokens, len(spans), len(step.rows), short_tokens, prompts=True)
        delta = DeltaStep() if self._scratch_slot is None else DeltaStep.of(spans.each)
        short, prompts = self._plan_attention(spans, lists, size)
        short = {shape: planned for shape, planned in short.items() if planned.tokens.stop}
        mla = {shape: x.plan(spans, spans.leading_short) for shape, x in self._mla.items()}
        host = HostPlan(short, prompts, delta, len(spans), {}, mla, _pages_of(lists))
        if images := step.images():
            for shape in (x for x in lists if isinstance(x, PagedKV) and x.bidirectional):
                host.images[shape] = self._attention.images(shape, spans, images)
        sampled = step.sampled if step.pending else None
        columns = self.columns(step, spans, lists, size, 0 if sampled is None else len(sampled))
        tokens, origins, *rest = upload(columns, self.device)
        if sampled is not None:
            tokens = torch.cat([sampled.clamp(min=0), tokens])[origins]
        return replace(self.inputs(tokens, rest, host), embeddings=step.embeddings)

    def plan(self, spans: Spans, lists: dict[Paged, PageLists], size: GraphSize) -> HostPlan:
        """For a graph."""
        delta = DeltaStep(decodes=size.decodes)
        if size.prompts and self._scratch_slot is not None:
            delta = DeltaStep.of(spans.each)._replace(decodes=False)
        count = len(spans) if size.prompts else size.spans
        short, prompts = self._plan_attention(spans, lists, size)
        graphed = _short_spans(spans, size), size.short_tokens
        mla = {shape: x.plan(spans, *graphed) for shape, x in self._mla.items()}
        return HostPlan(short, prompts, delta, count, {}, mla, _pages_of(lists))

    def columns(
        self,
        step: ForwardBatch,
        spans: Spans,
        lists: dict[Paged, PageLists],
        size: GraphSize,
        first: int,
    ) -> list[Indices]:
        """The `token_columns`, each shape's slots, any `LatentTables` and any `SlotTables`."""
        columns = token_columns(step, spans, size.tokens, size.rows, first)
        page_size = self._attention.page_size
        for shape, own in lists.items():
            slots = padded(own.token_slots, size.tokens, self._scratch[shape] * page_size)
            if isinstance(shape, LatentKV):
                # A token that completes no entry writes the scratch page too.
                idle = np.flatnonzero((spans.positions + 1) % shape.stride)
                slots[idle] = self._scratch[shape] * page_size
                slots //= min(shape.stride, page_size)
            columns.append(slots)
        for shape in self._latent:
            reached = -(-(spans.starts + spans.lengths) // page_size)
            bases = (lists[shape].offsets[1:] - reached)[spans.token_spans]
            columns += padded(bases, size.tokens), padded(spans.positions, size.tokens, -1)
        if self._scratch_slot is None:
            return columns
        if size.decodes:  # Each padding token is a span. Otherwise it is in none.
            columns += [np.arange(size.spans + 1), np.arange(size.tokens)]
        else:
            columns.append(padded(spans.token_offsets, size.spans + 1, spans.tokens))
            columns.append(padded(spans.token_spans, size.tokens))
        columns.append(padded(spans.sources, size.spans, NOWHERE))
        columns.append(padded(spans.targets, size.spans, self._scratch_slot))
        return columns

    def most_columns(self, size: GraphSize) -> int:
        """A bound on the length of the `columns` once they are staged: none outgrows the tokens."""
        tables = len(self._tables) + 2 * len(self._latent) + len(SlotTables._fields)
        return (5 + AXES + tables) * (size.tokens + 2)

    def inputs(
        self,
        tokens: Tensor,
        columns: Sequence[Tensor],
        host: HostPlan,
        *,
        padded: bool = False,
        pieces: CapturedPass | None = None,
    ) -> ModelInputs:
        """Takes the `columns` that come after the tokens and their origins."""
        positions, rows, places, adapters, *rest = columns
        kv_slots: dict[State, Tensor] = {shape: rest.pop(0) for shape in self._tables}
        latent: dict[State, LatentTables] = {
            shape: LatentTables(host.pages[shape], rest.pop(0), rest.pop(0))
            for shape in self._latent
        }
        slots = None if self._scratch_slot is None else SlotTables(*rest)
        page_size = self._attention.page_size
        plan = CudaMetadata(host, kv_slots, latent, page_size, slots, self._kernels, padded, pieces)
        return ModelInputs(tokens, positions, rows, plan, places.view(-1, AXES), adapters=adapters)

    def dummy(self, size: GraphSize) -> ForwardBatch:
        """A step on the scratch pages."""
        tokens = max(1, size.short_tokens)
        count = min(tokens, size.spans)
        reach = blocks(blocks(tokens, count), self._attention.page_size)
        tables = {shape.window is None: [self._scratch[shape]] * reach for shape in self._tables}
        pages, window_pages = tables.get(True, []), tables.get(False, [])
        target = NOWHERE if self._scratch_slot is None else self._scratch_slot
        spans = [
            SequenceMetadata(0, (tokens + index) // count, pages, window_pages, target=target)
            for index in range(count)
        ]
        return ForwardBatch([0] * tokens, spans, [])

    def _plan_attention(
        self, spans: Spans, lists: dict[Paged, PageLists], size: GraphSize
    ) -> tuple[dict[State, PlannedDecode], dict[State, Planned]]:
        count = _short_spans(spans, size)
        short: dict[State, PlannedDecode] = {}
        prompts: dict[State, Planned] = {}
        for shape, own in lists.items():
            if not isinstance(shape, PagedKV):
                continue
            if size.short_tokens:  # Even with no such span, or a graph would run the last plan.
                short[shape] = self._short[shape].plan(size.short_tokens, spans, own, count)
            if count < len(spans):
                prompts[shape] = self._attention.prompts(shape, spans, own, count, self._options)
        return short, prompts


def _short_spans(spans: Spans, size: GraphSize) -> int:
    """Those for which there is no room go with the prompts."""
    room = int(spans.token_offsets.searchsorted(size.short_tokens, side="right")) - 1
    return min(spans.leading_short, room)


def _pages_of(lists: dict[Paged, PageLists]) -> dict[Paged, Tensor]:
    return {shape: own.pages for shape, own in lists.items()}


class NotCaptured(Exception):
    """A failure to capture graphs, raised on every rank or on none, after the same collectives."""


class _CapturedStep(NamedTuple):
    size: GraphSize
    recording: CapturedPass
    logits: Tensor


class CudaExecutor:
    """The GPU's `Executor`, with a graph for each of `sizes`.

    Padding changes the size of a step's collectives, so all ranks must replay the same graph. Which
    one depends on the step alone.
    """

    def __init__(
        self,
        planner: StepPlanner,
        forward: Forward,
        caches: Sequence[Cache],
        sizes: Sequence[GraphSize],
        agree: Agree | None = None,
    ) -> None:
        self._planner = planner
        self._forward = forward
        self._caches = caches
        self._agree = agree
        self._graphs: list[_CapturedStep] = []
        # Every graph reads this buffer: the last step's draws, and then a step's columns.
        self._draws = 2 * max((size.rows for size in sizes), default=0)
        length = self._draws + max(map(planner.most_columns, sizes), default=0)
        self._buffer = torch.zeros(length, dtype=torch.int64, device=planner.device)
        if sizes:
            self._capture_all(sizes)

    def __call__(self, step: ForwardBatch) -> Tensor:
        with torch.cuda.device(self._planner.device):
            step, spans = short_first(step)
            lists = self._planner.list_pages(spans)
            graph = self._graph_for(step, spans) if self._planner.in_place(lists) else None
            if graph is None:
                return self._forward(self._planner.eager(step, spans, lists), self._caches)
            self._send(step, spans, lists, graph.size)
            graph.recording.replay(self._planner.plan(spans, lists, graph.size))
            return graph.logits[: len(step.rows)]

    def _graph_for(self, step: ForwardBatch, spans: Spans) -> _CapturedStep | None:
        draws = len(step.sampled) if step.pending and step.sampled is not None else 0
        if step.embeddings is not None or draws > self._draws:
            return None
        tokens, count, rows = spans.tokens, len(spans), len(step.rows)
        for graph in self._graphs:
            size = graph.size
            if tokens > size.tokens or count > size.spans or rows > size.rows:
                continue
            # FlashInfer's DeltaNet would take a one-token prompt for padding. This holds whichever
            # kernel serves, since that may differ from rank to rank.
            if size.decodes and (tokens > count or NOWHERE in spans.sources):
                continue
            if size.prompts or spans.leading_short == count:
                return graph
        return None

    def _send(
        self, step: ForwardBatch, spans: Spans, lists: dict[Paged, PageLists], size: GraphSize
    ) -> Staged:
        if step.pending and step.sampled is not None:
            torch.clamp(step.sampled, min=0, out=self._buffer[: len(step.sampled)])
        columns = self._planner.columns(step, spans, lists, size, self._draws)
        staged = Staged(columns, self._planner.device)
        self._columns(staged).copy_(staged.host, non_blocking=True)
        return staged

    def _columns(self, staged: Staged) -> Tensor:
        return self._buffer[self._draws : self._draws + len(staged.host)]

    def _capture_all(self, sizes: Sequence[GraphSize]) -> None:
        pool, graphs = torch.cuda.graph_pool_handle(), {}
        torch.cuda.synchronize()
        try:
            # The warm-ups run on this stream too, or cuBLAS would take its workspace from the pool.
            with torch.cuda.stream(torch.cuda.Stream()):
                # Largest first, so that the others fit into the memory that it leaves in the pool.
                for size in sorted(sizes, reverse=True):
                    graphs[size] = self._capture(size, CapturedPass(pool))
        finally:
            torch.cuda.synchronize()
        self._graphs = [graphs[size] for size in sizes]

    def _capture(self, size: GraphSize, recording: CapturedPass) -> _CapturedStep:
        with together(self._agree):
            host, (_, origins, *columns) = self._load_dummy(size)

        def forward(pieces: CapturedPass | None) -> Tensor:
            tokens = self._buffer.index_select(0, origins)
            inputs = self._planner.inputs(tokens, columns, host, padded=True, pieces=pieces)
            return self._forward(inputs, self._caches)

        # First use compiles, loads and connects, which capture forbids. A rank that fails halfway
        # leaves the others waiting in a collective, so there is then no carrying on.
        with together(None) if self._agree is None else nullcontext():
            forward(None)
        with together(self._agree):
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # A capture cannot take back what the warm-up left cached.
            with recording.capture():
                logits = forward(recording if size.prompts else None)
            return _CapturedStep(size, recording, borrowed(logits))

    def _load_dummy(self, size: GraphSize) -> tuple[HostPlan, list[Tensor]]:
        """Lets go of its pinned memory, since freeing that during a capture would spoil it."""
        step = self._planner.dummy(size)
        spans = Spans(step.spans)
        lists = self._planner.list_pages(spans)
        spans.positions[:] = 0  # The model's context may be shorter than the spans.
        staged = self._send(step, spans, lists, size)
        return self._planner.plan(spans, lists, size), staged.split(self._columns(staged))


@contextmanager
def together(agree: Agree | None) -> Iterator[None]:
    """Around work that waits for no other rank, and that we can do without if it fails."""
    try:
        yield
    except RuntimeError as error:
        if agree is not None:
            agree(False)
        raise NotCaptured(summary(error)) from error
    if agree is not None and not agree(True):
        raise NotCaptured("another rank could not capture them")
