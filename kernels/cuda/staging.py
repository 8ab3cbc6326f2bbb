"""Copies to the device that never make the host wait.

The host runs a step ahead, so it may not overwrite memory from which a copy is queued. Every copy
therefore takes a new block from torch's pinned allocator, which is a cache: it hands a block out
again only once the copies that use it are over.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Column = NDArray[Any] | Sequence[int] | Sequence[float]

_ALIGNMENT = 16  # Bytes. Triton would compile a kernel again for each mix of lesser alignments.


def pinned(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory for one non-blocking copy to or from `device`. Fill it through `.numpy()`."""
    return torch.empty(size, dtype=dtype, pin_memory=device.type == "cuda")


class Staged:
    """Columns of one dtype, end to end in pinned memory, which reach the device in one copy."""

    def __init__(
        self, columns: Sequence[Column], device: torch.device, dtype: torch.dtype = torch.int64
    ) -> None:
        self._device = device
        multiple = _ALIGNMENT // dtype.itemsize
        self._sizes = [size for x in columns for size in (len(x), -len(x) % multiple)]
        bounds = list(accumulate(self._sizes, initial=0))
        self.host = pinned(bounds[-1], dtype, device)
        memory: NDArray[np.generic] = self.host.numpy()
        for column, first in zip(columns, bounds[::2], strict=False):
            memory[first : first + len(column)] = column

    def split(self, packed: Tensor) -> list[Tensor]:
        """The columns, as views of `host` or of a copy of it."""
        return list(packed.split_with_sizes(self._sizes)[::2])

    def upload(self) -> list[Tensor]:
        packed = torch.empty_like(self.host, device=self._device, pin_memory=False)
        return self.split(packed.copy_(self.host, non_blocking=True))
