"""Mistral: Llama, whose layers may see only a window of the latest tokens."""

from tailrace.worker.models.config.model import SLIDING, ModelConfig
from tailrace.worker.models.layers.builder import Builder
from tailrace.worker.models.layers.decoder import MLP, Attention, TransformerDecoder
from tailrace.worker.utils.files import Count


class MistralConfig(ModelConfig, frozen=True, kw_only=True):
    """The config of Mistral."""

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: int | None = 4096

    def default_layer_type(self, index: int) -> str:
        return SLIDING


def build(config: MistralConfig, builder: Builder) -> TransformerDecoder:
    def layer(name: str, index: int) -> tuple[Attention, MLP]:
        return Attention(builder, name, index), MLP(builder, f"{name}.mlp")

    return TransformerDecoder(builder, layer)
