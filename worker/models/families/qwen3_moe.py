"""Qwen3-MoE: Qwen3, with a mixture of experts in place of some or all of its MLPs."""

from __future__ import annotations

from tailrace.worker.models.config.model import ModelConfig
from tailrace.worker.models.layers.builder import Builder
from tailrace.worker.models.layers.decoder import (
    MLP,
    Attention,
    FeedForward,
    TransformerDecoder,
    is_sparse,
    mixture,
)
from tailrace.worker.utils.files import Count


class Qwen3MoeConfig(ModelConfig, frozen=True, kw_only=True):
    num_key_value_heads: Count | None = 4
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    num_experts: Count = 128
    num_local_experts: Count | None = None  # The name under which transformers 5 saves it.
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def layer_window(self, index: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    @property
    def routed_experts(self) -> int:
        return self.num_local_experts or self.num_experts


def build(config: Qwen3MoeConfig, builder: Builder) -> TransformerDecoder:
    def feed_forward(name: str, index: int) -> FeedForward:
        if not is_sparse(index, config.decoder_sparse_step, config.mlp_only_layers):
            return MLP(builder, name)
        return mixture(
            builder,
            name,
            experts=config.routed_experts,
            top_k=config.num_experts_per_tok,
            inner=config.moe_intermediate_size,
            normalize=config.norm_topk_prob,
        )

    def layer(name: str, index: int) -> tuple[Attention, FeedForward]:
        bias = config.attention_bias
        attention = Attention(
            builder, f"{name}.self_attn", index, qkv_bias=bias, output_bias=bias, head_norms=True
        )
        return attention, feed_forward(f"{name}.mlp", index)

    return TransformerDecoder(builder, layer)
