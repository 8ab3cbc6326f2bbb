"""Qwen3-VL, dense or with experts: Qwen3, whose first layers each add more of an image."""

from typing import Any, ClassVar, Self

from msgspec import Struct
from msgspec.structs import replace

from tailrace.kernels.interface.experts import Router
from tailrace.worker.models.config.axes import interleaved_axes
from tailrace.worker.models.config.model import REMEDY, SOURCE, ModelConfig, NotNative
from tailrace.worker.models.families.qwen3_moe import is_sparse
from tailrace.worker.models.layers.builder import Builder
from tailrace.worker.models.layers.decoder import MLP, Attention, FeedForward, TransformerDecoder
from tailrace.worker.models.layers.moe import routed_moe
from tailrace.worker.utils.files import Count, convert


class _Tower(Struct, frozen=True):
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


class Qwen3VLConfig(ModelConfig, frozen=True, kw_only=True):
    """The `text_config` of dense Qwen3-VL."""

    rope_defaults: ClassVar[dict[str, Any]] = {"rope_theta": 5e5}
    rope_extras: ClassVar[dict[str, tuple[Any, ...] | None]] = ModelConfig.rope_extras | {
        "mrope_interleaved": (True,)
    }

    num_key_value_heads: Count | None = 32
    head_dim: Count | None = 128
    max_position_embeddings: Count = 128000
    attention_bias: bool = False
    image_layers: int = 0  # From `vision_config`: how many layers add features of an image.

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        config = super().parse(fields)
        tower = convert(fields.get("vision_config") or {}, _Tower, SOURCE, REMEDY)
        if (count := len(tower.deepstack_visual_indexes)) >= config.num_hidden_layers:
            raise NotNative(
                "Adding an image's features in the last layer is not supported; use a model with "
                "more layers than deepstack_visual_indexes"
            )
        return replace(config, image_layers=count)

    @property
    def axes(self) -> list[int]:
        return interleaved_axes(self, (24, 20, 20))

    def check(self) -> None:
        super().check()
        _ = self.axes


class Qwen3VLMoeConfig(Qwen3VLConfig, frozen=True, kw_only=True):
    """The `text_config` of Qwen3-VL with experts."""

    fixed_fields: ClassVar[dict[str, tuple[Any, ...]]] = ModelConfig.fixed_fields | {
        "norm_topk_prob": (True,)
    }

    num_key_value_heads: Count | None = 16
    head_dim: Count | None = None
    num_experts: Count = 60
    num_local_experts: Count | None = None  # The name under which transformers 5 saves it.
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1408
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    @property
    def routed_experts(self) -> int:
        return self.num_local_experts or self.num_experts


def build(config: Qwen3VLConfig, builder: Builder) -> TransformerDecoder:
    def feed_forward(name: str, index: int) -> FeedForward:
        if isinstance(config, Qwen3VLMoeConfig) and is_sparse(
            index, config.decoder_sparse_step, config.mlp_only_layers
        ):
            router = Router(config.routed_experts, config.num_experts_per_tok, normalize=True)
            return routed_moe(builder, name, config.moe_intermediate_size, router)
        return MLP(builder, name)

    def layer(name: str, index: int) -> tuple[Attention, FeedForward]:
        bias = config.attention_bias
        attention = Attention(builder, name, index, bias=bias, head_norms=True, axes=config.axes)
        return attention, feed_forward(f"{name}.mlp", index)

    return TransformerDecoder(builder, layer, image_layers=config.image_layers)
