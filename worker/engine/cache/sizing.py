"""How many bytes the KV cache gets, and how they are divided among a model's cache groups."""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from pathlib import Path

import psutil
import structlog
import torch

from tailrace.protocol.errors import SetupError
from tailrace.worker.engine.cache.groups import SLOTS_PER_SEQUENCE, pages_for, pages_per_window
from tailrace.worker.models.interface import Capacity, Footprint
from tailrace.worker.utils.devices import free_memory, gib

HOST_CACHE_SHARE = 0.25  # Of a host's free memory, by default, for all of its GPUs together.
_FEWEST_CONVERSATIONS = 16  # To leave cache for, however few sequences may run at once.
_SMALL_CPU_CACHE = 4 * 2**30  # Worth having for the prefix cache, however short the context.
_CACHED_CONTEXTS = 16
_AGENT_CONTEXT = 131072  # Tokens.

log = structlog.get_logger()


@dataclass(frozen=True)
class CacheSizing:
    """Converts between bytes, blocks and tokens, for one model."""

    footprint: Footprint
    page_size: int
    longest_block: int = 0  # See `Media`.

    def least(self, length: int) -> Capacity:
        """What one sequence of this length needs."""
        sizes, pages = self.footprint, pages_for(length, self.page_size)
        window = pages_per_window(sizes.window, self.page_size)
        window += pages_for(self.longest_block, self.page_size)
        return Capacity(
            pages if sizes.page else 0,
            min(pages, window) if sizes.window_page else 0,
            SLOTS_PER_SEQUENCE if sizes.slot else 0,
        )

    def bytes_of(self, capacity: Capacity) -> int:
        return (
            capacity.pages * self.footprint.page
            + capacity.window_pages * self.footprint.window_page
            + capacity.slots * self.footprint.slot
        )

    def bytes_for(self, length: int) -> int:
        return self.bytes_of(self.least(length))

    def longest(self, size: int, limit: int) -> int:
        """The most tokens, up to `limit`, that one sequence can hold in `size` bytes."""
        return bisect.bisect(range(1, limit + 1), size, key=self.bytes_for)

    def divide(self, size: int, length: int, max_sequences: int, step_tokens: int) -> Capacity:
        """One sequence of `length` must fit.

        Slots and window pages get what a full batch holds, and as much again for the cache. But
        slots take at most half of the bytes, and window pages do not outnumber full ones.
        """
        sizes, least = self.footprint, self.least(length)
        holders = 2 * max(max_sequences, _FEWEST_CONVERSATIONS)
        pages, window_pages, slots = least.pages, least.window_pages, least.slots

        def spare() -> int:
            return size - self.bytes_of(Capacity(pages, window_pages, slots))

        if sizes.slot:
            share = size // 2 if sizes.page or sizes.window_page else size
            wanted = min(holders * SLOTS_PER_SEQUENCE, share // sizes.slot)
            slots += max(0, min(wanted - slots, spare() // sizes.slot))
        if sizes.window_page:
            wanted = (size - slots * sizes.slot) // (sizes.page + sizes.window_page)
            if sizes.page:
                borrowed = pages_for(step_tokens, self.page_size)
                wanted = min(wanted, holders * least.window_pages + borrowed)
            window_pages += max(0, min(wanted - window_pages, spare() // sizes.window_page))
        if sizes.page:
            pages += spare() // sizes.page
        return Capacity(pages, window_pages, slots)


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


def cpu_cache_size(free: int, models: list[CacheSizing], length: int, *, required: bool) -> int:
    """The bytes that the `models` share by default, for a context of `length` tokens.

    A page takes no memory until it is written, so other workers on the host count the same bytes
    as free. Hence the cache takes a quarter of them, and up to half only to hold one context.
    """
    tokens = length if required else min(length, _AGENT_CONTEXT)
    needed = sum(sizing.bytes_for(tokens) for sizing in models)
    useful = max(_SMALL_CPU_CACHE, _CACHED_CONTEXTS * sum(s.bytes_for(length) for s in models))
    return max(min(useful, free // 4), min(needed, free // 2))


def default_host_size(gpus: float, root: Path = Path("/")) -> int:
    """The bytes of host tier for so many of this host's GPUs, or such a part of one.

    Pinned memory is never given back, and workers that start together count the same bytes as
    free. So a GPU gets only its part: of the host, and of a control group that sees fewer GPUs.
    """
    visible = max(1, torch.cuda.device_count())
    installed = max(visible, len(list(root.glob("proc/driver/nvidia/gpus/*"))))
    own, whole = free_memory(torch.device("cpu"), root), psutil.virtual_memory().available
    return int(HOST_CACHE_SHARE * gpus * min(own / visible, whole / installed))


def wanted_context(max_positions: int, max_model_len: int | None) -> int:
    if max_model_len and max_model_len > max_positions:
        raise SetupError(
            f"--max-model-len is {max_model_len}, but the model has {max_positions} positions; "
            "lower it, or scale RoPE with --hf-overrides"
        )
    return max_model_len or max_positions


def fit_context(sizing: CacheSizing, size: int, length: int, remedy: str, *, required: bool) -> int:
    """As much of `length` as a KV cache of `size` bytes holds."""
    if (room := sizing.longest(size, length)) < length:
        if required or not room:
            raise SetupError(
                f"A context of {length} tokens needs a KV cache of "
                f"{gib(sizing.bytes_for(length))}, and this one holds {room} tokens; "
                f"{remedy}{' or lower --max-model-len' if room else ''}"
            )
        log.warning(f"the KV cache limits the context; {remedy}", max_model_len=room)
    return room
