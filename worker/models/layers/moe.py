"""Mixtures of experts: the plain one, and DeepSeek's, which many families have taken up."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from tailrace.kernels.interface.experts import ExpertShape, Router, Routing, Scoring
from tailrace.worker.models.config.model import ModelConfig, invalid
from tailrace.worker.models.layers.builder import Builder, Projection
from tailrace.worker.models.layers.decoder import MLP, FeedForward
from tailrace.worker.utils.files import Count, Positive


class MoE:
    """A mixture of experts. It takes tokens, and the logits that a family's router gave them."""

    def __init__(self, builder: Builder, name: str, shape: ExpertShape, router: Router) -> None:
        if router.top_k > router.experts:
            raise invalid(
                f"num_experts_per_tok ({router.top_k}) exceeds the number of experts "
                f"({router.experts})"
            )
        self._backend = builder.backend
        self._router = router
        if builder.ranks.size > 1:
            self._router = replace(router, held=builder.ranks.share(router.experts))
        self._experts = builder.experts(f"{name}.experts", shape, router.experts)

    def __call__(self, x: Tensor, logits: Tensor) -> Tensor:
        return self._mix(x, self._backend.route(logits, self._router))

    def by_token(self, x: Tensor, logits: Tensor, tokens: Tensor, table: Tensor) -> Tensor:
        """With the experts that `table` lists for each token id. The logits only weigh them."""
        return self._mix(x, self._backend.route_by_token(logits, tokens, table, self._router))

    def _mix(self, x: Tensor, routing: Routing) -> Tensor:
        return self._backend.mix_experts(self._experts(x, routing.experts), routing)


def routed_moe(builder: Builder, name: str, inner: int, router: Router) -> FeedForward:
    """The usual `MoE`, whose logits come from one matrix named `gate`."""
    hidden = builder.config.hidden_size
    moe = MoE(builder, name, ExpertShape(hidden, inner), router)
    gate = builder.linear(Projection(f"{name}.gate", router.experts, hidden), exact=True)
    return lambda x: moe(x, gate(x))


class DeepseekMoeConfig(ModelConfig, frozen=True, kw_only=True):
    """The fields of DeepSeek's mixture of experts, with the defaults of DeepSeek V3."""

    scoring: ClassVar[Scoring] = "sigmoid"  # A family that has another also fixes `scoring_func`.
    fixed_fields: ClassVar[dict[str, tuple[Any, ...]]] = {
        **{x: y for x, y in ModelConfig.fixed_fields.items() if x != "routed_scaling_factor"},
        "moe_layer_freq": (1,),
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
    }
    aliases: ClassVar[dict[str, str]] = {"num_local_experts": "n_routed_experts"}

    n_routed_experts: Count = 256
    n_shared_experts: int | None = 1
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 2048
    first_k_dense_replace: int = 3
    n_group: Count | None = 8
    topk_group: Count | None = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: Positive = 2.5

    @property
    def routed_experts(self) -> int:
        return self.n_routed_experts

    def has_experts(self, index: int) -> bool:
        return index >= self.first_k_dense_replace

    def check(self) -> None:
        super().check()
        groups, kept = self.n_group or 1, self.topk_group or 1
        size, rest = divmod(self.n_routed_experts, groups)
        if groups > 1 and (rest or size < 2):
            raise invalid(
                f"n_group ({groups}) must divide n_routed_experts ({self.n_routed_experts}) into "
                "groups of at least two"
            )
        if kept > groups or kept * size < self.num_experts_per_tok:
            raise invalid(
                f"topk_group ({kept}) must be at most n_group ({groups}), and leave "
                f"num_experts_per_tok ({self.num_experts_per_tok}) experts to pick from"
            )


def deepseek_router(config: DeepseekMoeConfig, builder: Builder, bias: str) -> Router:
    """`bias` names the tensor that corrects the scores."""
    count, factor = config.n_routed_experts, config.routed_scaling_factor
    return Router(
        count,
        config.num_experts_per_tok,
        bool(config.norm_topk_prob),
        bias=builder.constant(bias, count),
        scales=torch.full((count,), factor, dtype=torch.float32, device=builder.backend.device),
        scoring=config.scoring,
        groups=config.n_group or 1,
        top_groups=config.topk_group or 1,
    )


def deepseek_moe(
    config: DeepseekMoeConfig,
    builder: Builder,
    name: str,
    bias: str = "gate.e_score_correction_bias",
) -> FeedForward:
    """Routed experts, and shared ones that take every token."""
    backend, hidden, inner = builder.backend, config.hidden_size, config.moe_intermediate_size
    router = deepseek_router(config, builder, f"{name}.{bias}")
    gate = backend.float32_linear(builder.constant(f"{name}.gate.weight", router.experts, hidden))
    routed = MoE(builder, name, ExpertShape(hidden, inner), router)
    if not config.n_shared_experts:
        return lambda x: routed(x, gate(x))
    shared = MLP(builder, f"{name}.shared_experts", inner * config.n_shared_experts)
    return lambda x: backend.add(routed(x, gate(x)), shared(x))


def deepseek_feed_forward(
    config: DeepseekMoeConfig, builder: Builder, name: str, index: int
) -> FeedForward:
    """That of layer `index`: one of the first, which are dense, or a `deepseek_moe`."""
    return deepseek_moe(config, builder, name) if config.has_experts(index) else MLP(builder, name)
