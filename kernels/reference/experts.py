"""A mixture of experts, an expert at a time."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.experts import NO_EXPERT, Expert, ExpertShape, Router, Routing


def route(logits: Tensor, router: Router) -> Routing:
    probabilities = logits.float().softmax(dim=-1)
    scores = probabilities if router.bias is None else probabilities + router.bias
    picks = scores.argsort(dim=-1, descending=True, stable=True)[:, : router.top_k]
    weights = probabilities.gather(-1, picks)
    if router.normalise:
        weights = weights / weights.sum(dim=-1, keepdim=True)
    return Routing(picks.masked_fill(picks >= router.experts, NO_EXPERT).int(), weights)


def mix(outputs: Tensor, routing: Routing) -> Tensor:
    weighted = outputs * routing.weights[..., None]
    skipped = routing.experts[..., None] == NO_EXPERT
    return weighted.masked_fill(skipped, 0).sum(dim=1).to(outputs.dtype)


def slot_sizes(shape: ExpertShape) -> list[tuple[int, ...]]:
    """The gate, up and down matrices, then any biases."""
    matrices = [(shape.inner, shape.hidden)] * 2 + [(shape.hidden, shape.inner)]
    return [*matrices, *(size[:1] for size in matrices if shape.bias)]


class ReferenceBank:
    def __init__(
        self, shape: ExpertShape, slots: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._shape = shape
        self._tensors = [
            torch.empty(slots, *size, device=device, dtype=dtype) for size in slot_sizes(shape)
        ]

    def load(self, slot: int, expert: Expert) -> None:
        parts = (expert.gate, expert.up, expert.down, *(expert.biases or ()))
        for stacked, part in zip(self._tensors, parts, strict=True):
            stacked[slot].copy_(part)

    def __call__(self, x: Tensor, slots: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = x.new_empty(*slots.shape, self._shape.hidden)
        for slot in set(slots.flatten().tolist()) - {NO_EXPERT}:
            tokens, picks = torch.where(slots == slot)
            out[tokens, picks] = self._run(slot, x[tokens])
        return out

    def _run(self, slot: int, x: Tensor) -> Tensor:
        def project(part: int, x: Tensor) -> Tensor:
            bias = self._tensors[3 + part][slot] if self._shape.bias else None
            return functional.linear(x, self._tensors[part][slot], bias)

        gate, up = project(0, x), project(1, x)
        if self._shape.clamped is None:
            return project(2, functional.silu(gate) * up)
        limit, alpha = self._shape.clamped
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return project(2, gate * torch.sigmoid(alpha * gate) * (up + 1))
