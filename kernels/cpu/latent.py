"""The CPU's calls for latent attention, and its product for each head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tailrace.kernels.cpu.calls import PAGE_SIZE, KernelCall, KernelRunner, Op, check, optional
from tailrace.kernels.cpu.linear import layout_of
from tailrace.kernels.cpu.memory import WeightMemory
from tailrace.kernels.interface.state import Cache, Entries, LatentKV
from tailrace.kernels.reference.latent import latent_shape


def entry_format(shape: LatentKV) -> tuple[int, int]:
    """The size of one page."""
    stride, window = shape.stride, 1 if shape.window is None else shape.window
    is_served = min(shape.latent, stride, window) > 0 and shape.rope >= 0
    if not is_served or stride & (stride - 1) or (stride > 1 and shape.window):
        raise ValueError(f"the native kernels cannot serve {shape}")
    return shape.page_entries(PAGE_SIZE), shape.width


def append_latent(
    runner: KernelRunner,
    plan: Tensor,
    tokens: int,
    latent: Tensor,
    rope: Tensor | None,
    cache: Cache,
) -> None:
    reach = _checked_reach(runner, cache, latent, rope, tokens)
    runner.submit(KernelCall(Op.APPEND_LATENT, [latent, rope, plan], [cache.data], reach))


def attend_latent(
    runner: KernelRunner,
    plan: Tensor,
    tokens: int,
    q: Tensor,
    q_rope: Tensor | None,
    sources: Sequence[Entries],
    sinks: Tensor | None,
) -> Tensor:
    if not 1 <= len(sources) <= 2:
        raise ValueError(f"latent attention takes one cache or two, not {len(sources)}")
    shape = latent_shape(sources[0].cache)
    if shape.heads < 1:
        raise ValueError(f"the native kernels cannot attend to {shape}")
    parameters = [shape.scale]
    caches: list[Tensor | None] = [None, None]
    lists = caches.copy()
    for index, (cache, chosen) in enumerate(sources):
        parameters += _checked_reach(runner, cache, q, q_rope, tokens, shape.heads)
        if chosen is not None:
            check("chosen", chosen, (tokens, max(chosen.shape[-1], 1)), torch.int32)
        caches[index], lists[index] = cache.data, chosen
    out = runner.output(*q.shape)
    fixed = [*caches, optional("sinks", sinks, shape.heads)]
    runner.submit(
        KernelCall(Op.LATENT_ATTENTION, [out, q, q_rope, plan, *lists], fixed, parameters)
    )
    return out


def _checked_reach(
    runner: KernelRunner, cache: Cache, latent: Tensor, rope: Tensor | None, *rows: int
) -> tuple[int, int]:
    """The cache's window and stride, once it is known to suit the two parts of these rows."""
    shape = latent_shape(cache)
    check("the cache", cache.data, (None, *entry_format(shape)), runner.dtype)
    check("the latent part", latent, (*rows, shape.latent))
    check("the RoPE part", latent[..., :0] if rope is None else rope, (*rows, shape.rope))
    return shape.window or 0, shape.stride


class CpuHeadLinear:
    """The CPU's `Backend.head_linear`."""

    def __init__(self, runner: KernelRunner, memory: WeightMemory, weight: Tensor) -> None:
        self._runner = runner
        self._layout = layout = layout_of(runner, [weight[0]])
        self._weights = layout.view(memory.take(len(weight) * layout.nbytes).view(len(weight), -1))
        for packed, matrix in zip(self._weights, weight, strict=True):
            layout.pack(packed, [matrix])

    def __call__(self, x: Tensor) -> Tensor:
        check("x", x, (None, len(self._weights), self._layout.inputs))
        out = self._runner.output(*x.shape[:2], self._layout.outputs)
        self._runner.submit(KernelCall(Op.HEAD_LINEAR, [out, x], [self._weights]))
        return out
