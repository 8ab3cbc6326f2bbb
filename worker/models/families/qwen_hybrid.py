"""What Qwen3-Next and Qwen3.5 share: DeltaNet among gated attention, and a shared expert."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from tailrace.worker.models.layers.builder import Builder, Projection
from tailrace.worker.models.layers.decoder import (
    MLP,
    Attention,
    FeedForward,
    Mixer,
    TransformerDecoder,
    mixture,
)
from tailrace.worker.models.layers.delta_net import LINEAR, DeltaNet, DeltaNetConfig
from tailrace.worker.utils.files import Count


class HybridConfig(DeltaNetConfig, frozen=True, kw_only=True):
    rope_defaults: ClassVar[dict[str, Any]] = {"partial_rotary_factor": 0.25}
    centered_norms: ClassVar[bool] = True
    fixed_fields: ClassVar[dict[str, tuple[Any, ...]]] = DeltaNetConfig.fixed_fields | {
        "attn_output_gate": (True,),
        "output_gate_type": ("silu", "swish"),
    }

    head_dim: Count | None = 256
    attention_bias: bool = False
    num_experts: int = 0
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    norm_topk_prob: bool = True

    def has_experts(self, index: int) -> bool:
        return self.num_experts > 0

    @property
    def routed_experts(self) -> int:
        return self.num_experts


def decoder(
    config: HybridConfig,
    builder: Builder,
    projections: Callable[[str], Sequence[Projection]],
    axes: Sequence[int] | None = None,
) -> TransformerDecoder:
    """`projections` names the input matrices of the `DeltaNet` whose name it is given."""

    def mixer(name: str, index: int) -> Mixer:
        if config.layer_type(index) == LINEAR:
            name = f"{name}.linear_attn"
            return DeltaNet(config, builder, name, projections(name))
        return Attention(
            builder,
            f"{name}.self_attn",
            index,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            head_norms=True,
            gated=True,
            axes=axes,
        )

    def layer(name: str, index: int) -> tuple[Mixer, FeedForward]:
        if config.has_experts(index):
            return mixer(name, index), _experts(config, builder, f"{name}.mlp")
        return mixer(name, index), MLP(builder, f"{name}.mlp")

    return TransformerDecoder(builder, layer)


def _experts(config: HybridConfig, builder: Builder, name: str) -> FeedForward:
    """Every token also goes through one shared expert, and sets the weight of that itself."""
    backend = builder.backend
    routed = mixture(
        builder,
        name,
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        inner=config.moe_intermediate_size,
        normalize=config.norm_topk_prob,
    )
    shared = MLP(builder, f"{name}.shared_expert", config.shared_expert_intermediate_size)
    weight = builder.linear(
        Projection(f"{name}.shared_expert_gate", 1, config.hidden_size), exact=True
    )
    return lambda x: backend.add(routed(x), backend.gate(shared(x), weight(x), "sigmoid"))
