"""Small uses of FlashInfer's stateless kernels, to compare with the reference's at start.

Each covers every use of one compiled module. It takes a back end and `[3, 256]` values of its own.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tailrace.kernels.interface import Backend


def _norms(backend: Backend, x: Tensor) -> Tensor:
    results = [backend.rms_norm(x.view(3, 4, 64)[:, 1:], x[0, :64], 1e-6).flatten(1)]
    for weight in (x[0], 1 + x[0].float()):
        residual = x.flip(1)
        summed = backend.add_rms_norm(x.flip(0), residual, weight, 1e-6)
        results += [backend.rms_norm(x, weight, 1e-6), summed, residual]
    return torch.cat(results, dim=1)


def _rope(backend: Backend, x: Tensor) -> Tensor:
    q, k = x.view(3, 4, 64).split_with_sizes([3, 1], dim=1)
    positions = torch.tensor([2, 0, 1], device=x.device)
    for table in [2 * x[:, :width].float() for width in (64, 32)]:
        backend.rope(q, k, positions, table)
    return x


PROBES: dict[str, Callable[[Backend, Tensor], Tensor]] = {
    "rmsnorm": _norms,
    "rope": _rope,
    "silu_and_mul": lambda backend, x: backend.gated_linear(x.repeat(8, 1), -x.repeat(8, 1))(x),
}
