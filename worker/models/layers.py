"""The layers that families share, written over the kernel interface.

A back end may record one forward pass and replay it for other steps. So between its calls these
only take views, and never look at a tensor's values or its number of rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface import Backend, Inputs, Linear, Vocabulary
from tailrace.kernels.state import Cache
from tailrace.worker.models.config import Config
from tailrace.worker.models.weights import Weights

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

_BIAS_COLUMNS = 32  # One would do, but kernels want round widths.


class Builder:
    """Hands a checkpoint's tensors to a back end, one layer's worth at a time."""

    def __init__(
        self, config: Config, weights: Weights, backend: Backend, max_positions: int
    ) -> None:
        self.config = config
        self.backend = backend
        self.unread = set(weights.stored)
        self._weights = weights
        self._max_positions = max_positions

    def tensor(self, name: str, *shape: int) -> Tensor:
        self.unread.discard(name)
        return self._weights.read(name, shape).to(self.backend.device, self.backend.dtype)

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

    def norm(self, name: str, width: int) -> Norm:
        return Norm(self.backend, self.tensor(f"{name}.weight", width), self.config.rms_norm_eps)

    def vocabularies(self) -> tuple[Vocabulary, Vocabulary]:
        """The embedding and the output head."""

        def table(name: str) -> Vocabulary:
            config = self.config
            return self.backend.vocabulary(self.tensor(name, config.vocab_size, config.hidden_size))

        if not self.config.tie_word_embeddings:
            return table(EMBEDDING), table(HEAD)
        # Writers keep either name for a shared tensor, or both.
        shared = table(HEAD if HEAD in self.unread and EMBEDDING not in self.unread else EMBEDDING)
        self.unread.discard(HEAD)
        return shared, shared

    @cached_property
    def rope_table(self) -> Tensor:
        table = self.config.rope.table(self.config.attention.head_dim, self._max_positions)
        return table.to(self.backend.device)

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


class Attention:
    def __init__(
        self,
        builder: Builder,
        name: str,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        head_norms: bool = False,
    ) -> None:
        hidden, shape = builder.config.hidden_size, builder.config.attention
        self._backend = builder.backend
        self._table = builder.rope_table
        self._head_dim = shape.head_dim
        self._heads = [shape.heads, shape.kv_heads, shape.kv_heads]
        widths = {
            f"{name}.{part}_proj": heads * shape.head_dim
            for part, heads in zip("qkv", self._heads, strict=True)
        }
        self._qkv = builder.linear(widths, hidden, bias=qkv_bias)
        self._output = builder.linear(
            {f"{name}.o_proj": hidden}, shape.heads * shape.head_dim, bias=output_bias
        )
        self._norms = [
            builder.norm(f"{name}.{part}_norm", shape.head_dim) for part in "qk" if head_norms
        ]

    def __call__(self, x: Tensor, inputs: Inputs, cache: Cache) -> Tensor:
        heads = self._qkv(x).view(-1, sum(self._heads), self._head_dim)
        q, k, v = heads.split_with_sizes(self._heads, dim=1)
        if self._norms:
            q, k = self._norms[0](q), self._norms[1](k)
        self._backend.rope(q, k, inputs.positions, self._table)
        return self._output(inputs.plan.run(q, k, v, cache))


class MLP:
    def __init__(self, builder: Builder, name: str, *, bias: bool = False) -> None:
        hidden, inner = builder.config.hidden_size, builder.config.intermediate_size
        self._up = builder.gated_linear(f"{name}.gate_proj", f"{name}.up_proj", inner, bias=bias)
        self._down = builder.linear({f"{name}.down_proj": hidden}, inner, bias=bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._up(x))


Mixer = Callable[[Tensor, Inputs, Cache], Tensor]
FeedForward = Callable[[Tensor], Tensor]


class Decoder:
    """A pre-norm transformer. `layer` builds both halves of the layer whose name it is given."""

    def __init__(self, builder: Builder, layer: Callable[[str], tuple[Mixer, FeedForward]]) -> None:
        hidden = builder.config.hidden_size
        names = [f"model.layers.{index}" for index in range(builder.config.num_hidden_layers)]
        self._backend = builder.backend
        # First, so that the copy made while packing the largest tensor is not the memory's peak.
        self._embedding, self._head = builder.vocabularies()
        self._layers = [layer(name) for name in names]
        self._middle_norms = [
            builder.norm(f"{name}.post_attention_layernorm", hidden) for name in names
        ]
        # Each sum is fused with the norm after it, which belongs to the next layer.
        self._first_norm, *self._next_norms = (
            *(builder.norm(f"{name}.input_layernorm", hidden) for name in names),
            builder.norm("model.norm", hidden),
        )

    def __call__(self, inputs: Inputs, caches: Sequence[Cache]) -> Tensor:
        residual = self._embedding.embed(inputs.tokens)
        x = self._first_norm(residual)
        for (mix, feed_forward), middle_norm, next_norm, cache in zip(
            self._layers, self._middle_norms, self._next_norms, caches, strict=True
        ):
            x = middle_norm.of_sum(mix(x, inputs, cache), residual)
            x = next_norm.of_sum(feed_forward(x), residual)
        return self._head.logits(self._backend.select(x, inputs.rows))
