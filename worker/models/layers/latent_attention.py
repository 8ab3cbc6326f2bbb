"""Multi-head latent attention, which caches one compressed vector and one RoPE key a token."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, Literal

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import ModelInputs
from tailrace.kernels.interface.state import Cache, Entries, LatentKV, PagedKV, State
from tailrace.worker.models.config.model import invalid
from tailrace.worker.models.config.parallel import head_share
from tailrace.worker.models.layers.builder import Builder, Projection
from tailrace.worker.models.layers.moe import DeepseekMoeConfig
from tailrace.worker.utils.files import Count

UNPACKED = "kv_b_proj"  # Its products with each head take no packing.
_NORM_EPS = 1e-6  # Of the latents' norms, whatever `rms_norm_eps` says.

Choose = Callable[[Tensor, Tensor, ModelInputs, Sequence[Cache]], Tensor | None]
"""Gives `Entries.chosen`, from a layer's input, its queries' latent and its further caches."""


class LatentConfig(DeepseekMoeConfig, frozen=True, kw_only=True):
    """The fields of latent attention, with the defaults of DeepSeek V3."""

    sparse: ClassVar[bool] = False  # Whether a token attends only to those that it chooses.

    q_lora_rank: Count | None = 1536
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool | None = True
    attention_bias: bool = False
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    @property
    def head_width(self) -> int:
        return self.qk_rope_head_dim

    def attention(self, index: int) -> PagedKV:
        """As RoPE and the ranks see it: one key, of the elements that turn."""
        scale = self.rope.logit_gain() / (self.qk_nope_head_dim + self.qk_rope_head_dim) ** 0.5
        return PagedKV(self.num_attention_heads, 1, self.qk_rope_head_dim, scale)

    def latent(self, index: int) -> LatentKV:
        shape = self.attention(index)
        expanded = None if self.sparse else (self.qk_nope_head_dim, self.v_head_dim)
        sizes = shape.heads, self.kv_lora_rank, shape.head_dim
        return LatentKV(*sizes, shape.scale, expanded=expanded)

    def layer_state(self, index: int) -> tuple[State, ...]:
        return (self.latent(index),)

    def has_experts(self, index: int) -> bool:
        listed = self.mlp_layer_types
        return listed[index] == "sparse" if listed else super().has_experts(index)

    def check(self) -> None:
        if self.mlp_layer_types and len(self.mlp_layer_types) < self.num_hidden_layers:
            raise invalid(f"mlp_layer_types must name all {self.num_hidden_layers} layers")
        super().check()


class LatentAttention:
    """A layer's latent attention. Ranks split the heads, and each has the whole latent."""

    def __init__(
        self, builder: Builder, layer: str, index: int, choose: Choose | None = None
    ) -> None:
        config, backend, ranks = builder.config, builder.backend, builder.ranks
        assert isinstance(config, LatentConfig)
        name, hidden, bias = f"{layer}.self_attn", config.hidden_size, config.attention_bias
        shape, rank = config.latent(index), config.q_lora_rank
        plain, value = config.qk_nope_head_dim, config.v_head_dim
        heads, own_heads = shape.heads, len(head_share(ranks, shape.heads))
        self._backend = backend
        self._choose = choose
        self._head_parts = [plain, shape.rope]
        self._q_shape = -1, own_heads, plain + shape.rope
        self._parts = [rank or own_heads * (plain + shape.rope), shape.latent, shape.rope]

        queries = heads * (plain + shape.rope)
        q = Projection(f"{name}.{'q_b' if rank else 'q'}_proj", queries, rank or hidden)
        q = _in_halves(config, q, heads).share(ranks, heads)
        kv = Projection(f"{name}.kv_a_proj_with_mqa", shape.width, hidden, bias=bias)
        self._q_up = None
        if rank:
            norm = replace(builder.norm(f"{name}.q_a_layernorm", rank), eps=_NORM_EPS)
            self._q_up = norm, builder.linear(q)
            q = Projection(f"{name}.q_a_proj", rank, hidden, bias=bias)
        self._down = builder.linear(q, _in_halves(config, kv, 1))
        self._norm = replace(builder.norm(f"{name}.kv_a_layernorm", shape.latent), eps=_NORM_EPS)
        self._table = builder.rope_table(config.layer_rope(index), config.attention(index))

        up = Projection(f"{name}.{UNPACKED}", heads * (plain + value), shape.latent)
        per_head = builder.unpacked(up.share(ranks, heads)).view(own_heads, -1, shape.latent)
        keys, values = per_head.split_with_sizes([plain, value], dim=1)
        self._attend = backend.latent_attention(replace(shape, heads=own_heads), keys, values)
        own = head_share(ranks, heads, value)
        self._output = builder.linear(
            Projection(f"{name}.o_proj", hidden, heads * value, bias=bias, columns=own)
        )

    def __call__(self, x: Tensor, inputs: ModelInputs, caches: Sequence[Cache]) -> Tensor:
        q, latent, k_rope = self._down(x).split_with_sizes(self._parts, dim=1)
        chosen = None
        if self._q_up is not None:
            norm, project = self._q_up
            q = project(q_latent := norm(q))
            if self._choose is not None:
                chosen = self._choose(x, q_latent, inputs, caches[1:])
        q, q_rope = q.view(self._q_shape).split_with_sizes(self._head_parts, dim=2)
        self._backend.rope(q_rope, k_rope[:, None], inputs.positions, self._table)
        inputs.plan.append_latent(self._norm(latent), k_rope, caches[0])
        return self._output(self._attend(q, q_rope, inputs.plan, Entries(caches[0], chosen)))


def _in_halves(config: LatentConfig, part: Projection, heads: int) -> Projection:
    """A head ends with the elements that turn. `Backend.rope` pairs halves, not neighbours."""
    if not config.rope_interleave:
        return part
    rows, first = torch.arange(part.outputs).view(heads, -1), -config.qk_rope_head_dim
    order = torch.cat([rows[:, :first], rows[:, first::2], rows[:, first + 1 :: 2]], dim=1)
    return replace(part, rows=order.flatten())
