"""Launches of every Triton kernel at real models' sizes, for `triton_compiler` to compile.

Each module's `launches(capability)` lists functions of a number of tokens, each with the number to
compile it for.
"""

import torch

CPU = torch.device("cpu")
FEW, MANY = 1, 200  # Tokens, for the smallest tiles and for the largest.
DTYPES = {80: torch.bfloat16, 90: torch.float16, 120: torch.bfloat16}


def activations(capability):
    return lambda *size: torch.empty(size, dtype=DTYPES[capability])
