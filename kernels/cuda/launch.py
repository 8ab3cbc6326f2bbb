"""What the Triton kernels have in common.

Triton compiles a kernel again when an integer becomes 1 or a multiple of 16, so a count that varies
from step to step is listed in `do_not_specialize`. Offsets that grow with a step, a pool or a bank
are int64. A kernel that overwrites what it read has a barrier in between, since several threads may
hold one element.
"""

import triton
import triton.language as tl
from torch import Tensor

_ELEMENTS = 2048  # Of one program, where it may take several rows.
_MAX_ROWS = 16


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    """The least that holds `size`."""
    return 1 << (size - 1).bit_length()


def rows_at_once(width: int) -> int:
    return max(1, min(_MAX_ROWS, _ELEMENTS // power_of_two(width)))


def by_head(x: Tensor) -> Tensor:
    """A view of `[tokens, width]` as one head."""
    return x if x.ndim == 3 else x[:, None]


@triton.jit
def offset(strides, token, head, column):
    return token.to(tl.int64) * strides[0] + head * strides[1] + column * strides[2]
