"""Attention over latent pages in torch, and their layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import AttentionMetadata, Backend
from tailrace.kernels.interface.state import Cache, Entries, LatentKV, SequenceMetadata

_LOGITS_AT_ONCE = 2**24  # A prompt's tokens take turns to stay below it.


class AbsorbedAttention:
    """The `LatentHeads` that expands no entry.

    A query takes the product that its keys would have taken, and a result that of its values.
    """

    def __init__(self, backend: Backend, keys: Tensor, values: Tensor) -> None:
        self._to_latent = backend.head_linear(keys.mT)
        self._to_values = backend.head_linear(values)

    def __call__(
        self, q: Tensor, q_rope: Tensor, plan: AttentionMetadata, entries: Entries
    ) -> Tensor:
        attended = plan.attend_latent(self._to_latent(q), q_rope, [entries])
        return self._to_values(attended).flatten(1)


def allocate_entries(
    shape: LatentKV, pages: int, page_size: int, dtype: torch.dtype, device: torch.device
) -> Cache:
    """`[pages, entries, width]`, which is every back end's layout."""
    size = pages, shape.page_entries(page_size), shape.width
    return Cache(shape, torch.empty(size, dtype=dtype, device=device))


def entry_slots(span: SequenceMetadata, cache: Cache, entries: Tensor, page_size: int) -> Tensor:
    """The rows of `cache.data.flatten(0, 1)` that hold these entries of a span's sequence."""
    shape = latent_shape(cache)
    last = (entries + 1) * shape.stride - 1
    pages = torch.tensor(span.table(shape), device=entries.device)[last // page_size]
    return pages * cache.data.shape[1] + last % page_size // shape.stride


def append_entries(span: SequenceMetadata, new: Tensor, cache: Cache, page_size: int) -> None:
    """`new` has a row for each of the span's tokens."""
    stride, end = latent_shape(cache).stride, span.start + span.length
    entries = torch.arange(span.start // stride, end // stride, device=new.device)
    slots = entry_slots(span, cache, entries, page_size)
    cache.data.flatten(0, 1)[slots] = new[(entries + 1) * stride - 1 - span.start]


def cached_entries(span: SequenceMetadata, cache: Cache, page_size: int) -> tuple[Tensor, Tensor]:
    """The entries in reach of a span's tokens, and which of them each token sees."""
    shape, device, end = latent_shape(cache), cache.data.device, span.start + span.length
    entries = torch.arange(span.first_visible(shape), end // shape.stride, device=device)
    age = torch.arange(span.start, end, device=device)[:, None] + 1 - (entries + 1) * shape.stride
    stored = cache.data.flatten(0, 1)[entry_slots(span, cache, entries, page_size)]
    return stored, (age >= 0) & (age < (shape.window or end))


def attend_to_entries(
    span: SequenceMetadata,
    q: Tensor,
    sources: Sequence[Entries],
    sinks: Tensor | None,
    page_size: int,
) -> Tensor:
    """One span's part of `attend_latent`. `q` is as wide as an entry."""
    end, shapes = span.start + span.length, [latent_shape(x.cache) for x in sources]
    reach = sum(end // x.stride - span.first_visible(x) for x in shapes)
    at_once = max(1, _LOGITS_AT_ONCE // (q.shape[1] * max(reach, 1)))
    out = q.new_empty(*q.shape[:2], shapes[0].latent)
    for first in range(0, span.length, at_once):
        own = slice(first, first + at_once)
        part = span._replace(start=span.start + first, length=len(q[own]))
        lists = [Entries(cache, x if x is None else x[own]) for cache, x in sources]
        out[own] = _attend_at_once(part, q[own], lists, sinks, page_size)
    return out


def _attend_at_once(
    span: SequenceMetadata,
    q: Tensor,
    sources: Sequence[Entries],
    sinks: Tensor | None,
    page_size: int,
) -> Tensor:
    shape = latent_shape(sources[0].cache)
    keys, masks = [], []
    for cache, chosen in sources:
        stored, visible = cached_entries(span, cache, page_size)
        if chosen is not None:
            columns = (chosen.long() + 1).clamp(0, len(stored) + 1)
            named = visible.new_zeros(len(q), len(stored) + 2).scatter_(1, columns, True)
            visible &= named[:, 1:-1]
        keys.append(stored)
        masks.append(visible)
    stored, hidden = torch.cat(keys).float(), ~torch.cat(masks, dim=1)[:, None]
    logits = (q.float() @ stored.T * shape.scale).masked_fill_(hidden, -torch.inf)
    # Without sinks, the lowest logit takes the softmax of a token that sees nothing.
    sinks = (
        q.new_full((1,), torch.finfo(torch.float32).min, dtype=torch.float32)
        if sinks is None
        else sinks
    )
    logits = torch.cat([logits, sinks[:, None].expand(*q.shape[:2], 1)], dim=-1)
    return logits.softmax(-1)[..., :-1] @ stored[:, : shape.latent]


def latent_shape(cache: Cache) -> LatentKV:
    if not isinstance(cache.shape, LatentKV):
        raise ValueError(f"latent attention needs a cache of latent pages, not of {cache.shape}")
    return cache.shape


def joined(latent: Tensor, rope: Tensor | None) -> Tensor:
    return latent if rope is None else torch.cat([latent, rope], dim=-1)


def project_heads(weight: Tensor, x: Tensor, out: Tensor | None = None) -> Tensor:
    """A new result is contiguous, though the product has the heads first."""
    if out is None:
        out = x.new_empty(*x.shape[:2], weight.shape[1])
    torch.bmm(x.transpose(0, 1), weight.mT, out=out.transpose(0, 1))
    return out
