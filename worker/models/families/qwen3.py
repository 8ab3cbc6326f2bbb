"""Qwen3: Llama, with a norm on each head of the queries and keys."""

from tailrace.worker.models.families.qwen2 import Qwen2Config
from tailrace.worker.models.layers.builder import Builder
from tailrace.worker.models.layers.decoder import MLP, Attention, TransformerDecoder
from tailrace.worker.utils.files import Count


class Qwen3Config(Qwen2Config, frozen=True, kw_only=True):
    """The config of dense Qwen3."""

    head_dim: Count | None = 128
    attention_bias: bool = False


def build(config: Qwen3Config, builder: Builder) -> TransformerDecoder:
    def layer(name: str, index: int) -> tuple[Attention, MLP]:
        attention = Attention(builder, name, index, bias=config.attention_bias, head_norms=True)
        return attention, MLP(builder, f"{name}.mlp")

    return TransformerDecoder(builder, layer)
