import torch

from tailrace.kernels.cuda import elementwise
from tests.kernels.cuda.launches import DTYPES, FEW, activations


def launches(capability):
    half, wide = activations(capability), torch.empty

    def launch(n):
        places, axes = wide(n, 3, dtype=torch.int64), wide(32, dtype=torch.int64)
        elementwise.rms_norm(half(n, 2880), half(n, 2880), wide(2880), 1e-6, DTYPES[capability])
        elementwise.rope(half(n, 2, 256), half(n, 2, 256), places, wide(8, 64), axes)
        elementwise.gate(half(n, 2048), half(n, 2048), "gelu")

    return [(launch, FEW)]
