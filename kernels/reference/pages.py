"""The layout of the reference's KV pages, and what an 8-bit cache makes of keys and values."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.state import PagedKV

_HEAD_MULTIPLE = 16
_LARGEST = 127
_SMALLEST_TOP = 1e-20  # Spares a head of zeros a division by zero.
_SCALE_BYTES = torch.float32.itemsize


def page_layout(shape: PagedKV, page_size: int, dtype: torch.dtype) -> tuple[int, ...]:
    """Keys, then values. In 8 bits each head is padded, and followed by its float32 scale."""
    width = _padded(shape.head_dim) + _SCALE_BYTES if dtype == torch.int8 else shape.head_dim
    return 2, page_size, shape.kv_heads, width


def to_bytes(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Keys are rotated first, which spreads their few large elements over all the others."""
    keys, values = (
        functional.pad(x.float(), (0, _padded(x.shape[-1]) - x.shape[-1])) for x in (keys, values)
    )
    return _round(_rotate(keys)), _round(values)


def from_bytes(keys: Tensor, values: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """In the dtype and head size of `like`."""
    keys = _rotate(_widen(keys))
    keys, values = keys / _rotation_size(keys), _widen(values)
    return keys[..., : like.shape[-1]].to(like.dtype), values[..., : like.shape[-1]].to(like.dtype)


def _padded(head_dim: int) -> int:
    return head_dim + -head_dim % _HEAD_MULTIPLE


def _round(x: Tensor) -> Tensor:
    scale = x.abs().amax(-1, keepdim=True).clamp(min=_SMALLEST_TOP) / _LARGEST
    codes = (x / scale).nan_to_num(0).round().to(torch.int8)
    return torch.cat([codes, scale.view(torch.int8)], dim=-1)


def _widen(stored: Tensor) -> Tensor:
    return stored[..., :-_SCALE_BYTES] * stored[..., -_SCALE_BYTES:].view(torch.float32)


def _rotation_size(x: Tensor) -> int:
    """The largest power of two that divides the head."""
    return x.shape[-1] & -x.shape[-1]


def _rotate(x: Tensor) -> Tensor:
    """The Hadamard transform of each run of `_rotation_size`. Done twice, it multiplies by that."""
    size, matrix = _rotation_size(x), x.new_ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(x.new_tensor([[1, 1], [1, -1]]), matrix)
    return (x.reshape(-1, size) @ matrix).view(x.shape)
