"""Gemma 4: Gemma 3, with wider heads in full attention, and a norm on the values.

The small sizes share keys and values between layers, and have embeddings for each layer. The large
ones use keys as values, and one has experts beside each MLP. Its audio tower is left out.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta
from torch import Tensor

from tailrace.kernels.interface.experts import ExpertShape, Router
from tailrace.kernels.interface.state import PagedKV, State
from tailrace.worker.models.config.model import (
    FULL,
    REMEDY,
    SOURCE,
    NotNative,
    invalid,
    language_fields,
)
from tailrace.worker.models.config.rope import ROPE_TYPES, ProportionalRope, Rope
from tailrace.worker.models.families.gemma3 import GemmaConfig
from tailrace.worker.models.layers.builder import Builder, Projection, RMSNorm
from tailrace.worker.models.layers.decoder import MLP
from tailrace.worker.models.layers.moe import MoE
from tailrace.worker.models.layers.sandwich import (
    PerLayerEmbeddings,
    SandwichDecoder,
    SandwichParts,
)
from tailrace.worker.models.layers.shared_attention import SharedAttention
from tailrace.worker.utils.files import Count, convert

Natural = Annotated[int, Meta(ge=0)]
_PerLayer = dict[Annotated[str, Meta(pattern="^[0-9]{1,9}$")], dict[str, Any]]  # As in "05".

_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
_GLOBAL_FIELDS = {
    "head_dim": "global_head_dim",
    "num_key_value_heads": "num_global_key_value_heads",
}


class Gemma4Config(GemmaConfig, frozen=True, kw_only=True):
    """The config of Gemma 4, or its `text_config`."""

    rope_types: ClassVar[dict[str, type[Rope]]] = ROPE_TYPES | {"proportional": ProportionalRope}
    kv_head_fields: ClassVar[tuple[str, ...]] = ("num_global_key_value_heads",)
    fixed_fields: ClassVar[dict[str, tuple[Any, ...]]] = {
        name: allowed
        for name, allowed in GemmaConfig.fixed_fields.items()
        if name != "per_layer_config"
    } | {"use_bidirectional_attention": ("vision",)}

    vocab_size: Count = 262144
    num_hidden_layers: Count = 30
    sliding_window: int | None = 512
    pad_token_id: Natural | None = 0
    use_bidirectional_attention: Literal["vision"] | None = None
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Natural = 0
    use_double_wide_mlp: bool = False  # In the layers that share.
    vocab_size_per_layer_input: Natural = 262144
    hidden_size_per_layer_input: Natural = 256
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        """transformers now saves the sizes of full attention's heads once for each such layer."""
        fields = language_fields(fields)
        if not fields.get("attention_k_eq_v"):
            fields = fields | {"num_global_key_value_heads": None}
        config = super().parse(fields)
        if (given := fields.get("per_layer_config")) is None:
            return config
        named = convert(given, _PerLayer, f"{SOURCE}'s per_layer_config", REMEDY)
        layers = {int(index): own for index, own in named.items()}
        sizes = layers.get(config.num_hidden_layers - 1, {})
        if sizes.keys() - _GLOBAL_FIELDS.keys() or any(
            layers.get(index, {}) != (sizes if config.layer_type(index) == FULL else {})
            for index in range(config.num_hidden_layers)
        ):
            raise NotNative(
                "This per_layer_config is not supported; use a model in which it only sizes the "
                "heads of full attention"
            )
        sizes = {"head_dim": config.head_width, "num_key_value_heads": None} | sizes
        return super().parse(fields | {_GLOBAL_FIELDS[name]: x for name, x in sizes.items()})

    @property
    def routed_experts(self) -> int:
        return (self.num_experts or 0) if self.enable_moe_block else 0

    def default_rope(self, kind: str) -> dict[str, Any]:
        return _FULL_ROPE if kind == FULL else {"rope_theta": 1e4}

    def layer_type(self, index: int) -> str:
        return FULL if index == self.num_hidden_layers - 1 else super().layer_type(index)

    def attention(self, index: int) -> PagedKV:
        shape = replace(super().attention(index), scale=1.0)
        if self.layer_type(index) != FULL:
            return replace(shape, bidirectional=self.use_bidirectional_attention == "vision")
        kv_heads = self.num_global_key_value_heads or shape.kv_heads
        return replace(shape, kv_heads=kv_heads, head_dim=self.global_head_dim)

    def kv_source(self, index: int) -> int:
        """The layer whose keys and values it uses: the last of its type that has any, up to it."""
        owners = range(min(index + 1, self.num_hidden_layers - self.num_kv_shared_layers))
        if alike := [i for i in owners if self.layer_type(i) == self.layer_type(index)]:
            return alike[-1]
        raise invalid(f"num_kv_shared_layers leaves layer {index} no keys and values to use")

    def layer_state(self, index: int) -> tuple[State, ...]:
        return super().layer_state(index) if self.kv_source(index) == index else ()

    def check(self) -> None:
        super().check()
        for index in range(self.num_hidden_layers):
            self.kv_source(index)
        sizes = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        if self.enable_moe_block and None in sizes:
            raise invalid("experts need num_experts, top_k_experts and moe_intermediate_size")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise invalid("vocab_size_per_layer_input must be at least vocab_size")


class UnifiedConfig(Gemma4Config, frozen=True, kw_only=True):
    """The config of the Gemma 4 that has no towers, whose language model reads patches itself."""

    max_position_embeddings: Count = 262144
    sliding_window: int | None = 1024
    use_bidirectional_attention: Literal["vision"] | None = "vision"
    hidden_size_per_layer_input: Natural = 0


def build(config: Gemma4Config, builder: Builder) -> SandwichDecoder:
    sources = [config.kv_source(index) for index in range(config.num_hidden_layers)]

    def layer(name: str, index: int) -> SandwichParts:
        attention = SharedAttention(
            builder,
            index,
            sources[index],
            lends=index in sources[index + 1 :],
            bias=config.attention_bias,
            keys_as_values=config.attention_k_eq_v and config.layer_type(index) == FULL,
        )
        is_wide = config.use_double_wide_mlp and sources[index] != index
        mlp = MLP(builder, f"{name}.mlp", (1 + is_wide) * config.intermediate_size, gelu=True)
        scale = builder.constant(f"{name}.layer_scalar", 1)[0]
        if config.enable_moe_block:
            return SandwichParts(attention, _beside_experts(config, builder, name, mlp), scale)
        all_reduce = builder.all_reduce
        return SandwichParts(attention, lambda x, _: all_reduce(mlp(x)), scale)

    per_layer = None
    if width := config.hidden_size_per_layer_input:
        tokens = config.vocab_size_per_layer_input
        per_layer = PerLayerEmbeddings(builder, width, tokens, config.pad_token_id or 0)
    return SandwichDecoder(builder, layer, config.final_logit_softcapping, per_layer)


def _beside_experts(
    config: Gemma4Config, builder: Builder, name: str, mlp: MLP
) -> Callable[[Tensor, Tensor], Tensor]:
    """The MLP, the router and the experts each have their own norm of the residual."""
    assert config.top_k_experts
    assert config.moe_intermediate_size
    backend, all_reduce = builder.backend, builder.all_reduce
    hidden, count = config.hidden_size, config.routed_experts
    scales = builder.constant(f"{name}.router.per_expert_scale", count)
    router = Router(count, config.top_k_experts, normalize=True, scales=scales)
    moe = MoE(builder, name, ExpertShape(hidden, config.moe_intermediate_size, gelu=True), router)
    logits = builder.linear(Projection(f"{name}.router.proj", count, hidden), exact=True)
    gains = builder.constant(f"{name}.router.scale", hidden) * hidden**-0.5
    before_router = RMSNorm(backend, gains, config.rms_norm_eps)
    after_mlp, before_experts, after_experts = (
        builder.norm(f"{name}.{side}_feedforward_layernorm_{branch}", hidden)
        for side, branch in (("post", 1), ("pre", 2), ("post", 2))
    )

    def feed_forward(x: Tensor, residual: Tensor) -> Tensor:
        mixed = moe(before_experts(residual), logits(before_router(residual)))
        return backend.add(after_mlp(all_reduce(mlp(x))), after_experts(all_reduce(mixed)))

    return feed_forward
