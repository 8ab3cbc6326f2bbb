"""DeepSeek V3 and R1, Kimi K2 to K2.7: latent attention, and routed experts beside shared ones.

Kimi K2 has only another `model_type`. From K2.5 on it lies beside a vision tower, which is not run.
"""

from tailrace.worker.models.config.model import NotNative
from tailrace.worker.models.layers.builder import Builder
from tailrace.worker.models.layers.decoder import FeedForward, TransformerDecoder
from tailrace.worker.models.layers.latent_attention import LatentAttention, LatentConfig
from tailrace.worker.models.layers.moe import deepseek_feed_forward
from tailrace.worker.utils.files import Count


class DeepseekV3Config(LatentConfig, frozen=True, kw_only=True):
    """The config of DeepSeek V3."""

    max_position_embeddings: Count = 4096


class KimiK25Config(DeepseekV3Config, frozen=True, kw_only=True):
    """The `text_config` of Kimi K2.5 and later."""

    model_type: str = "deepseek_v3"  # That of `text_config`.

    def check(self) -> None:
        if self.model_type not in ("deepseek_v3", "kimi_k2"):
            raise NotNative(
                f"Language model {self.model_type!r} is not supported; use a model built on kimi_k2"
            )
        super().check()


def build(config: LatentConfig, builder: Builder) -> TransformerDecoder:
    def layer(name: str, index: int) -> tuple[LatentAttention, FeedForward]:
        attention = LatentAttention(builder, name, index)
        return attention, deepseek_feed_forward(config, builder, f"{name}.mlp", index)

    return TransformerDecoder(builder, layer)
