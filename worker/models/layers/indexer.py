"""The indexer of sparse attention: small heads of its own choose the tokens to attend to."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import ModelInputs
from tailrace.kernels.interface.state import Cache, LatentKV, State
from tailrace.worker.models.config.model import invalid
from tailrace.worker.models.layers.builder import Builder, Projection
from tailrace.worker.models.layers.latent_attention import Choose, LatentConfig
from tailrace.worker.utils.files import Count

_NORM_EPS = 1e-6


class IndexerConfig(LatentConfig, frozen=True, kw_only=True):
    """The fields of latent attention with an indexer, with the defaults of DeepSeek V3.2."""

    sparse: ClassVar[bool] = True
    known_layer_types: ClassVar[tuple[str, ...]] = (
        "indexed_attention",
        "deepseek_sparse_attention",
    )

    q_lora_rank: Count = 1536
    index_topk: Count = 2048
    index_n_heads: Count = 64
    index_head_dim: Count = 128
    indexer_rope_interleave: bool = False

    def default_layer_type(self, index: int) -> str:
        return self.known_layer_types[0]

    def has_indexer(self, index: int) -> bool:
        """A layer without one attends to the same tokens as the layer before it."""
        return True

    def layer_state(self, index: int) -> tuple[State, ...]:
        keys = LatentKV(heads=0, latent=self.index_head_dim, rope=0, scale=1.0)
        return (self.latent(index), keys) if self.has_indexer(index) else (self.latent(index),)

    def check(self) -> None:
        super().check()
        if self.index_head_dim < self.qk_rope_head_dim:
            raise invalid(
                f"index_head_dim ({self.index_head_dim}) must be at least qk_rope_head_dim "
                f"({self.qk_rope_head_dim})"
            )
        if not self.has_indexer(0):
            raise invalid("the first layer must have an indexer of its own")


class Indexer:
    """A layer's `Choose`. Every rank has all of it, so the ranks need not exchange scores.

    The model's code also scales all scores by constants, which changes no choice.
    """

    def __init__(self, config: IndexerConfig, builder: Builder, layer: str, index: int) -> None:
        name, hidden = f"{layer}.self_attn.indexer", config.hidden_size
        heads, width = config.index_n_heads, config.index_head_dim
        self._backend = builder.backend
        self._heads, self._width = heads, width
        self._count = config.index_topk
        # `Backend.rope` pairs halves, not neighbours. Only the first elements of a head turn.
        order, turning = torch.arange(width), config.qk_rope_head_dim
        if config.indexer_rope_interleave:
            order = torch.cat([order[:turning:2], order[1:turning:2], order[turning:]])
        q_rows = torch.arange(heads * width).view(heads, width)[:, order].flatten()
        self._queries = builder.linear(
            Projection(f"{name}.wq_b", heads * width, config.q_lora_rank, rows=q_rows)
        )
        self._key_and_weights = builder.linear(
            Projection(f"{name}.wk", width, hidden, rows=order),
            Projection(f"{name}.weights_proj", heads, hidden),
            exact=True,
        )
        self._norm_weight, self._norm_bias = (
            builder.constant(f"{name}.k_norm.{part}", width)[order] for part in ("weight", "bias")
        )
        self._table = builder.rope_table(config.layer_rope(index), config.attention(index))
        self._sharers = 0
        self._lent: list[Tensor] = []  # Once for each sharer, so that none outlasts its pass.

    def __call__(
        self, x: Tensor, q_latent: Tensor, inputs: ModelInputs, caches: Sequence[Cache]
    ) -> Tensor:
        q = self._queries(q_latent).view(-1, self._heads, self._width)
        k, weights = self._key_and_weights(x).split_with_sizes([self._width, self._heads], dim=1)
        # Twice the key has four times the variance, and the same norm.
        k = self._backend.add_layer_norm(k, k, self._norm_weight, self._norm_bias, 4 * _NORM_EPS)
        self._backend.rope(q, k[:, None], inputs.positions, self._table)
        inputs.plan.append_latent(k, None, caches[0])
        chosen = inputs.plan.choose_entries(q, weights, caches[0], self._count)
        self._lent = [chosen] * self._sharers
        return chosen

    def share(self) -> Choose:
        """For one later layer, which takes this one's choice."""
        self._sharers += 1
        return lambda *_: self._lent.pop()
