"""The kernels trust the shapes that they are given, so every operand passes one of these."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def check(
    name: str, x: Tensor, shape: Sequence[int | None], dtype: torch.dtype = torch.float32
) -> None:
    """`None` in `shape` stands for any size."""
    if (
        x.dtype != dtype
        or x.dim() != len(shape)
        or any(wanted not in (None, size) for wanted, size in zip(shape, x.shape, strict=True))
    ):
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must be {dtype} [{sizes}], not {x.dtype} {list(x.shape)}")


def check_rows(x: Tensor) -> None:
    check("x", x, (None, None, None) if x.dim() > 2 else (None, None))


def constant(name: str, values: Tensor, *shape: int | None) -> Tensor:
    """`values`, as contiguous float32."""
    wide = values.detach().float().contiguous()
    check(name, wide, shape)
    return wide


def optional(name: str, values: Tensor | None, *shape: int) -> Tensor | None:
    return None if values is None else constant(name, values, *shape)
