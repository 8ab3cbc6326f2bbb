"""Granite 4.0-H: Mamba-2 or attention without RoPE, then an MLP, with or without experts."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from tailrace.kernels.interface.backend import Forward
from tailrace.kernels.interface.experts import ExpertShape, Router
from tailrace.kernels.interface.state import PagedKV, State
from tailrace.worker.models.config.model import FULL, ModelConfig, NotNative, invalid
from tailrace.worker.models.config.parallel import inner_share
from tailrace.worker.models.layers.builder import Builder, Projection
from tailrace.worker.models.layers.decoder import Attention, FeedForward, Mixer
from tailrace.worker.models.layers.delta_net import LINEAR
from tailrace.worker.models.layers.headless import HeadlessBuilder
from tailrace.worker.models.layers.mamba import Mamba, MambaShape, Taps, TimeStepLimit, layer_kind
from tailrace.worker.models.layers.moe import MoE
from tailrace.worker.models.layers.stack import Block, BlockStack
from tailrace.worker.utils.files import Count, Positive

_FACTORS = ("attention_multiplier", "embedding_multiplier", "logits_scaling", "residual_multiplier")


class GraniteHybridConfig(ModelConfig, frozen=True, kw_only=True):
    """The config of Granite 4.0-H."""

    known_layer_types: ClassVar[tuple[str, ...]] = (FULL, LINEAR)
    split_fields: ClassVar[tuple[str, ...]] = ("num_attention_heads", "mamba_n_heads")
    kv_head_fields: ClassVar[tuple[str, ...]] = ("mamba_n_groups",)
    aliases: ClassVar[dict[str, str]] = {"layers_block_type": "layer_types"}
    fixed_fields: ClassVar[dict[str, tuple[Any, ...]]] = {
        name: values for name, values in ModelConfig.fixed_fields.items() if name not in _FACTORS
    }

    max_position_embeddings: Count = 2048
    attention_bias: bool = False
    position_embedding_type: str | None = None
    attention_multiplier: Positive = 1.0
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0
    shared_intermediate_size: Count = 1024
    num_local_experts: int = 8
    num_experts_per_tok: int = 2
    mamba_n_heads: Count = 128
    mamba_d_head: Count | Literal["auto"] = "auto"
    mamba_expand: Count = 2
    mamba_n_groups: Count = 1
    mamba_d_state: Count = 256
    mamba_d_conv: Taps = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: TimeStepLimit = None

    @property
    def mamba(self) -> MambaShape:
        heads, width = self.mamba_n_heads, self.mamba_d_head
        if width == "auto":
            width = self.mamba_expand * self.hidden_size // heads
        sizes = heads, width, self.mamba_n_groups, self.mamba_d_state
        return MambaShape(*sizes, self.mamba_d_conv, self.mamba_conv_bias, self.mamba_proj_bias)

    @property
    def routed_experts(self) -> int:
        return self.num_local_experts

    def layer_type(self, index: int) -> str:
        return layer_kind(self.layer_types[index]) if self.layer_types else LINEAR

    def layer_state(self, index: int) -> tuple[State, ...]:
        return self.mamba.state if self.layer_type(index) == LINEAR else super().layer_state(index)

    def attention(self, index: int) -> PagedKV:
        return replace(super().attention(index), scale=self.attention_multiplier)

    def check(self) -> None:
        if self.position_embedding_type == "rope":
            raise NotNative("RoPE is not supported in this family; use a model with Mamba-2")
        super().check()
        self.mamba.check(self.hidden_act, self.time_step_limit)
        if self.num_local_experts > 0 and self.num_experts_per_tok < 1:
            raise invalid(f"num_experts_per_tok ({self.num_experts_per_tok}) must be positive")


def build(config: GraniteHybridConfig, builder: Builder) -> Forward:
    scale, share = builder.backend.scale, config.residual_multiplier

    def layer(name: str, index: int) -> list[Block]:
        if config.layer_type(index) == LINEAR:
            mix: Mixer = Mamba(builder, f"{name}.mamba", config.mamba)
        else:
            mix = Attention(builder, name, index, bias=config.attention_bias, rope=False)
        mlp = _feed_forward(config, builder, name)
        return [
            Block(f"{name}.input_layernorm", lambda *operands: scale(mix(*operands), share)),
            Block.of_feed_forward(
                f"{name}.post_attention_layernorm", lambda x: scale(mlp(x), share)
            ),
        ]

    stack = BlockStack(builder, layer, config.embedding_multiplier)
    if isinstance(builder, HeadlessBuilder):
        return stack
    return lambda inputs, caches: scale(stack(inputs, caches), 1 / config.logits_scaling)


def _feed_forward(config: GraniteHybridConfig, builder: Builder, layer: str) -> FeedForward:
    hidden, inner = config.hidden_size, config.shared_intermediate_size
    own, name = inner_share(builder.ranks, inner), f"{layer}.shared_mlp"
    halves = Projection(f"{name}.input_linear", 2 * inner, hidden).split(inner, inner, groups=1)
    up = builder.gated_linear(*(half.take(own) for half in halves))
    down = builder.linear(Projection(f"{name}.output_linear", hidden, inner, columns=own))
    if config.num_local_experts < 1:
        return lambda x: down(up(x))
    name = f"{layer}.block_sparse_moe"
    router = Router(config.num_local_experts, config.num_experts_per_tok, normalize=True)
    routed = MoE(builder, name, ExpertShape(hidden, config.intermediate_size), router)
    gate = builder.linear(Projection(f"{name}.router", router.experts, hidden), exact=True)
    backend = builder.backend
    return lambda x: backend.add(routed(x, gate(x)), down(up(x)))
