"""Turns a checkpoint's tensors into a back end's weights."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.experts import ExpertShape
from tailrace.kernels.interface import Backend, Linear, Vocabulary
from tailrace.worker.models.config import Config
from tailrace.worker.models.expert_files import StoredExperts
from tailrace.worker.models.expert_pool import ExpertPool, RunExperts
from tailrace.worker.models.rope import Rope
from tailrace.worker.models.weights import Weights

HEAD = "lm_head.weight"

_NESTED_ROOTS = ("model.language_model", "model.text_model")
_BIAS_COLUMNS = 32  # One would do, but kernels want round widths.


def language_root(weights: Weights) -> str:
    """What the names of the language model's tensors start with. Vision models nest it."""
    nested = (root for root in _NESTED_ROOTS if f"{root}.norm.weight" in weights.stored)
    return next(nested, "model")


def embedding_name(weights: Weights) -> str:
    return f"{language_root(weights)}.embed_tokens.weight"


class Builder:
    """Hands a checkpoint's tensors to a back end, one layer's worth at a time."""

    def __init__(
        self, config: Config, weights: Weights, backend: Backend, max_positions: int
    ) -> None:
        self.config = config
        self.backend = backend
        self.weights = weights
        self.root = language_root(weights)
        self.unread = set(weights.stored)
        self.pool = ExpertPool(backend)
        self._max_positions = max_positions
        self._rope_tables: dict[Rope, Tensor] = {}

    def skip(self, *prefixes: str) -> None:
        """Tensors that the language model is not meant to read."""
        self.unread = {name for name in self.unread if not name.startswith(prefixes)}

    def tensor(self, name: str, *shape: int) -> Tensor:
        self.unread.discard(name)
        return self.weights.read(name, shape).to(self.backend.device, self.backend.dtype)

    def constant(self, name: str, *shape: int) -> Tensor:
        """In float32, with all the precision that was stored."""
        self.unread.discard(name)
        return self.weights.read(name, shape).to(self.backend.device, torch.float32)

    def linear(self, outputs: dict[str, int], inputs: int, *, bias: bool) -> Linear:
        """One product for all the named projections, whose outputs lie side by side."""

        def joined(part: str, *rest: int) -> Tensor:
            parts = [self.tensor(f"{name}.{part}", rows, *rest) for name, rows in outputs.items()]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        return self.backend.linear(joined("weight", inputs), joined("bias") if bias else None)

    def gated_linear(self, gate: str, up: str, outputs: int, *, bias: bool) -> Linear:
        def matrix(name: str) -> Tensor:
            weight = self.tensor(f"{name}.weight", outputs, self.config.hidden_size)
            if not bias:
                return weight
            column = self.tensor(f"{name}.bias", outputs)[:, None]
            return torch.cat([weight, functional.pad(column, (0, _BIAS_COLUMNS - 1))], dim=1)

        project = self.backend.gated_linear(matrix(gate), matrix(up))
        if not bias:
            return project
        append_ones = self._append_ones
        return lambda x: project(append_ones(x))

    def experts(self, name: str, shape: ExpertShape, count: int) -> RunExperts:
        """Their weights are read by `pool.load`, once the whole model is built."""
        stored = StoredExperts(self.weights, name, shape, count)
        self.unread -= stored.tensors
        return self.pool.add(stored)

    def norm(self, name: str, width: int) -> Norm:
        if self.config.centred_norms:
            weight = 1 + self.constant(f"{name}.weight", width)  # 16 bits would round the sum.
        else:
            weight = self.tensor(f"{name}.weight", width)
        return Norm(self.backend, weight, self.config.rms_norm_eps)

    def vocabularies(self) -> tuple[Vocabulary, Vocabulary]:
        """The embedding and the output head."""

        def table(name: str) -> Vocabulary:
            config = self.config
            return self.backend.vocabulary(self.tensor(name, config.vocab_size, config.hidden_size))

        embedding = embedding_name(self.weights)
        if not self.config.tie_word_embeddings:
            return table(embedding), table(HEAD)
        # Writers keep either name for a shared tensor, or both.
        shared = table(HEAD if HEAD in self.unread and embedding not in self.unread else embedding)
        self.unread.discard(HEAD)
        return shared, shared

    def rope_table(self, rope: Rope) -> Tensor:
        if rope not in self._rope_tables:
            table = rope.table(self.config.attention(0).head_dim, self._max_positions)
            self._rope_tables[rope] = table.to(self.backend.device)
        return self._rope_tables[rope]

    @cached_property
    def _append_ones(self) -> Linear:
        """Gated products take no bias. The few models with one get it as a column of weights."""
        width = self.config.hidden_size
        identity = torch.eye(
            width + _BIAS_COLUMNS, width, dtype=self.backend.dtype, device=self.backend.device
        )
        return self.backend.linear(identity, 1 - identity.sum(dim=1))


@dataclass(frozen=True)
class Norm:
    backend: Backend
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.backend.rms_norm(x, self.weight, self.eps)

    def of_sum(self, x: Tensor, residual: Tensor) -> Tensor:
        """Adds `x` to `residual` in place."""
        return self.backend.add_rms_norm(x, residual, self.weight, self.eps)
