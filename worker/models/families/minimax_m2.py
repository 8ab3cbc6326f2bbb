"""MiniMax M2 to M2.7: norms over all heads at once, and DeepSeek's experts with none shared."""

from typing import Any, ClassVar

from tailrace.worker.models.config.rope import Rope
from tailrace.worker.models.layers.builder import Builder
from tailrace.worker.models.layers.decoder import Attention, FeedForward, TransformerDecoder
from tailrace.worker.models.layers.joint_norms import JointNormAttention
from tailrace.worker.models.layers.moe import DeepseekMoeConfig, deepseek_moe
from tailrace.worker.utils.files import Count, Positive


class MiniMaxM2Config(DeepseekMoeConfig, frozen=True, kw_only=True):
    """The config of MiniMax M2."""

    rope_defaults: ClassVar[dict[str, Any]] = {"rope_theta": 5e6, "partial_rotary_factor": 1.0}
    aliases: ClassVar[dict[str, str]] = DeepseekMoeConfig.aliases | {
        "num_experts": "n_routed_experts",
        "intermediate_size": "moe_intermediate_size",
    }
    fixed_fields: ClassVar[dict[str, tuple[Any, ...]]] = DeepseekMoeConfig.fixed_fields | {
        "qk_norm_type": ("per_layer",),
        "shared_intermediate_size": (0,),
        "sliding_window": (),
        "use_qk_norm": (True,),
        "use_routing_bias": (True,),
    }

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    max_position_embeddings: Count = 196608
    eos_token_id: int | list[int] | None = 200020
    rotary_dim: Count | None = None  # The releases' way to give `partial_rotary_factor`.
    n_shared_experts: int | None = 0
    n_group: Count | None = 1
    topk_group: Count | None = 1
    routed_scaling_factor: Positive = 1.0

    def parse_rope(self, parameters: dict[str, Any]) -> Rope:
        if self.rotary_dim and parameters.get("partial_rotary_factor") is None:
            parameters = parameters | {"partial_rotary_factor": self.rotary_dim / self.head_width}
        return super().parse_rope(parameters)


def build(config: MiniMaxM2Config, builder: Builder) -> TransformerDecoder:
    def layer(name: str, index: int) -> tuple[Attention, FeedForward]:
        # transformers renames the module, and may be told to save it so.
        module = "mlp" if f"{name}.mlp.gate.weight" in builder.unread else "block_sparse_moe"
        experts = deepseek_moe(config, builder, f"{name}.{module}", "e_score_correction_bias")
        return JointNormAttention(builder, name, index), experts

    return TransformerDecoder(builder, layer)
