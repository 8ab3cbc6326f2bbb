"""How much memory the KV cache gets, and how large a step may be beside it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import structlog
import torch

from tailrace.protocol.errors import SetupError
from tailrace.worker.engine.cache.sizing import CacheSizing
from tailrace.worker.engine.scheduler import StepBudget
from tailrace.worker.utils.devices import gib, is_out_of_memory

T = TypeVar("T")

_SMALL_CPU_CACHE = 4 * 2**30  # Worth having for the prefix cache, however short the context.
_CACHED_CONTEXTS = 16
_AGENT_CONTEXT = 131072  # Tokens.
# For the allocator's gaps, libraries that load late, and the page tables of a larger pool.
_GPU_MARGIN = 512 * 2**20
_SHORT_STEP = 512  # Tokens. Below this, a step's size is worth more than the cache's.

log = structlog.get_logger()


def min_cache_size(device: torch.device, free: int, requested: int | None) -> int:
    """Bytes for state of all kinds, of those that the weights leave. A default may then grow."""
    if requested is None:
        return min(_SMALL_CPU_CACHE, free // 4) if device.type == "cpu" else free // 4
    if requested > free:
        raise SetupError(
            f"--kv-cache-size asks for {gib(requested)}, but {device} has only {gib(free)} "
            "free beside the weights; lower it"
        )
    return requested


def cpu_cache_size(free: int, models: Sequence[CacheSizing], length: int, *, required: bool) -> int:
    """The bytes that the `models` share by default, for a context of `length` tokens.

    A page takes no memory until it is written, so other workers on the host count the same bytes
    as free. Hence the cache takes a quarter of them, and up to half only to hold one context.
    """

    def context(tokens: int) -> int:
        return sum(sizing.bytes_of(sizing.least(tokens)) for sizing in models)

    needed = context(length if required else min(length, _AGENT_CONTEXT))
    useful = max(_SMALL_CPU_CACHE, _CACHED_CONTEXTS * context(length))
    return max(min(useful, free // 4), min(needed, free // 2))


def gpu_cache_size(
    measure: Callable[[StepBudget], int], budget: StepBudget, wanted: int
) -> tuple[int, StepBudget]:
    """The bytes that the largest step leaves for the cache, and the budget of that step.

    `measure` runs a budget's steps, and returns the memory that stayed free. The budget is halved
    while its steps do not fit, or are long and leave less than `wanted`.
    """
    asked = budget
    while True:
        if (left := unless_out_of_memory(partial(measure, budget))) is not None:
            size = max(left - _GPU_MARGIN, left // 2)
            if size >= wanted or budget.tokens <= _SHORT_STEP:
                break
        elif budget.tokens == 1:
            raise SetupError(
                "The weights leave the GPU no memory for even a step of one token; free some, "
                "use a smaller model, or spread it over more cards with --tensor-parallel-size"
            )
        budget = _halved(budget)
    if budget != asked:
        log.warning(
            "the GPU has too little memory for the largest step; using a smaller one",
            max_step_tokens=budget.tokens,
            max_sequences=budget.sequences,
        )
    return size, budget


def unless_out_of_memory(work: Callable[[], T]) -> T | None:
    """The error is dropped, since its frames hold on to their tensors."""
    try:
        return work()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return None


def _halved(budget: StepBudget) -> StepBudget:
    """Rows of logits may take more than the tokens do."""
    return replace(
        budget,
        tokens=budget.tokens // 2,
        sequences=max(1, budget.sequences // 2),
        scored_tokens=max(1, budget.scored_tokens // 2),
    )
