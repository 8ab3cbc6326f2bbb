"""ZAYA: convolutional attention, routers that build on the layer before, and scaled residuals."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from torch import Tensor

from tailrace.kernels.interface.backend import Linear, ModelInputs
from tailrace.kernels.interface.experts import ExpertShape, Router
from tailrace.kernels.interface.state import Cache, State
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.config.model import (
    ModelConfig,
    NotNative,
    invalid,
    one_rope_spelling,
    unsupported_field,
)
from tailrace.worker.models.config.rope import Rope
from tailrace.worker.models.layers.builder import Builder, Projection
from tailrace.worker.models.layers.convolved_attention import ConvolvedAttention, convolved_state
from tailrace.worker.models.layers.decoder import cache_slices
from tailrace.worker.models.layers.moe import MoE
from tailrace.worker.utils.files import Count, Positive

_THETAS = {"hybrid": 5e6, "hybrid_sliding": 1e4}


class ZayaConfig(ModelConfig, frozen=True, kw_only=True):
    """The config of ZAYA."""

    known_layer_types: ClassVar[tuple[str, ...]] = tuple(_THETAS)
    rope_defaults: ClassVar[dict[str, Any]] = {"partial_rotary_factor": 1.0}

    intermediate_size: Count = 1  # No layer is dense.
    num_key_value_heads: Count | None = 2
    head_dim: Count | None = 128
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    lm_head_bias: bool = False
    cca_time0: Count = 2
    cca_time1: Count = 2
    num_experts: Count = 16
    num_experts_per_tok: Count = 1
    moe_intermediate_size: Count = 2048
    router_hidden_size: Count = 256

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        if "moe_router_topk" in fields and "moe_intermediate_size" not in fields:
            raise SetupError(
                "This ZAYA checkpoint is in Zyphra's first layout, which counts attention and "
                "experts as separate layers; use a release in the layout of transformers 5"
            )
        return super().parse(fields)

    @property
    def rope(self) -> Rope:
        return self.layer_rope(0)

    def layer_rope(self, index: int) -> Rope:
        kind = self.layer_type(index)
        default = {"rope_theta": _THETAS[kind], "partial_rotary_factor": 0.5}
        parameters = self.rope_parameters.get(kind, default)
        if not isinstance(parameters, dict):
            raise invalid(f"rope_parameters.{kind} must be an object")
        shared = {k: v for k, v in self.rope_parameters.items() if k not in _THETAS}
        if (scaling := shared.get("rope_type")) not in (None, "default"):
            raise unsupported_field("rope_type", scaling, f"give it under rope_parameters.{kind}")
        own = one_rope_spelling({"rope_parameters": parameters})["rope_parameters"]
        return self.parse_rope(shared | own if kind in self.rope_parameters else own | shared)

    def default_layer_type(self, index: int) -> str:
        return "hybrid"

    def layer_state(self, index: int) -> tuple[State, ...]:
        return convolved_state(self.attention(index), (self.cca_time0, self.cca_time1))

    def check(self) -> None:
        super().check()
        if self.lm_head_bias:
            raise NotNative("lm_head_bias is not supported; use a model without it")

    @property
    def routed_experts(self) -> int:
        return self.num_experts


class _ScaleAndShift:
    """`(x + bias) * scale`, in float32."""

    def __init__(self, builder: Builder, name: str) -> None:
        hidden = builder.config.hidden_size
        self._backend = builder.backend
        self._scale = builder.constant(f"{name}_scale", hidden)
        self._shift = builder.constant(f"{name}_bias", hidden) * self._scale

    def __call__(self, x: Tensor) -> Tensor:
        return self._backend.affine(x, self._scale, self._shift)


class _Sum:
    def __init__(self, builder: Builder, name: str) -> None:
        self._backend = builder.backend
        self._new = _ScaleAndShift(builder, f"{name}.hidden_states")
        self._old = _ScaleAndShift(builder, f"{name}.residual")

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._backend.add(self._new(x), self._old(residual))


class _ZayaMoE:
    """The router has one more logit than there are experts, for skipping the layer."""

    def __init__(self, config: ZayaConfig, builder: Builder, name: str, index: int) -> None:
        hidden, width, count = config.hidden_size, config.router_hidden_size, config.num_experts
        gate, mlp = f"{name}.gate", f"{name}.gate.router_mlp"

        def exact(name: str, outputs: int, inputs: int, bias: bool = True) -> Linear:
            return builder.linear(Projection(name, outputs, inputs, bias=bias), exact=True)

        self._backend = builder.backend
        self._down = exact(f"{gate}.down_proj", width, hidden)
        self._carry = builder.constant(f"{gate}.router_states_scale", width) if index else None
        self._norm = builder.norm(f"{mlp}.norm", width)
        self._hidden = [exact(f"{mlp}.fc{n}", width, width) for n in (1, 2)]
        self._logits = exact(f"{mlp}.out_proj", count + 1, width, bias=False)
        balance = builder.constant(f"{gate}.balancing_biases", count + 1)
        balance[-1] = -1  # As transformers sets it on loading, whatever was stored.
        router = Router(count, config.num_experts_per_tok, normalize=False, bias=balance)
        shape = ExpertShape(hidden, config.moe_intermediate_size)
        self._mix = MoE(builder, name, shape, router)

    def __call__(self, x: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
        """Also takes the router's state from the layer before, and returns this one's."""
        backend, state = self._backend, self._down(x)
        if self._carry is not None:
            state = backend.add(state, backend.affine(before, self._carry))
        y = self._norm(state)
        for linear in self._hidden:
            y = backend.activate(linear(y), "gelu")
        return self._mix(x, self._logits(y)), state


class _ZayaLayer:
    def __init__(self, config: ZayaConfig, builder: Builder, index: int) -> None:
        name, hidden = f"model.layers.{index}", config.hidden_size
        self.first_norm = builder.norm(f"{name}.input_layernorm", hidden)
        self.attention = ConvolvedAttention(
            builder,
            f"{name}.self_attn",
            config.attention(index),
            config.layer_rope(index),
            taps=(config.cca_time0, config.cca_time1),
            bias=config.attention_bias,
        )
        self.first_sum = _Sum(builder, f"{name}.post_attention_residual_scale")
        self.second_norm = builder.norm(f"{name}.post_attention_layernorm", hidden)
        self.experts = _ZayaMoE(config, builder, f"{name}.mlp", index)
        self.second_sum = _Sum(builder, f"{name}.post_mlp_residual_scale")


class Zaya:
    """ZAYA's forward pass, whose residuals and routers do not fit `TransformerDecoder`."""

    def __init__(self, config: ZayaConfig, builder: Builder) -> None:
        self._select = builder.row_selector()
        self._all_reduce = builder.all_reduce
        self._embedding, self._head = builder.vocabularies()
        self._scale = _ScaleAndShift(builder, "model.input_hidden_states")
        self._layers = [
            _ZayaLayer(config, builder, index) for index in range(config.num_hidden_layers)
        ]
        self._cache_slices = cache_slices(config)
        self._norm = builder.norm("model.norm", config.hidden_size)

    def __call__(self, inputs: ModelInputs, caches: Sequence[Cache]) -> Tensor:
        residual = self._scale(self._embedding.embed(inputs.tokens))
        routed = residual  # The first router does not read it.
        for layer, own in zip(self._layers, self._cache_slices, strict=True):
            x = layer.attention(layer.first_norm(residual), inputs, caches[own])
            residual = layer.first_sum(self._all_reduce(x), residual)
            x, routed = layer.experts(layer.second_norm(residual), routed)
            residual = layer.second_sum(self._all_reduce(x), residual)
        return self._head.logits(self._norm(self._select(residual, inputs)))
