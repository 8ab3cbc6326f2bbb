"""Finds a transformers model's routed experts, and runs them from matrices that stay packed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface.backend import Linear
from tailrace.kernels.interface.experts import ExpertShape
from tailrace.worker.models.transformers.kernels import ExpertLayer, MixExperts


def expert_layers(model: Any) -> Iterator[tuple[ExpertLayer, Any]]:
    """Each with the module that `use_experts` takes."""
    for name, module in model.named_modules():
        if _scales_inputs(module):
            activate = partial(_gated, module.experts.act_fn)
            yield ExpertLayer(f"{name}.experts", "gate_up_proj", activate, transposed=True), module
        # transformers' own interface for experts sets these.
        elif hasattr(module, "has_gate") and not getattr(module, "has_post_expert_norm", False):
            first = "gate_up_proj" if module.has_gate else "up_proj"
            activate = module._apply_gate if module.has_gate else module.act_fn
            yield ExpertLayer(name, first, activate, module.is_transposed, module.has_bias), module


def use_experts(stack: ExitStack, module: Any, mix: MixExperts) -> None:
    """Until the stack is closed, `mix` does the work of the module's experts."""
    stack.callback(delattr, module, "forward")
    if _scales_inputs(module):
        module.forward = partial(_with_scaled_inputs, module, mix)
    else:  # Models name the three arguments differently.
        module.forward = lambda *args, **kwargs: mix(*args, *kwargs.values())


def _scales_inputs(module: Any) -> bool:
    """Llama 4 weighs what goes into an expert, and its own code runs all of them on each token."""
    return type(module).__name__ == "Llama4TextMoe"


def _with_scaled_inputs(module: Any, mix: MixExperts, x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.flatten(0, -2)
    scores, logits = module.router(x)
    out = module.shared_expert(x)
    for pick in logits.topk(module.top_k).indices.split(1, dim=1):
        score = scores.gather(1, pick)
        out = out + mix(x * score, pick, torch.ones_like(score))
    return out, logits


def _gated(activate: Callable[[Tensor], Tensor], both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    return activate(gate) * up


def bank_shape(layer: ExpertLayer, hidden: int, inner: int) -> ExpertShape | None:
    """`None` unless the layer's experts compute what a bank's do."""
    if layer.biased or layer.first != "gate_up_proj":
        return None
    sizes = torch.logspace(-1, 4, 6)[:, None]  # The large ones show up a clamp.
    both = sizes * torch.randn(6, 2 * inner, generator=torch.Generator().manual_seed(0))
    result = layer.activate(both)
    for gelu, gate in (
        (False, functional.silu),
        (True, partial(functional.gelu, approximate="tanh")),
    ):
        if torch.allclose(result, _gated(gate, both), atol=1e-6):
            return ExpertShape(hidden, inner, gelu=gelu)
    return None


def one_by_one(
    experts: Sequence[tuple[Linear, Linear]],
    activate: Callable[[Tensor], Tensor],
    x: Tensor,
    picks: Tensor,
    weights: Tensor,
) -> Tensor:
    """Experts of any other kind. The host looks at the picks, so no step of these is replayed."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for index in sorted(set(picks.flatten().tolist())):
        (first, down), (rows, places) = experts[index], torch.where(picks == index)
        result = down(activate(first(x[rows])).contiguous())
        out.index_add_(0, rows, result * weights[rows, places, None].float())
    return out.to(x.dtype)
