"""The indexer's choice of entries, in torch."""

import torch
from torch import Tensor

from tailrace.kernels.interface.state import NO_ENTRY, Cache, SequenceMetadata
from tailrace.kernels.reference.latent import entry_slots, latent_shape

_PRODUCTS_AT_ONCE = 2**24  # Of a head with a key. A prompt's tokens take turns to stay below it.


def choose_for_span(
    span: SequenceMetadata, q: Tensor, weights: Tensor, cache: Cache, count: int, page_size: int
) -> Tensor:
    """One span's part of `choose_entries`."""
    positions = torch.arange(span.start, span.start + span.length, device=q.device)
    stride = latent_shape(cache).stride
    entries = torch.arange((span.start + span.length) // stride, device=q.device)
    keys = cache.data.flatten(0, 1)[entry_slots(span, cache, entries, page_size)].float()
    at_once = max(1, _PRODUCTS_AT_ONCE // (q.shape[1] * max(len(keys), 1)))
    chosen = torch.full((span.length, count), NO_ENTRY, dtype=torch.int32, device=q.device)
    for first in range(0, span.length, at_once):
        own = slice(first, first + at_once)
        seen = (positions[own, None] + 1) // stride
        scores = (weights[own, :, None].float() * (q[own].float() @ keys.T).relu_()).sum(dim=1)
        scores = scores.masked_fill_(scores.isnan(), torch.inf).where(entries < seen, -torch.inf)
        best = scores.argsort(descending=True, stable=True)[:, :count].sort().values
        chosen[own, : best.shape[1]] = best.where(best < seen, NO_ENTRY)
    return chosen
