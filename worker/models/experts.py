"""A layer in which each token goes through a few of many experts."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace

from torch import Tensor

from tailrace.kernels.experts import ExpertShape, Router
from tailrace.worker.models.builder import Builder
from tailrace.worker.models.config import invalid
from tailrace.worker.models.projection import Projection


class MoE:
    """Takes tokens, and the logits that a family's own router gave them."""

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
        routing = self._backend.route(logits, self._router)
        return self._backend.mix_experts(self._experts(x, routing.experts), routing)


def mixture(
    builder: Builder, name: str, *, experts: int, top_k: int, inner: int, normalize: bool
) -> Callable[[Tensor], Tensor]:
    """The usual kind, whose router is one matrix named `gate`."""
    hidden = builder.config.hidden_size
    mix = MoE(builder, name, ExpertShape(hidden, inner), Router(experts, top_k, normalize))
    gate = builder.linear(Projection(f"{name}.gate", experts, hidden), exact=True)
    return lambda x: mix(x, gate(x))


def is_sparse(index: int, step: int, dense_layers: Container[int] | None) -> bool:
    """Qwen's rule for which layers have experts: every `step`th, except those listed."""
    return (index + 1) % step == 0 and index not in (dense_layers or ())
