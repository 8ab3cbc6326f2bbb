"""Qwen3-MoE: Qwen3, with a mixture of experts in place of some or all of its MLPs."""

from collections.abc import Container

from tailrace.kernels.interface.experts import Router
from tailrace.worker.models.config.model import ModelConfig
from tailrace.worker.models.layers.builder import Builder
from tailrace.worker.models.layers.decoder import MLP, Attention, FeedForward, TransformerDecoder
from tailrace.worker.models.layers.moe import routed_moe
from tailrace.worker.utils.files import Count


class Qwen3MoeConfig(ModelConfig, frozen=True, kw_only=True):
    """The config of Qwen3-MoE."""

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
    router = Router(config.routed_experts, config.num_experts_per_tok, config.norm_topk_prob)

    def layer(name: str, index: int) -> tuple[Attention, FeedForward]:
        attention = Attention(builder, name, index, bias=config.attention_bias, head_norms=True)
        if not is_sparse(index, config.decoder_sparse_step, config.mlp_only_layers):
            return attention, MLP(builder, f"{name}.mlp")
        return attention, routed_moe(builder, f"{name}.mlp", config.moe_intermediate_size, router)

    return TransformerDecoder(builder, layer)


def is_sparse(index: int, step: int, dense_layers: Container[int] | None) -> bool:
    """Qwen's rule for which layers have experts: every `step`th, except those listed."""
    return (index + 1) % step == 0 and index not in (dense_layers or ())
