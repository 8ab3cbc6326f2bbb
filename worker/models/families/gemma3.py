"""Gemma 3: four norms in a layer, and a window in most layers, which have a RoPE of their own."""

from dataclasses import replace
from typing import Any, ClassVar

from tailrace.kernels.interface.state import PagedKV
from tailrace.worker.models.config.model import (
    FULL,
    SLIDING,
    ModelConfig,
    invalid,
    one_rope_spelling,
)
from tailrace.worker.models.config.rope import Rope
from tailrace.worker.models.layers.builder import Builder
from tailrace.worker.models.layers.decoder import MLP, Attention
from tailrace.worker.models.layers.sandwich import SandwichDecoder, SandwichParts
from tailrace.worker.utils.files import Count, Positive


class GemmaConfig(ModelConfig, frozen=True, kw_only=True):
    """What Gemma 3 and 4 share. A nested config is saved without the fields that are defaults."""

    activations: ClassVar[tuple[str, ...]] = ("gelu_pytorch_tanh",)
    overflows_float16: ClassVar[bool] = True
    fixed_fields: ClassVar[dict[str, tuple[Any, ...]]] = {
        name: allowed
        for name, allowed in ModelConfig.fixed_fields.items()
        if name != "final_logit_softcapping"
    }

    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    eos_token_id: int | list[int] | None = 1
    hidden_activation: str = "gelu_pytorch_tanh"
    attention_bias: bool = False
    final_logit_softcapping: Positive | None = None
    sliding_window_pattern: Count = 6

    @property
    def activation(self) -> str:
        return self.hidden_activation

    @property
    def rope(self) -> Rope:
        return self._rope_of(FULL)

    def layer_rope(self, index: int) -> Rope:
        return self._rope_of(self.layer_type(index))

    def default_rope(self, kind: str) -> dict[str, Any]:
        raise NotImplementedError

    def default_layer_type(self, index: int) -> str:
        return SLIDING if (index + 1) % self.sliding_window_pattern else FULL

    def _rope_of(self, kind: str) -> Rope:
        """What is given for no type of layer, as `rope_scaling` is, is for full attention."""
        given, default = self.rope_parameters, self.default_rope(kind)
        if not isinstance(own := given.get(kind) or default, dict):
            raise invalid(f"rope_parameters.{kind} must be an object")
        own = one_rope_spelling({"rope_parameters": own})["rope_parameters"]
        if kind == FULL:
            own |= {name: x for name, x in given.items() if name not in (FULL, SLIDING)}
        return self.parse_rope({"rope_theta": default["rope_theta"]} | own)


class Gemma3Config(GemmaConfig, frozen=True, kw_only=True):
    """The config of Gemma 3, or its `text_config`."""

    centered_norms: ClassVar[bool] = True
    fixed_fields: ClassVar[dict[str, tuple[Any, ...]]] = {
        name: allowed
        for name, allowed in GemmaConfig.fixed_fields.items()
        if name != "query_pre_attn_scalar"
    } | {"use_bidirectional_attention": (False,)}

    vocab_size: Count = 262208
    num_hidden_layers: Count = 26
    sliding_window: int | None = 4096
    query_pre_attn_scalar: Positive = 256.0
    rope_local_base_freq: Positive = 1e4

    def default_rope(self, kind: str) -> dict[str, Any]:
        return {"rope_theta": 1e6 if kind == FULL else self.rope_local_base_freq}

    def attention(self, index: int) -> PagedKV:
        scale = self.query_pre_attn_scalar**-0.5
        return replace(super().attention(index), scale=scale, bidirectional=True)


def build(config: Gemma3Config, builder: Builder) -> SandwichDecoder:
    def layer(name: str, index: int) -> SandwichParts:
        attention = Attention(builder, name, index, bias=config.attention_bias, head_norms=True)
        mlp, all_reduce = MLP(builder, f"{name}.mlp", gelu=True), builder.all_reduce
        return SandwichParts(
            lambda x, inputs, caches, _: attention(x, inputs, [caches[index]]),
            lambda x, _: all_reduce(mlp(x)),
        )

    return SandwichDecoder(builder, layer, config.final_logit_softcapping)
