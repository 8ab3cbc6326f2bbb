"""DeepSeek V4: compressed attention, hyper-connections, and first layers that route by token id."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from tailrace.kernels.interface.experts import Clamped, ExpertShape, Router
from tailrace.worker.models.config.model import invalid
from tailrace.worker.models.layers.builder import Builder
from tailrace.worker.models.layers.compressed_attention import CompressedAttention, CompressedConfig
from tailrace.worker.models.layers.decoder import MLP
from tailrace.worker.models.layers.hyper import HyperDecoder, Streams
from tailrace.worker.models.layers.moe import DeepseekMoeConfig, MoE
from tailrace.worker.utils.files import Count, Positive

_PRO_EXPERTS, _PRO_SCALING = 384, 2.5


class DeepseekV4Config(CompressedConfig, frozen=True, kw_only=True):
    """The config of DeepSeek V4."""

    aliases: ClassVar[dict[str, str]] = DeepseekMoeConfig.aliases
    fixed_fields: ClassVar[dict[str, tuple[Any, ...]]] = DeepseekMoeConfig.fixed_fields | {
        "mlp_bias": (False,),
        "n_shared_experts": (1,),
        "norm_topk_prob": (True,),
        "scoring_func": ("sqrtsoftplus",),
    }

    intermediate_size: Count = 2048  # No layer is dense.
    max_position_embeddings: Count = 2**20
    n_routed_experts: Count = 256
    num_experts_per_tok: Count = 6
    moe_intermediate_size: Count = 2048
    routed_scaling_factor: Positive = 1.5
    swiglu_limit: Positive = 10.0
    num_hash_layers: int = 3
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    hc_mult: Count = 4
    hc_eps: Positive = 1e-6
    hc_sinkhorn_iters: Count = 20

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        """sgl-project's configs omit the experts' scaling, though it differs between the sizes."""
        if fields.get("n_routed_experts") == _PRO_EXPERTS:
            fields = {"routed_scaling_factor": _PRO_SCALING} | fields
        return super().parse(fields)

    @property
    def routed_experts(self) -> int:
        return self.n_routed_experts

    def routes_by_token(self, index: int) -> bool:
        kinds = self.mlp_layer_types
        return kinds[index] == "hash_moe" if kinds else index < self.num_hash_layers

    def check(self) -> None:
        super().check()
        if self.mlp_layer_types and len(self.mlp_layer_types) < self.num_hidden_layers:
            raise invalid(f"mlp_layer_types must name all {self.num_hidden_layers} layers")


def _feed_forward(
    config: DeepseekV4Config, builder: Builder, name: str, index: int
) -> Callable[[Tensor, Tensor], Tensor]:
    backend, hidden, inner = builder.backend, config.hidden_size, config.moe_intermediate_size
    count, top_k, limit = config.n_routed_experts, config.num_experts_per_tok, config.swiglu_limit
    table = bias = None
    if config.routes_by_token(index):
        table = builder.indices(f"{name}.gate.tid2eid", config.vocab_size, top_k, below=count)
    else:
        bias = builder.constant(f"{name}.gate.e_score_correction_bias", count)
    scales = torch.full((count,), config.routed_scaling_factor, device=backend.device)
    router = Router(count, top_k, True, bias, scales=scales, scoring="sqrtsoftplus")
    gate = backend.float32_linear(builder.constant(f"{name}.gate.weight", count, hidden))
    shape = ExpertShape(hidden, inner, clamped=Clamped(limit, alpha=1.0, shift=0.0))
    routed = MoE(builder, name, shape, router)
    shared = MLP(builder, f"{name}.shared_experts", inner, limit=limit)

    def feed_forward(x: Tensor, tokens: Tensor) -> Tensor:
        mixed = routed(x, gate(x)) if table is None else routed.by_token(x, gate(x), tokens, table)
        return backend.add(mixed, shared(x))

    return feed_forward


def build(config: DeepseekV4Config, builder: Builder) -> HyperDecoder:
    return HyperDecoder(
        builder,
        Streams(config.hc_mult, config.hc_eps, config.hc_sinkhorn_iters),
        lambda name, index: (
            CompressedAttention(config, builder, name, index),
            _feed_forward(config, builder, f"{name}.mlp", index),
        ),
    )
