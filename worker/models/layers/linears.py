"""Linear layers and embedding tables, of matrices in mixed formats or split over ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import Activation, Backend, EmbeddingTable, Linear
from tailrace.kernels.interface.packed import Matrix, concatenate, packing_of
from tailrace.kernels.interface.ranks import Ranks
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.config.parallel import head_share
from tailrace.worker.models.quantization.columns import Reordered, Weight


@dataclass(frozen=True, eq=False)
class Projection:
    """The name of a matrix (`NAME.weight`, perhaps `NAME.bias`), or of a part of one."""

    name: str
    outputs: int  # As stored.
    inputs: int
    bias: bool = field(default=False, kw_only=True)  # Whether one must be stored.
    rows: range | Tensor | None = field(default=None, kw_only=True)  # Those meant. Unset, all.
    # The inputs meant. Products with only some add up to the whole, and the first has the bias.
    columns: range | None = field(default=None, kw_only=True)

    def take(self, run: range) -> Projection:
        """Only that run of the outputs meant."""
        return replace(self, rows=self._rows()[run.start : run.stop])

    def share(self, ranks: Ranks, heads: int) -> Projection:
        """The outputs of this rank's heads."""
        return self.take(head_share(ranks, heads, len(self._rows()) // heads))

    def split(self, *widths: int, groups: int) -> list[Projection]:
        """Parts of these widths, where each of the stored `groups` holds its share of each."""
        rows = torch.as_tensor(self._rows())
        parts = rows.view(groups, -1).split_with_sizes([width // groups for width in widths], 1)
        return [replace(self, rows=part.flatten()) for part in parts]

    def _rows(self) -> range | Tensor:
        return range(self.outputs) if self.rows is None else self.rows


def linear(backend: Backend, weights: Sequence[Weight], bias: Tensor | None = None) -> Linear:
    """The outputs of each in turn. Neighbours of one format share a product."""
    runs = [[weights[0]]]
    for weight in weights[1:]:
        if _alike(runs[-1][0], weight):
            runs[-1].append(weight)
        else:
            runs.append([weight])
    products, first = [], 0
    for run in runs:
        matrix = concatenate([_matrix(x) for x in run]) if len(run) > 1 else _matrix(run[0])
        part = None if bias is None else bias[first : first + len(matrix)]
        products.append(_in_order(backend, run[0], backend.linear(matrix, part)))
        first += len(matrix)
    if len(products) == 1:
        return products[0]
    return lambda x: backend.join_columns([product(x) for product in products])


def gated_linear(backend: Backend, gate: Weight, up: Weight, bias: Tensor | None = None) -> Linear:
    """`silu(gate(x)) * up(x)`. The bias is the gate's, then the other's."""
    if bias is None and _alike(gate, up):
        return _in_order(backend, gate, backend.gated_linear(_matrix(gate), _matrix(up)))
    by, project = (
        linear(backend, [weight], None if bias is None else bias.chunk(2)[half])
        for half, weight in enumerate((gate, up))
    )
    return lambda x: backend.gate(project(x), by(x), "silu")


def gated(backend: Backend, both: Linear, activation: Activation) -> Linear:
    """The first half of a product's outputs, times the activation of the second."""

    def gated_product(x: Tensor) -> Tensor:
        plain, by = both(x).chunk(2, dim=1)
        return backend.gate(plain, by, activation)

    return gated_product


def clamped(backend: Backend, both: Linear, limit: float) -> Linear:
    """As `gated` by SiLU, with both halves clamped. The gate has no lower limit."""

    def clamped_product(x: Tensor) -> Tensor:
        plain, by = both(x).chunk(2, dim=1)
        plain, by = backend.clamp(plain, -limit, limit), backend.clamp(by, -torch.inf, limit)
        return backend.gate(plain, by, "silu")

    return clamped_product


def vocabulary(backend: Backend, weight: Weight) -> EmbeddingTable:
    table = backend.vocabulary(_matrix(weight))
    if isinstance(weight, Reordered):
        return _ReorderedHead(_in_order(backend, weight, table.logits), table.precision)
    return table


@dataclass(frozen=True)
class _ReorderedHead:
    project: Linear
    precision: torch.dtype

    def embed(self, tokens: Tensor, embeddings: Tensor | None = None) -> Tensor:
        raise SetupError(
            "An embedding in activation order is not supported; use a release that leaves it plain"
        )

    def logits(self, x: Tensor) -> Tensor:
        return self.project(x)


def _matrix(weight: Weight) -> Matrix:
    return weight.matrix if isinstance(weight, Reordered) else weight


def _alike(one: Weight, other: Weight) -> bool:
    if isinstance(one, Reordered) and isinstance(other, Reordered):
        return torch.equal(one.order, other.order) and _alike(one.matrix, other.matrix)
    if isinstance(one, Reordered) or isinstance(other, Reordered):
        return False
    return packing_of(one) == packing_of(other)


def _in_order(backend: Backend, weight: Weight, product: Linear) -> Linear:
    if not isinstance(weight, Reordered):
        return product
    order = weight.order  # The matrix must not outlive the back end's copy.
    return lambda x: product(backend.select_columns(x, order))


def held_tokens(ranks: Ranks, tokens: int) -> range:
    """A gather takes parts of one size, so a rank with fewer also holds the next one's first."""
    first = ranks.share(tokens).start
    return range(first, first + -(-tokens // ranks.size))


class VocabParallelEmbedding:
    """An `EmbeddingTable` split over ranks. `table` has the rows of `held_tokens`."""

    def __init__(self, backend: Backend, ranks: Ranks, table: EmbeddingTable, tokens: int) -> None:
        self.precision = table.precision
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
            self._backend.collective(self._send, own)
            return own
        whole = self._backend.blank(own, self._tokens)
        self._backend.collective(self._collect, whole, own)
        return whole

    def _locate(self, places: Tensor, tokens: Tensor) -> None:
        """A token that no rank has stays as it is, so that all of them refuse it."""
        nearest = (tokens - self._own.start).clamp_(0, len(self._own) - 1)
        torch.where((tokens < 0) | (tokens >= self._tokens), tokens, nearest, out=places)

    def _combine(self, rows: Tensor, tokens: Tensor) -> None:
        """An image's rows, whose tokens are negative, count as rank 0's."""
        foreign = tokens >= self._own.stop
        if self._ranks.rank:
            foreign |= tokens < self._own.start
        self._ranks.sum(rows.masked_fill_(foreign[:, None], 0))

    def _send(self, own: Tensor) -> None:
        self._ranks.gather(own.to(self.precision))

    def _collect(self, whole: Tensor, own: Tensor) -> None:
        parts = [torch.empty_like(own, dtype=self.precision) for _ in self._shares]
        self._ranks.gather(*parts)  # Rank 0's part only gives the size.
        for share, part in zip(self._shares, [own, *parts[1:]], strict=True):
            whole[:, share.start : share.stop] = part[:, : len(share)]
