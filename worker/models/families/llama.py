"""Llama, and the many models that share its layout, such as SmolLM2."""

from tailrace.worker.models.config.model import FULL, ModelConfig
from tailrace.worker.models.layers.builder import Builder
from tailrace.worker.models.layers.decoder import MLP, Attention, TransformerDecoder
from tailrace.worker.utils.files import Count


class LlamaConfig(ModelConfig, frozen=True, kw_only=True):
    """The config of Llama."""

    max_position_embeddings: Count = 2048
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = True  # A Qwen that was converted keeps its own.

    def layer_type(self, index: int) -> str:
        return FULL

    @property
    def max_positions(self) -> int:
        """Past a window, transformers treats a prompt's tokens and generated ones differently."""
        reach, window = super().max_positions, self.sliding_window or 0
        return min(reach, window) if self.use_sliding_window and window > 0 else reach


def build(config: LlamaConfig, builder: Builder) -> TransformerDecoder:
    def layer(name: str, index: int) -> tuple[Attention, MLP]:
        attention = Attention(builder, name, index, bias=config.attention_bias)
        return attention, MLP(builder, f"{name}.mlp", bias=config.mlp_bias)

    return TransformerDecoder(builder, layer)
