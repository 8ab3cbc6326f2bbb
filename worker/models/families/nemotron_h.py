"""Nemotron-H and Nemotron 3: each layer is only Mamba-2, attention without RoPE, or an MLP."""

from typing import Any, ClassVar, Self

from tailrace.kernels.interface.experts import ExpertShape
from tailrace.kernels.interface.state import State
from tailrace.worker.models.config.model import FULL, REMEDY, SOURCE
from tailrace.worker.models.config.parallel import inner_share
from tailrace.worker.models.layers.builder import Builder, Projection
from tailrace.worker.models.layers.decoder import Attention, FeedForward
from tailrace.worker.models.layers.delta_net import LINEAR
from tailrace.worker.models.layers.mamba import Mamba, MambaShape, Taps, TimeStepLimit, layer_kind
from tailrace.worker.models.layers.moe import DeepseekMoeConfig, MoE, deepseek_router
from tailrace.worker.models.layers.stack import Block, BlockStack
from tailrace.worker.utils.files import Count, Positive, convert

DENSE, EXPERTS = "mlp", "moe"
_LETTERS = {"M": LINEAR, "*": FULL, "-": DENSE, "E": EXPERTS}
# As in transformers, these outrank the fields that they stand for.
_SPELLINGS = {
    "layers_block_type": "layer_types",
    "layer_norm_epsilon": "rms_norm_eps",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_n_groups": "n_groups",
}


class NemotronHConfig(DeepseekMoeConfig, frozen=True, kw_only=True):
    """The config of Nemotron-H and Nemotron 3."""

    known_layer_types: ClassVar[tuple[str, ...]] = tuple(_LETTERS.values())
    activations: ClassVar[tuple[str, ...]] = ("relu2",)
    split_fields: ClassVar[tuple[str, ...]] = ("num_attention_heads", "mamba_num_heads")
    kv_head_fields: ClassVar[tuple[str, ...]] = ("n_groups",)
    aliases: ClassVar[dict[str, str]] = _SPELLINGS | DeepseekMoeConfig.aliases

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    max_position_embeddings: Count = 4096
    rms_norm_eps: Positive = 1e-5
    mlp_hidden_act: str = "relu2"
    mlp_bias: bool = False
    mamba_num_heads: Count = 128
    mamba_head_dim: Count = 64
    n_groups: Count = 8
    ssm_state_size: Count = 128
    conv_kernel: Taps = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    mamba_hidden_act: str = "silu"
    time_step_limit: TimeStepLimit = None
    n_routed_experts: Count = 8
    num_experts_per_tok: Count = 2
    moe_intermediate_size: Count = 7688
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Count | None = None  # The width in which the routed experts work.
    n_group: Count | None = 1
    topk_group: Count | None = 1
    routed_scaling_factor: Positive = 1.0

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        given = {name: fields[x] for x, name in _SPELLINGS.items() if fields.get(x) is not None}
        fields = fields | given
        letters = str(fields.get("hybrid_override_pattern") or "ME*-")
        kinds = fields.get("layer_types") or [_LETTERS.get(letter, letter) for letter in letters]
        kinds = [layer_kind(x) for x in convert(kinds, list[str], f"{SOURCE}'s layers", REMEDY)]
        return super().parse(fields | {"layer_types": kinds, "num_hidden_layers": len(kinds)})

    @property
    def activation(self) -> str:
        return self.mlp_hidden_act

    @property
    def mamba(self) -> MambaShape:
        sizes = self.mamba_num_heads, self.mamba_head_dim, self.n_groups, self.ssm_state_size
        return MambaShape(*sizes, self.conv_kernel, self.use_conv_bias, self.use_bias)

    @property
    def routed_experts(self) -> int:
        return self.n_routed_experts if EXPERTS in (self.layer_types or ()) else 0

    def layer_state(self, index: int) -> tuple[State, ...]:
        states = {LINEAR: self.mamba.state, FULL: super().layer_state(index)}
        return states.get(self.layer_type(index), ())

    def check(self) -> None:
        super().check()
        self.mamba.check(self.mamba_hidden_act, self.time_step_limit)


def build(config: NemotronHConfig, builder: Builder) -> BlockStack:
    def block(layer: str, index: int) -> Block:
        kind, name, norm = config.layer_type(index), f"{layer}.mixer", f"{layer}.norm"
        if kind == LINEAR:
            return Block(norm, Mamba(builder, name, config.mamba))
        if kind == FULL:
            return Block(norm, Attention(builder, layer, index, module="mixer", rope=False))
        if kind == DENSE:
            return Block.of_feed_forward(
                norm, _mlp(config, builder, name, config.intermediate_size)
            )
        return Block.of_feed_forward(norm, _experts(config, builder, name))

    return BlockStack(builder, lambda layer, index: [block(layer, index)])


def _mlp(config: NemotronHConfig, builder: Builder, name: str, inner: int) -> FeedForward:
    backend, hidden, bias = builder.backend, config.hidden_size, config.mlp_bias
    own = inner_share(builder.ranks, inner)
    up = builder.linear(Projection(f"{name}.up_proj", inner, hidden, bias=bias).take(own))
    down = builder.linear(Projection(f"{name}.down_proj", hidden, inner, bias=bias, columns=own))
    return lambda x: down(backend.activate(up(x), "relu2"))


def _experts(config: NemotronHConfig, builder: Builder, name: str) -> FeedForward:
    backend, hidden, latent = builder.backend, config.hidden_size, config.moe_latent_size
    router = deepseek_router(config, builder, f"{name}.gate.e_score_correction_bias")
    gate = backend.float32_linear(builder.constant(f"{name}.gate.weight", router.experts, hidden))
    shape = ExpertShape(latent or hidden, config.moe_intermediate_size, gated=False)
    routed = MoE(builder, name, shape, router)
    inner = config.moe_shared_expert_intermediate_size
    shared = _mlp(config, builder, f"{name}.shared_experts", inner)
    if latent is None:
        return lambda x: backend.add(routed(x, gate(x)), shared(x))
    down = Projection(f"{name}.fc1_latent_proj", latent, hidden, bias=config.mlp_bias)
    up = Projection(f"{name}.fc2_latent_proj", hidden, latent, bias=config.mlp_bias)
    # Every rank widens its own part of the sum, so only one may add the bias.
    builder.skip(f"{up.name}.bias")
    narrow, widen = builder.linear(down), builder.linear(up, biased=builder.ranks.rank == 0)
    return lambda x: backend.add(widen(routed(narrow(x), gate(x))), shared(x))
