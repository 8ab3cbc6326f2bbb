"""MXFP4, in which gpt-oss stores its experts: four-bit floats, with a power of two for each 32."""

from __future__ import annotations

import torch
from torch import Tensor

BLOCKS, SCALES = "_blocks", "_scales"  # The ends of the names of a matrix's two tensors.
BLOCK = 32

_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.bfloat16)
_VALUES = torch.cat([_MAGNITUDES, -_MAGNITUDES])
# A byte's two values as one word, the low half first.
_PAIRS = torch.cartesian_prod(_VALUES, _VALUES).flip(1).view(torch.int32).flatten()
_POWERS = torch.arange(-127, 129, dtype=torch.float64).exp2().bfloat16()


def is_packed(name: str, stored_dtype: str) -> bool:
    return stored_dtype == "U8" and name.endswith((BLOCKS, SCALES))


def count(name: str, size: int) -> int:
    """The parameters in a packed tensor of `size` bytes."""
    return 2 * size if name.endswith(BLOCKS) else 0


def unpack(blocks: Tensor, scales: Tensor) -> Tensor:
    """Bytes `[rows, n, 16]` and `[rows, n]` give `[rows, 32 * n]`, exactly, in bfloat16."""
    values = _PAIRS.index_select(0, blocks.flatten().int()).view(torch.bfloat16)
    return values.view(*scales.shape, BLOCK).mul_(_POWERS[scales.int()][..., None]).flatten(1)
