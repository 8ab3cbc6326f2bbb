"""Sizes the tiers below a KV cache, and opens them."""

from __future__ import annotations

import time
from dataclasses import astuple, dataclass
from functools import partial

import structlog
import torch

from tailrace.kernels.interface.backend import Backend, Executor, ForwardBatch
from tailrace.kernels.interface.state import NOWHERE, SequenceMetadata
from tailrace.protocol.errors import SetupError
from tailrace.worker.engine.cache.groups import pages_for
from tailrace.worker.engine.cache.sizing import CacheSizing
from tailrace.worker.engine.cache.speed import PrefillCost
from tailrace.worker.engine.cache.tiered import Tiers
from tailrace.worker.engine.recovery import unless_out_of_memory
from tailrace.worker.models.interface import Capacity, LanguageModel
from tailrace.worker.models.offload.interface import DiskCache
from tailrace.worker.utils.devices import gib

# With no host tier, the memory that leads to the disk holds a few steps, within these bytes.
_STAGED_STEPS, _LEAST_STAGING, _MOST_STAGING = 4, 256 * 2**20, 2**30
_FEWEST_BLOCKS = 4  # Of each group, so that reads and writes can both go on.
_MOST_CACHES = 4  # A default host tier is no larger than so many KV caches: pinning takes time.
_TRIAL_TOKENS = {"cpu": 32, "cuda": 2048}  # Enough that a step's time goes by its tokens.

log = structlog.get_logger()


@dataclass(frozen=True)
class TierOptions:
    """The tiers that a worker wants."""

    host_size: int = 0  # Bytes, for all ranks together.
    host_is_default: bool = False  # It then gives way where memory is short.
    disk: DiskCache | None = None
    ranks: int = 1

    def __bool__(self) -> bool:
        return bool(self.host_size or self.disk)


def open_tiers(
    options: TierOptions,
    model: LanguageModel,
    backend: Backend,
    executor: Executor,
    capacity: Capacity,
    longest_step: int,
) -> Tiers | None:
    """For an executor that has run a step, and whose state holds nothing yet."""
    if not model.batched:
        if options.disk or not options.host_is_default:
            log.warning("This model runs one sequence at a time, and so without cache tiers")
        return None
    sizing = CacheSizing(model.footprint, backend.page_size)
    size = options.host_size // options.ranks
    if options.host_is_default:
        size = min(size, _MOST_CACHES * sizing.bytes_of(capacity))
    staging = _STAGED_STEPS * sizing.bytes_for(longest_step)
    staging = min(max(staging, _LEAST_STAGING), _MOST_STAGING)
    while True:
        if not (size or options.disk):
            log.warning("Running without a host tier, since no memory could be pinned for it")
            return None
        host = _host_capacity(sizing, capacity, size or staging)
        transfers = unless_out_of_memory(partial(model.transfers, executor, host, options.disk))
        if transfers is not None:
            break
        if not (options.host_is_default and size):
            raise SetupError(
                f"The cache's tiers need {gib(sizing.bytes_of(host) * options.ranks)} of host "
                "memory, which is not to be had; free some, or lower --host-cache-size"
            )
        size = size // 2 if size > staging else 0
    log.info(
        "cache tiers opened",
        host=gib(sizing.bytes_of(host) * options.ranks) if size else None,
        disk=options.disk and options.disk.folder,
    )
    tokens = min(longest_step, _TRIAL_TOKENS[backend.device.type])
    prefill = PrefillCost(tokens, _time_step(backend, executor, tokens), time.monotonic)
    placement = host, size > 0, options.disk
    return Tiers(transfers, model.footprint, *placement, prefill, options.ranks, backend.runs_ahead)


def _host_capacity(sizing: CacheSizing, device: Capacity, size: int) -> Capacity:
    """The groups share host memory as they do the device's."""
    total = sizing.bytes_of(device)
    return Capacity(*(n and max(_FEWEST_BLOCKS, n * size // total) for n in astuple(device)))


@torch.no_grad()
def _time_step(backend: Backend, executor: Executor, tokens: int) -> float:
    """So that the first prefix after a start is loaded only if that pays. It writes block 0."""
    pages = [0] * pages_for(tokens, backend.page_size)
    span = SequenceMetadata(0, tokens, pages, pages, NOWHERE, 0)
    for _ in range(1 + backend.runs_ahead):  # A GPU may load kernels the first time.
        started = time.monotonic()
        executor(ForwardBatch([0] * tokens, [span], [tokens - 1]))[0, 0].item()
    return time.monotonic() - started
