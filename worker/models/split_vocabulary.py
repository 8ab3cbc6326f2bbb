"""A vocabulary of which each rank holds a run of tokens."""

from __future__ import annotations

import torch
from torch import Tensor

from tailrace.kernels.interface import Backend, EmbeddingTable
from tailrace.kernels.ranks import Ranks


def held_tokens(ranks: Ranks, tokens: int) -> range:
    """A gather takes parts of one size, so a rank with fewer also holds the next one's first."""
    first = ranks.share(tokens).start
    return range(first, first + -(-tokens // ranks.size))


class VocabParallelEmbedding:
    """`table` has the rows of `held_tokens`."""

    def __init__(self, backend: Backend, ranks: Ranks, table: EmbeddingTable, tokens: int) -> None:
        self._backend = backend
        self._ranks = ranks
        self._table = table
        self._tokens = tokens
        self._shares = [Ranks(rank, ranks.size).share(tokens) for rank in range(ranks.size)]
        self._own = self._shares[ranks.rank]

    def embed(self, tokens: Tensor, embeddings: Tensor | None = None) -> Tensor:
        places = self._backend.blank(tokens)
        self._backend.collective(self._locate, places, tokens)
        rows = self._table.embed(places, embeddings)
        self._backend.collective(self._combine, rows, tokens)
        return rows

    def logits(self, x: Tensor) -> Tensor:
        """Only rank 0 samples, so the others keep just their own columns."""
        own = self._table.logits(x)
        if self._ranks.rank:
            self._backend.collective(self._ranks.gather, own)
            return own
        whole = self._backend.blank(own, self._tokens)
        self._backend.collective(self._collect, whole, own)
        return whole

    def _locate(self, places: Tensor, tokens: Tensor) -> None:
        """A token that no rank has stays as it is, so that all of them refuse it."""
        nearest = (tokens - self._own.start).clamp_(0, len(self._own) - 1)
        torch.where((tokens < 0) | (tokens >= self._tokens), tokens, nearest, out=places)

    def _combine(self, rows: Tensor, tokens: Tensor) -> None:
        """A picture's rows, whose tokens are negative, count as rank 0's."""
        foreign = tokens >= self._own.stop
        if self._ranks.rank:
            foreign |= tokens < self._own.start
        self._ranks.sum(rows.masked_fill_(foreign[:, None], 0))

    def _collect(self, whole: Tensor, own: Tensor) -> None:
        parts = [own, *(torch.empty_like(own) for _ in self._shares[1:])]
        self._ranks.gather(*parts)
        for share, part in zip(self._shares, parts, strict=True):
            whole[:, share.start : share.stop] = part[:, : len(share)]
