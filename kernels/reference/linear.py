"""Products with a matrix, packed or not. Activations are never rounded here."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface.packed import Matrix, Packed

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
    weight: Matrix
    dtype: torch.dtype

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
