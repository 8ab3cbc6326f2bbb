"""Turns the tensors that a family names into a back end's weights."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import (
    AttentionWeights,
    Backend,
    EmbeddingTable,
    Linear,
    ModelInputs,
    SelfAttention,
)
from tailrace.kernels.interface.experts import ExpertShape
from tailrace.kernels.interface.ranks import ALONE, Ranks
from tailrace.kernels.interface.state import PagedKV
from tailrace.worker.models.config.model import ModelConfig
from tailrace.worker.models.config.parallel import head_share
from tailrace.worker.models.config.rope import Rope
from tailrace.worker.models.experts.cache import ExpertLoader, RunExperts
from tailrace.worker.models.experts.stored import StoredExperts
from tailrace.worker.models.layers import linears
from tailrace.worker.models.layers.linears import Projection as Projection
from tailrace.worker.models.layers.linears import VocabParallelEmbedding, held_tokens
from tailrace.worker.models.layers.lora import AdapterLayers
from tailrace.worker.models.quantization.columns import Weight, unpack
from tailrace.worker.models.weights.reader import MatrixReader, Weights

HEAD = "lm_head.weight"
_NESTED_ROOTS = ("model.language_model", "model.text_model")


def language_root(weights: Weights) -> str:
    """What the names of the language model's tensors start with. Vision models nest it."""
    nested = (root for root in _NESTED_ROOTS if f"{root}.norm.weight" in weights.stored)
    return next(nested, "model")


def embedding_name(weights: Weights) -> str:
    return f"{language_root(weights)}.embed_tokens.weight"


class Builder:
    """A family's source of weights, which hands tensors to a back end one layer at a time.

    A family only names its matrices, so it never depends on their format. Each of several `ranks`
    builds its share of every layer, whose output is then a part that `all_reduce` completes.
    """

    def __init__(
        self,
        config: ModelConfig,
        matrices: MatrixReader,
        max_positions: int,
        ranks: Ranks = ALONE,
        shared_table: str | None = None,
        adapters: AdapterLayers | None = None,
    ) -> None:
        """`shared_table` names the one tensor that is both embedding and head, if any is."""
        self.config = config
        self.ranks = ranks
        self.all_reduce = partial(_all_reduce, matrices.backend, ranks)
        self.backend = matrices.backend
        self.root = language_root(matrices.weights)
        self.layer_names = [f"{self.root}.layers.{i}" for i in range(config.num_hidden_layers)]
        self.unread = set(matrices.weights.stored)
        self.adapters = adapters or AdapterLayers()
        self.expert_loader = ExpertLoader(self.backend, ranks)
        self._matrices = matrices
        self._weights = matrices.weights
        self._max_positions = max_positions
        self._shared_table = shared_table
        self._rope_tables: dict[tuple[Rope, int], Tensor] = {}

    def skip(self, *names: str) -> None:
        """Tensors that are accounted for, though this rank may not read them."""
        self.unread.difference_update(names)

    def skip_modules(self, *names: str) -> None:
        """Modules whose tensors, if any are stored, change no answer."""
        self.unread -= {x for x in self.unread if x.rpartition(".")[0] in names}

    def constant(self, name: str, *shape: int) -> Tensor:
        """In float32, with all the precision that was stored."""
        self.unread.discard(name)
        return self._weights.read(name, shape).to(self.backend.device, torch.float32)

    def indices(self, name: str, *shape: int, below: int) -> Tensor:
        """In int32."""
        self.unread.discard(name)
        return self._weights.read_indices(name, shape, below).to(self.backend.device, torch.int32)

    def of_heads(self, name: str, heads: int) -> Tensor:
        """A `constant` with one value for each head, of which this rank's are returned."""
        own = head_share(self.ranks, heads)
        return self.constant(name, heads)[own.start : own.stop].clone()

    def linear(self, *parts: Projection, exact: bool = False, biased: bool = True) -> Linear:
        """One product, in which the parts' outputs lie side by side.

        `--quantize` leaves an `exact` one alone. Unless it is `biased`, the caller adds `bias`.
        """
        matrices = self._matrices.exact if exact else self._matrices
        weights = [self._weight(part, matrices) for part in parts]
        product = linears.linear(self.backend, weights, self.bias(*parts) if biased else None)
        return self.adapters.linear(self.backend, product, parts)

    def gated_linear(self, gate: Projection, up: Projection) -> Linear:
        if self.adapters.covers(gate, up):  # Their corrections come before the activation.
            return linears.gated(self.backend, self.linear(up, gate), "silu")
        halves = self._weight(gate, self._matrices), self._weight(up, self._matrices)
        return linears.gated_linear(self.backend, *halves, self.bias(gate, up))

    def unpacked(self, part: Projection) -> Tensor:
        """In the back end's dtype however it is stored, for a product that takes no packing."""
        return unpack(self._weight(part, self._matrices.exact)).to(self.backend.dtype)

    def bias(self, *parts: Projection) -> Tensor | None:
        """Of the parts side by side. One that is stored counts, though the config omits it."""

        def read(part: Projection) -> Tensor:
            name = f"{part.name}.bias"
            if part.bias or name in self._weights.stored:
                whole = self._tensor(name, part.outputs)
            else:
                whole = torch.zeros(part.outputs).to(self.backend.device, self.backend.dtype)
            return whole if part.rows is None else whole[torch.as_tensor(part.rows)]

        # Quantisers store zeros for a layer that has none, which would cost it the fused kernels.
        stored = (name for x in parts if (name := f"{x.name}.bias") in self._weights.stored)
        if not any(x.bias for x in parts) and all(map(self._weights.is_zero, stored)):
            return None
        joined, columns = torch.cat([read(part) for part in parts]), parts[0].columns
        return None if columns and columns.start else joined

    def attention(self, shape: PagedKV, weights: AttentionWeights) -> SelfAttention:
        """Of this rank's heads. `shape` has all of them."""
        heads, kv_heads = (len(head_share(self.ranks, x)) for x in (shape.heads, shape.kv_heads))
        return self.backend.attention(replace(shape, heads=heads, kv_heads=kv_heads), weights)

    def experts(self, name: str, shape: ExpertShape, count: int) -> RunExperts:
        """This rank's share of them. Their weights are read by `expert_loader.load`."""
        stored = StoredExperts(self._matrices, name, shape, count, self.ranks)
        self.unread -= stored.tensors
        return self.expert_loader.add(stored)

    def norm(self, name: str, width: int) -> RMSNorm:
        if self.config.centered_norms:
            weight = 1 + self.constant(f"{name}.weight", width)  # 16 bits would round the sum.
        else:
            weight = self._tensor(f"{name}.weight", width)
        return RMSNorm(self.backend, weight, self.config.rms_norm_eps)

    def plain_norm(self, width: int) -> RMSNorm:
        """One that has no weight."""
        ones = torch.ones(width, dtype=self.backend.dtype, device=self.backend.device)
        return RMSNorm(self.backend, ones, self.config.rms_norm_eps)

    def vocabularies(self) -> tuple[EmbeddingTable, EmbeddingTable]:
        """The embedding and the output head."""
        table = partial(self.table, width=self.config.hidden_size)
        embedding = embedding_name(self._weights)
        if self._shared_table is None:
            return table(embedding), table(HEAD, is_head=True)
        shared = table(self._shared_table, is_head=True)
        self.skip(HEAD)
        return shared, shared

    def table(
        self, name: str, width: int, tokens: int | None = None, *, is_head: bool = False
    ) -> EmbeddingTable:
        """A row for each token, split over the ranks."""
        self.unread.discard(name)
        tokens = tokens or self.config.vocab_size
        rows = held_tokens(self.ranks, tokens)
        weight = self._matrices.of_vocabulary.read(name, tokens, width, rows)
        own = linears.vocabulary(self.backend, weight)
        if is_head:
            part = Projection(HEAD.removesuffix(".weight"), tokens, width, rows=rows)
            own = self.adapters.head(self.backend, own, part)
        if self.ranks.size == 1:
            return own
        return VocabParallelEmbedding(self.backend, self.ranks, own, tokens)

    def row_selector(self) -> RowSelector:
        return RowSelector(self.backend, self.adapters)

    def rope_table(self, rope: Rope, shape: PagedKV) -> Tensor:
        if (key := (rope, shape.head_dim)) not in self._rope_tables:
            table = rope.table(shape.head_dim, self._max_positions)
            self._rope_tables[key] = table.to(self.backend.device)
        return self._rope_tables[key]

    def _tensor(self, name: str, *shape: int) -> Tensor:
        self.unread.discard(name)
        return self._weights.read(name, shape).to(self.backend.device, self.backend.dtype)

    def _weight(self, part: Projection, matrices: MatrixReader) -> Weight:
        self.unread.discard(name := f"{part.name}.weight")
        return matrices.read(name, part.outputs, part.inputs, part.rows, part.columns)


@dataclass(frozen=True)
class RMSNorm:
    """An RMS norm with its weight."""

    backend: Backend
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.backend.rms_norm(x, self.weight, self.eps)

    def of_sum(self, x: Tensor, residual: Tensor) -> Tensor:
        """Adds `x` to `residual` in place."""
        return self.backend.add_rms_norm(x, residual, self.weight, self.eps)


@dataclass(frozen=True)
class RowSelector:
    """Keeps the rows whose logits are wanted. No later layer may look at the other tokens."""

    backend: Backend
    adapters: AdapterLayers

    def __call__(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        self.adapters.narrow(inputs.rows)
        return self.backend.select(x, inputs.rows)


def _all_reduce(backend: Backend, ranks: Ranks, x: Tensor) -> Tensor:
    """Adds up the ranks' parts of a layer's output, in place."""
    if ranks.size > 1:
        backend.collective(ranks.sum, x)
    return x
