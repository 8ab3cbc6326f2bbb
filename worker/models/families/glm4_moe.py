"""GLM-4.5 to 4.7: attention that rotates half of each head, and DeepSeek's experts."""

from typing import Any, ClassVar

from tailrace.worker.models.layers.builder import Builder
from tailrace.worker.models.layers.decoder import Attention, FeedForward, TransformerDecoder
from tailrace.worker.models.layers.moe import DeepseekMoeConfig, deepseek_feed_forward
from tailrace.worker.utils.files import Count, Positive


class Glm4MoeConfig(DeepseekMoeConfig, frozen=True, kw_only=True):
    """The config of GLM-4.5 and its successors."""

    rope_defaults: ClassVar[dict[str, Any]] = {"partial_rotary_factor": 0.5}

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = False
    use_qk_norm: bool = False
    n_routed_experts: Count = 128
    moe_intermediate_size: Count = 1408
    first_k_dense_replace: int = 1
    n_group: Count | None = 1
    topk_group: Count | None = 1
    routed_scaling_factor: Positive = 1.0


def build(config: Glm4MoeConfig, builder: Builder) -> TransformerDecoder:
    def layer(name: str, index: int) -> tuple[Attention, FeedForward]:
        bias, norms = config.attention_bias, config.use_qk_norm
        attention = Attention(builder, name, index, qkv_bias=bias, head_norms=norms)
        return attention, deepseek_feed_forward(config, builder, f"{name}.mlp", index)

    return TransformerDecoder(builder, layer)
