"""The transformer that the towers share, run a few patches at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.worker.vision.tower import TowerSource, Work

Activation = Literal["gelu", "gelu_pytorch_tanh"]

_CPU_PIECE = 2**31  # Multiplications between two pauses: about 0.1 s of one core.
_GPU_PIECE = 2**39
_LEAST_ROWS = 32


@dataclass(frozen=True)
class VisionLinear:
    weight: Tensor
    bias: Tensor | None = None

    @classmethod
    def read(cls, source: TowerSource, name: str, inputs: int, outputs: int) -> VisionLinear:
        weight = source.read(f"{name}.weight", outputs, inputs)
        return cls(weight, source.read(f"{name}.bias", outputs))

    def __call__(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return functional.linear(x, self.weight.to(x.dtype), bias)


class LayerNorm:
    def __init__(self, source: TowerSource, name: str, width: int, eps: float) -> None:
        self._weight = source.read(f"{name}.weight", width).to(source.dtype)
        self._bias = source.read(f"{name}.bias", width).to(source.dtype)
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self._weight.shape, self._weight, self._bias, self._eps)


class VisionMLP:
    def __init__(
        self, source: TowerSource, stem: str, widths: tuple[int, int, int], activation: Activation
    ) -> None:
        self._up = VisionLinear.read(source, f"{stem}1", *widths[:2])
        self._down = VisionLinear.read(source, f"{stem}2", *widths[1:])
        self._approximate = "none" if activation == "gelu" else "tanh"
        self.cost = self._up.weight.numel() + self._down.weight.numel()  # For each row.

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(functional.gelu(self._up(x), approximate=self._approximate))


@dataclass(frozen=True, kw_only=True)
class VisionBlock:
    heads: int
    attention_norm: LayerNorm
    qkv: VisionLinear
    output: VisionLinear
    mlp_norm: LayerNorm
    mlp: VisionMLP

    def __call__(self, x: Tensor, angles: Tensor | None = None) -> Work[None]:
        """Updates `[patches, width]` in place. `angles` is `[patches, head_dim / 2]`."""
        count, width = x.shape
        qkv = x.new_empty(3, 1, self.heads, count, width // self.heads)
        for rows in pieces(x, self.qkv.weight.numel()):
            fresh = torch.unflatten(
                self.qkv(self.attention_norm(x[rows])), 1, (3, 1, self.heads, -1)
            )
            qkv[..., rows, :] = fresh.movedim(0, 3)
            if angles is not None:
                qkv[:2, ..., rows, :] = _rotate(qkv[:2, ..., rows, :], angles[rows])
            yield
        q, k, v = qkv
        for rows in pieces(x, (2 * count + width) * width):
            mixed = functional.scaled_dot_product_attention(q[:, :, rows], k, v)
            x[rows] += self.output(mixed[0].transpose(0, 1).flatten(1))
            yield
        for rows in pieces(x, self.mlp.cost):
            x[rows] += self.mlp(self.mlp_norm(x[rows]))
            yield


def pieces(x: Tensor, row_cost: int) -> list[slice]:
    """Cuts the rows evenly, by the multiplications that each takes."""
    most = max(_LEAST_ROWS, (_CPU_PIECE if x.is_cpu else _GPU_PIECE) // row_cost)
    count = -(-len(x) // most)
    return [slice(len(x) * i // count, len(x) * (i + 1) // count) for i in range(count)]


def map_rows(function: Callable[[Tensor], Tensor], x: Tensor, row_cost: int) -> Work[Tensor]:
    results = []
    for rows in pieces(x, row_cost):
        results.append(function(x[rows]))
        yield
    return torch.cat(results)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.float().chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
