"""FlashInfer's attention for latent pages of which every token sees all that came before it.

Its MLA kernel reads the pages as they are, with absorbed products before and after it. That takes
about three times the arithmetic of ordinary attention. So a long prompt instead has its context
expanded into keys and values, for a few heads at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.cuda.attention import FA3_TILE, AttentionPlanner, MlaPath, Wrapper, aligned
from tailrace.kernels.cuda.launch import power_of_two
from tailrace.kernels.cuda.staging import Staged
from tailrace.kernels.cuda.tables import Indices, Spans, indices, offsets_of, padded
from tailrace.kernels.interface.state import Cache, LatentKV
from tailrace.kernels.reference.latent import project_heads

_EXPANDED_HEADS = {(128, 128), (192, 128), (256, 256)}  # The widths that there are kernels for.
_EXPANSION_COST = 1.25  # Of its arithmetic, for the copies that come with it.
_MOST_HEADS = 128
# In one plan outside a graph. A plan holds only 16,384 tiles, and the warm-up's prompts are
# expanded, so the absorbed queries and their results must fit into the GPU's margin.
_MOST_TOKENS = 8192
_MOST_QUERIES = 2**16  # Tokens times heads.


class UpProjections(NamedTuple):
    """Those of `Backend.latent_attention`."""

    keys: Tensor
    values: Tensor


def paths_for(shape: LatentKV, *, is_hopper: bool) -> list[MlaPath]:
    """Those that FlashInfer has kernels for, best first."""
    if shape.expanded is None or shape.latent not in (128, 256, 512) or shape.rope != 64:
        return []
    key, value = shape.expanded
    kernels = ["fa3"] * is_hopper + ["fa2"] if shape.heads <= _MOST_HEADS else []
    choices = [True] * ((key + shape.rope, value) in _EXPANDED_HEADS) + [False]
    return [MlaPath(name, expands) for expands in choices for name in kernels]


class Absorbed(NamedTuple):
    """The MLA kernel, planned for some of a step's tokens."""

    wrapper: Wrapper
    tokens: slice

    def run(
        self, q: Tensor, q_rope: Tensor, cache: Cache, matrices: UpProjections, out: Tensor
    ) -> None:
        heads = q.shape[1]
        query: tuple[Tensor, ...]
        query = project_heads(matrices.keys.mT, q[self.tokens]), aligned(q_rope[self.tokens])
        if spare := power_of_two(heads) - heads:
            query = tuple(functional.pad(x, (0, 0, 0, spare)) for x in query)
        attended = self.wrapper.run(query=query, kv_cache=cache.data)
        project_heads(matrices.values, attended[:, :heads], out[self.tokens])


class Expanded(NamedTuple):
    """Ordinary attention, planned for a step's prompts and for some of the heads."""

    wrapper: Wrapper
    tokens: slice
    slots: Tensor  # Of the prompts' contexts, end to end.
    entries: Tensor  # Room for what those hold.
    heads: Tensor  # `[slots, heads, key + rope + value]`: room for the heads of one run.

    def run(
        self, q: Tensor, q_rope: Tensor, cache: Cache, matrices: UpProjections, out: Tensor
    ) -> None:
        group, key, rope = self.heads.shape[1], q.shape[2], q_rope.shape[2]
        torch.index_select(cache.data.flatten(0, 1), 0, self.slots, out=self.entries)
        # FA3 reads on into the next prompt's values, and a weight of zero would not hide a NaN. The
        # sequence that has one still meets it in its RoPE keys.
        latents = self.entries[:, None, :-rope].nan_to_num_(0, 0, 0).expand(-1, group, -1)
        keys, values = self.heads.tensor_split([key + rope], dim=2)
        keys[..., key:] = self.entries[:, None, -rope:]
        queries = torch.cat([q[self.tokens], q_rope[self.tokens]], dim=2)
        for first in range(0, q.shape[1], group):
            own = slice(first, first + group)
            project_heads(matrices.keys[own], latents, keys[..., :key])
            project_heads(matrices.values[own], latents, values)
            out[self.tokens, own] = self.wrapper.run(queries[:, own], keys, values)


class PlannedMla(NamedTuple):
    """One shape's attention in one step."""

    graphed: Absorbed | None
    others: list[Absorbed | Expanded]


class _Requests(NamedTuple):
    """Spans, as FlashInfer takes them."""

    lengths: Indices
    contexts: Indices  # With the spans' own tokens.
    pages: Indices  # Of the contexts, end to end.


class MlaPlanner:
    """Plans one shape's attention. `capacity` bounds the pages of a step that is a graph."""

    def __init__(
        self,
        attention: AttentionPlanner,
        shape: LatentKV,
        path: MlaPath,
        scratch_page: int,
        capacity: int,
    ) -> None:
        self._attention = attention
        self._shape = shape
        self._path = path
        self._scratch_page = scratch_page
        # FlashInfer refuses most causal spans whose tiles would end within a token's heads.
        self._heads = power_of_two(shape.heads)
        self._pages = torch.empty(capacity, dtype=torch.int32, device=attention.device)
        self._graphed: dict[int, Wrapper] = {}

    def plan(self, spans: Spans, count: int, graphed: int | None = None) -> PlannedMla:
        """The first `count` spans are short. In a graph, they are padded to `graphed` tokens."""
        boundary = int(spans.token_offsets[count])
        short, prompts = range(boundary), range(boundary, spans.tokens)
        if graphed:
            requests = self._padded(self._requests(spans, short), graphed)
            planned = PlannedMla(self._absorbed(self._wrapper_of_graph(graphed), requests, 0), [])
        else:
            planned = PlannedMla(None, [*self._in_turns(spans, short)])
        expanded = None
        if prompts and self._path.expands:
            expanded = self._expanded(self._requests(spans, prompts), boundary)
        planned.others.extend([expanded] if expanded else self._in_turns(spans, prompts))
        return planned

    def _in_turns(self, spans: Spans, tokens: range) -> Iterator[Absorbed]:
        most = min(_MOST_TOKENS, _MOST_QUERIES // self._heads)
        for done in range(0, len(tokens), most):
            own = tokens[done : done + most]
            yield self._absorbed(self._wrapper(), self._requests(spans, own), own.start)

    def _requests(self, spans: Spans, tokens: range) -> _Requests:
        """The spans' parts among these tokens of the step.

        The pages come from the host, since FlashInfer would wait to look at those on a card.
        """
        offsets = spans.token_offsets.clip(tokens.start, tokens.stop)
        lengths = np.diff(offsets)
        some = np.flatnonzero(lengths)
        contexts = (spans.starts + offsets[1:] - spans.token_offsets[:-1])[some]
        tables = spans.tables(self._shape)
        pages: list[int] = []
        for index, count in zip(some.tolist(), self._page_counts(contexts).tolist(), strict=True):
            pages += tables[index][:count]
        return _Requests(lengths[some], contexts, indices(pages))

    def _page_counts(self, contexts: Indices) -> Indices:
        return -(-contexts // self._attention.page_size)

    def _padded(self, requests: _Requests, size: int) -> _Requests:
        """To `size` tokens and as many requests, because their ratio decides the kernel's grid.

        A token of padding is a request, which sees the scratch page's first entry.
        """
        lengths, contexts, pages = requests
        spare = size - int(lengths.sum())
        lengths, contexts = (
            padded(padded(x, len(x) + spare, 1), size) for x in (lengths, contexts)
        )
        return _Requests(lengths, contexts, padded(pages, len(pages) + spare, self._scratch_page))

    def _wrapper(self, *buffers: Tensor) -> Wrapper:
        """It is the plan that takes memory and time, not the wrapper."""
        return self._attention.library.BatchMLAPagedAttentionWrapper(
            self._attention.workspace, bool(buffers), *buffers, backend=self._path.kernels
        )

    def _wrapper_of_graph(self, size: int) -> Wrapper:
        if size not in self._graphed:
            tokens, pages, contexts = map(self._pages.new_empty, (size + 1, size + 1, size))
            self._graphed[size] = self._wrapper(tokens, pages, self._pages, contexts)
        return self._graphed[size]

    def _absorbed(self, wrapper: Wrapper, requests: _Requests, first: int) -> Absorbed:
        shape, attention = self._shape, self._attention
        lengths, contexts, pages = requests
        tables = self._on_host(
            [offsets_of(lengths), offsets_of(self._page_counts(contexts)), pages, contexts]
        )
        wrapper.plan(
            metadata=attention.library.mla.MLAPlanMetadata.csr(*tables),
            num_heads=self._heads,
            head_dim_ckv=shape.latent,
            head_dim_kpe=shape.rope,
            page_size=attention.page_size,
            causal=True,
            sm_scale=shape.scale,
            q_data_type=attention.dtype,
            kv_data_type=attention.dtype,
            query_layout="split",
            kv_cache_layout="packed",
        )
        return Absorbed(wrapper, slice(first, first + int(lengths.sum())))

    def _expanded(self, requests: _Requests, first: int) -> Expanded | None:
        """Unless that would cost more, or not even one head has room."""
        shape, attention = self._shape, self._attention
        assert shape.expanded is not None
        (key, value), (lengths, contexts, pages) = shape.expanded, requests
        room, entries, head = (
            attention.expansion_room,
            int(contexts.sum()),
            key + shape.rope + value,
        )
        fitting = (len(room) // entries - shape.width) // head
        group = max(
            (x for x in range(1, fitting + 1)[: shape.heads] if not shape.heads % x), default=0
        )
        if not group or not self._pays_to_expand(requests, group):
            return None
        wrapper = attention.ragged_wrapper(shape, self._path.kernels)
        wrapper.plan(
            *self._on_host([offsets_of(lengths), offsets_of(contexts)]),
            group,
            group,
            key + shape.rope,
            value,
            causal=True,
            sm_scale=shape.scale,
            q_data_type=attention.dtype,
        )
        size = attention.page_size
        firsts = offsets_of(self._page_counts(contexts) * size)[:-1] - offsets_of(contexts)[:-1]
        page, within = np.divmod(np.arange(entries) + firsts.repeat(contexts), size)
        (slots,) = Staged([pages[page] * size + within], attention.device).upload()
        gathered, rest = room.tensor_split([entries * shape.width])
        heads = rest[: entries * group * head].view(entries, group, head)
        tokens = slice(first, first + int(lengths.sum()))
        return Expanded(wrapper, tokens, slots, gathered.view(entries, -1), heads)

    def _pays_to_expand(self, requests: _Requests, group: int) -> bool:
        """Counts products. FA3 never splits a context, so a small group leaves SMs idle."""
        shape, (lengths, contexts, _) = self._shape, requests
        assert shape.expanded is not None
        pairs, widths = int((lengths * (contexts - lengths // 2)).sum()), sum(shape.expanded)
        absorbed = pairs * (shape.width + shape.latent) * self._heads / shape.heads
        attention = float(pairs * (widths + shape.rope))
        if self._path.kernels == "fa3":
            blocks = group * int((-(-lengths // FA3_TILE)).sum())
            attention *= max(1, self._attention.card.sms / blocks) if group < shape.heads else 1
        # A span's own tokens take as many products to expand as to absorb.
        expansion = int((contexts - lengths).sum()) * shape.latent * widths
        return _EXPANSION_COST * (attention + expansion) < absorbed

    def _on_host(self, columns: Sequence[Indices]) -> list[Tensor]:
        staged = Staged(columns, self._attention.device, torch.int32)
        return staged.split(staged.host)
