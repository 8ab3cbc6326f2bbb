"""gpt-oss: attention sinks, a window in every other layer, and experts with clamped gates."""

from typing import Any, ClassVar

from tailrace.kernels.interface.experts import Clamped, ExpertShape, Router
from tailrace.worker.models.config.model import FULL, SLIDING, ModelConfig
from tailrace.worker.models.config.rope import Rope
from tailrace.worker.models.layers.builder import Builder, Projection
from tailrace.worker.models.layers.decoder import Attention, FeedForward, TransformerDecoder
from tailrace.worker.models.layers.moe import MoE
from tailrace.worker.utils.files import Count, Positive

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOssConfig(ModelConfig, frozen=True, kw_only=True):
    """The config of gpt-oss."""

    rope_defaults: ClassVar[dict[str, Any]] = {"rope_theta": 150000.0}
    sinks: ClassVar[bool] = True
    aliases: ClassVar[dict[str, str]] = {
        "num_experts": "num_local_experts",
        "experts_per_token": "num_experts_per_tok",
    }

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    sliding_window: int | None = 128
    attention_bias: bool = True
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_limit: Positive = 7.0
    swiglu_alpha: Positive = 1.702

    @property
    def rope(self) -> Rope:
        given = self.rope_parameters
        return self.parse_rope(given if "rope_type" in given else _YARN | given)

    def default_layer_type(self, index: int) -> str:
        return FULL if index % 2 else SLIDING

    @property
    def routed_experts(self) -> int:
        return self.num_local_experts


def build(config: GptOssConfig, builder: Builder) -> TransformerDecoder:
    hidden, bias = config.hidden_size, config.attention_bias
    clamped = Clamped(config.swiglu_limit, config.swiglu_alpha)
    shape = ExpertShape(hidden, config.intermediate_size, bias=True, clamped=clamped)
    router = Router(config.num_local_experts, config.num_experts_per_tok, normalize=True)

    def layer(name: str, index: int) -> tuple[Attention, FeedForward]:
        attention = Attention(builder, name, index, bias=bias)
        mix = MoE(builder, f"{name}.mlp", shape, router)
        gate = Projection(f"{name}.mlp.router", router.experts, hidden, bias=True)
        logits = builder.linear(gate, exact=True)
        return attention, lambda x: mix(x, logits(x))

    return TransformerDecoder(builder, layer)
