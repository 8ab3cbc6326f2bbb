"""Qwen3-Next: three DeltaNet layers to each of gated attention, and many small experts."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from tailrace.kernels.interface.experts import Router
from tailrace.worker.models.families.qwen3_moe import is_sparse
from tailrace.worker.models.layers.builder import Builder, Projection
from tailrace.worker.models.layers.decoder import (
    MLP,
    Attention,
    FeedForward,
    Mixer,
    TransformerDecoder,
)
from tailrace.worker.models.layers.delta_net import LINEAR, DeltaNet, DeltaNetConfig
from tailrace.worker.models.layers.moe import routed_moe
from tailrace.worker.utils.files import Count


class HybridConfig(DeltaNetConfig, frozen=True, kw_only=True):
    """The config that Qwen3-Next and Qwen3.5 share."""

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
        bias = config.attention_bias
        return Attention(builder, name, index, bias=bias, head_norms=True, gated=True, axes=axes)

    def layer(name: str, index: int) -> tuple[Mixer, FeedForward]:
        if config.has_experts(index):
            return mixer(name, index), _experts(config, builder, f"{name}.mlp")
        return mixer(name, index), MLP(builder, f"{name}.mlp")

    return TransformerDecoder(builder, layer)


def _experts(config: HybridConfig, builder: Builder, name: str) -> FeedForward:
    """Every token also goes through one shared expert, and sets the weight of that itself."""
    backend = builder.backend
    router = Router(config.num_experts, config.num_experts_per_tok, config.norm_topk_prob)
    routed = routed_moe(builder, name, config.moe_intermediate_size, router)
    shared = MLP(builder, f"{name}.shared_expert", config.shared_expert_intermediate_size)
    weight = builder.linear(
        Projection(f"{name}.shared_expert_gate", 1, config.hidden_size), exact=True
    )
    return lambda x: backend.add(routed(x), backend.gate(shared(x), weight(x), "sigmoid"))


class Qwen3NextConfig(HybridConfig, frozen=True, kw_only=True):
    """The config of Qwen3-Next."""

    num_key_value_heads: Count | None = 2
    num_experts: int = 512
    num_experts_per_tok: Count = 10
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def has_experts(self, index: int) -> bool:
        sparse = is_sparse(index, self.decoder_sparse_step, self.mlp_only_layers)
        return sparse and super().has_experts(index)


def build(config: Qwen3NextConfig, builder: Builder) -> TransformerDecoder:
    def ungrouped(name: str, *widths: int) -> list[Projection]:
        """The checkpoint keeps together all the rows that belong to one key head."""
        whole = Projection(name, sum(widths), config.hidden_size)
        return whole.split(*widths, groups=config.linear_num_key_heads)

    def projections(name: str) -> list[Projection]:
        keys, values, heads = config.key_width, config.value_width, config.linear_num_value_heads
        qkvz = ungrouped(f"{name}.in_proj_qkvz", keys, keys, values, values)
        return [*qkvz, *ungrouped(f"{name}.in_proj_ba", heads, heads)]

    return decoder(config, builder, projections)
