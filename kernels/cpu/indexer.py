"""The CPU's call for an indexer's choice of entries."""

import torch
from torch import Tensor

from tailrace.kernels.cpu.calls import KernelCall, KernelRunner, Op, check
from tailrace.kernels.cpu.latent import entry_format
from tailrace.kernels.interface.state import Cache
from tailrace.kernels.reference.latent import latent_shape


def choose_entries(
    runner: KernelRunner,
    plan: Tensor,
    tokens: int,
    q: Tensor,
    weights: Tensor,
    cache: Cache,
    count: int,
) -> Tensor:
    shape = latent_shape(cache)
    if count < 1 or shape.window is not None:
        raise ValueError(f"the native kernels cannot choose {count} entries of {shape}")
    check("the cache", cache.data, (None, *entry_format(shape)), runner.dtype)
    check("q", q, (tokens, None, shape.width))
    check("weights", weights, q.shape[:2])
    chosen = runner.output(tokens, count, dtype=torch.int32)
    varying = [chosen, q, weights, plan]
    runner.submit(KernelCall(Op.CHOOSE_ENTRIES, varying, [cache.data], [shape.stride]))
    return chosen
