"""A mixture of experts, an expert at a time."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface.backend import NO_EXPERT, Expert, ExpertShape, Router, Routing
from tailrace.kernels.interface.packed import Matrix, copy_matrix, empty_matrix
from tailrace.kernels.reference import linear


def route(logits: Tensor, router: Router) -> Routing:
    probabilities = logits.float().softmax(dim=-1)
    scores = probabilities if router.bias is None else probabilities + router.bias
    picks = scores.argsort(dim=-1, descending=True, stable=True)[:, : router.top_k]
    weights = probabilities.gather(-1, picks)
    if router.normalize:
        weights = weights / weights.sum(dim=-1, keepdim=True)
    held = router.local
    elsewhere = (picks < held.start) | (picks >= held.stop)
    return Routing((picks - held.start).masked_fill(elsewhere, NO_EXPERT).int(), weights)


def mix(outputs: Tensor, routing: Routing) -> Tensor:
    weighted = outputs * routing.weights[..., None]
    skipped = routing.experts[..., None] == NO_EXPERT
    return weighted.masked_fill(skipped, 0).sum(dim=1).to(outputs.dtype)


def slot_bytes(shape: ExpertShape, dtype: torch.dtype) -> int:
    return sum(part.nbytes for part in _reserve(shape, 1, torch.device("meta"), dtype).parts)


class _Stacks(NamedTuple):
    """For the gate, up and down matrices, the rows of one slot after those of another."""

    matrices: list[Matrix]
    biases: list[Tensor]

    @property
    def parts(self) -> list[Matrix]:
        return [*self.matrices, *self.biases]


def _reserve(shape: ExpertShape, slots: int, device: torch.device, dtype: torch.dtype) -> _Stacks:
    sizes = [(slots * shape.inner, shape.hidden)] * 2 + [(slots * shape.hidden, shape.inner)]
    biases = [torch.empty(rows, device=device, dtype=dtype) for rows, _ in sizes if shape.bias]
    return _Stacks([empty_matrix(shape.packing, *size, device, dtype) for size in sizes], biases)


class ReferenceExpertBank:
    def __init__(
        self, shape: ExpertShape, slots: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._shape = shape
        self._stacks = _reserve(shape, slots, device, dtype)

    def load(self, slot: int, expert: Expert) -> None:
        parts = (expert.gate, expert.up, expert.down, *(expert.biases or ()))
        for index, (stack, part) in enumerate(zip(self._stacks.parts, parts, strict=True)):
            copy_matrix(stack[self._rows(slot, index % 3)], part)

    def __call__(self, x: Tensor, slots: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = x.new_empty(*slots.shape, self._shape.hidden)
        for slot in set(slots.flatten().tolist()) - {NO_EXPERT}:
            tokens, picks = torch.where(slots == slot)
            out[tokens, picks] = self._run(slot, x[tokens])
        return out

    def _rows(self, slot: int, part: int) -> slice:
        outputs = self._shape.hidden if part == 2 else self._shape.inner
        return slice(slot * outputs, (slot + 1) * outputs)

    def _run(self, slot: int, x: Tensor) -> Tensor:
        def project(part: int, x: Tensor) -> Tensor:
            rows = self._rows(slot, part)
            bias = self._stacks.biases[part][rows] if self._shape.bias else None
            return linear.project(x, self._stacks.matrices[part][rows], bias)

        gate, up = project(0, x), project(1, x)
        if self._shape.clamped is None:
            return project(2, functional.silu(gate) * up)
        limit, alpha = self._shape.clamped
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return project(2, gate * torch.sigmoid(alpha * gate) * (up + 1))
