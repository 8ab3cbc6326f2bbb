"""Qwen2, Qwen2.5 and MiMo-7B: Llama, with a bias on queries, keys and values."""

from tailrace.worker.models.config.model import FULL, SLIDING, ModelConfig
from tailrace.worker.models.layers.builder import Builder
from tailrace.worker.models.layers.decoder import MLP, Attention, TransformerDecoder


class Qwen2Config(ModelConfig, frozen=True, kw_only=True):
    """The config of Qwen2 and Qwen2.5."""

    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28

    def default_layer_type(self, index: int) -> str:
        return FULL if index < self.max_window_layers else SLIDING

    def layer_window(self, index: int) -> int | None:
        return super().layer_window(index) if self.use_sliding_window else None


def build(config: Qwen2Config, builder: Builder) -> TransformerDecoder:
    def layer(name: str, index: int) -> tuple[Attention, MLP]:
        attention = Attention(builder, name, index, qkv_bias=True)
        return attention, MLP(builder, f"{name}.mlp")

    return TransformerDecoder(builder, layer)
