"""Products with a matrix, packed or not."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface.experts import NO_EXPERT, Expert, ExpertShape
from tailrace.kernels.interface.packed import Matrix, Packed, copy_matrix, empty_matrix

_UNPACKED_AT_ONCE = 1 << 22  # Weights. A vocabulary unpacked whole would take gigabytes.


def project(x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    if not isinstance(weight, Packed):
        return functional.linear(x, weight, bias)
    step = max(_UNPACKED_AT_ONCE // weight.inputs, 1)
    parts = []
    for first in range(0, len(weight), step):
        rows = slice(first, first + step)
        shift = None if bias is None else bias[rows]
        parts.append(functional.linear(x, weight[rows].unpack(x.dtype), shift))
    return torch.cat(parts, dim=-1)


@dataclass(frozen=True)
class ReferenceEmbedding:
    """The reference's `EmbeddingTable`."""

    weight: Matrix
    dtype: torch.dtype

    @property
    def precision(self) -> torch.dtype:
        return self.dtype

    def embed(self, tokens: Tensor, embeddings: Tensor | None = None) -> Tensor:
        if embeddings is None:
            return self._rows(tokens)
        rows = self._rows(tokens.clamp(min=0))
        given = embeddings[(-1 - tokens).clamp(min=0)].to(rows.dtype)
        return torch.where(tokens[:, None] < 0, given, rows)

    def logits(self, x: Tensor) -> Tensor:
        return project(x, self.weight).float()

    def _rows(self, tokens: Tensor) -> Tensor:
        rows = self.weight[tokens]
        return rows.unpack(self.dtype) if isinstance(rows, Packed) else rows


class ReferenceExpertBank:
    """An `ExpertBank` that runs one expert at a time."""

    def __init__(
        self,
        shape: ExpertShape,
        slots: int,
        device: torch.device,
        dtype: torch.dtype,
        product: Callable[[Tensor, Matrix, Tensor | None], Tensor] = project,
    ) -> None:
        wide = [(count * shape.inner, shape.hidden) for count in (slots * shape.gated, slots)]
        sizes = [*wide, (slots * shape.hidden, shape.inner)]
        self._shape = shape
        self._product = product
        self._biases = [torch.empty(n, device=device, dtype=dtype) for n, _ in sizes if shape.bias]
        # The gate, up and down matrices, then any biases. Each has the rows of every slot in turn.
        self.stacks = [
            empty_matrix(packing, *size, device, dtype)
            for packing, size in zip(shape.packings, sizes, strict=True)
        ]
        self.stacks += self._biases

    def load(self, slot: int, expert: Expert) -> None:
        parts = (expert.gate, expert.up, expert.down, *(expert.biases or ()))
        for index, (stack, part) in enumerate(zip(self.stacks, parts, strict=True)):
            if part is not None:
                copy_matrix(stack[self._rows(slot, index % 3)], part)

    def __call__(self, x: Tensor, slots: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = x.new_empty(*slots.shape, self._shape.hidden)
        for slot in set(slots.flatten().tolist()) - {NO_EXPERT}:
            tokens, picks = torch.where(slots == slot)
            out[tokens, picks] = self._run(slot, x[tokens]).to(out.dtype)
        return out

    def _rows(self, slot: int, part: int) -> slice:
        outputs = self._shape.hidden if part == 2 else self._shape.inner
        return slice(slot * outputs, (slot + 1) * outputs)

    def _run(self, slot: int, x: Tensor) -> Tensor:
        def apply(part: int, x: Tensor) -> Tensor:
            rows = self._rows(slot, part)
            bias = self._biases[part][rows] if self._shape.bias else None
            return self._product(x, self.stacks[part][rows], bias)

        if not self._shape.gated:
            return apply(2, apply(1, x).relu().square())
        gate, up = apply(0, x), apply(1, x)
        if self._shape.gelu:
            return apply(2, functional.gelu(gate, approximate="tanh") * up)
        if self._shape.clamped is None:
            return apply(2, functional.silu(gate) * up)
        limit, alpha, shift = self._shape.clamped
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return apply(2, gate * torch.sigmoid(alpha * gate) * (up + shift))
