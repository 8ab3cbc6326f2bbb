"""Where a model's experts live: all on the device, or behind a cache."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import structlog
from torch import Tensor

from tailrace.kernels.experts import Expert, ExpertBank, ExpertShape
from tailrace.kernels.interface import Backend
from tailrace.kernels.ranks import Ranks
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.expert_cache import ExpertCache
from tailrace.worker.models.expert_files import StoredExperts

log = structlog.get_logger()

RunExperts = Callable[[Tensor, Tensor], Tensor]
"""Takes tokens and the experts that each picked, and returns `[tokens, top_k, hidden]`."""


@dataclass(frozen=True)
class _RankExperts:
    stored: StoredExperts
    numbers: range

    @property
    def shape(self) -> ExpertShape:
        return self.stored.shape

    @property
    def count(self) -> int:
        return len(self.numbers)

    def read(self, index: int) -> Expert:
        return self.stored.read(self.numbers[index])


class ExpertLoader:
    """Layers are added while the model is built. Only then is it known whether all fit."""

    def __init__(self, backend: Backend, ranks: Ranks) -> None:
        self.cache: ExpertCache | None = None
        self._backend = backend
        self._ranks = ranks
        self._layers: list[_RankExperts] = []
        self._runs: list[RunExperts] = []

    def add(self, experts: StoredExperts) -> RunExperts:
        """The result may be called after `load`. It numbers this rank's experts from 0."""
        layer = len(self._layers)
        self._layers.append(_RankExperts(experts, self._ranks.share(experts.count)))
        return lambda x, picks: self._runs[layer](x, picks)

    def load(self, cache_size: int | None) -> None:
        slots = self._cache_slots(cache_size)
        if slots is None:
            self._runs = [self._whole(experts) for experts in self._layers]
        else:
            self.cache = ExpertCache(self._backend, self._layers, slots)
            self._runs = [partial(self.cache.run, layer) for layer in range(len(self._layers))]

    def _cache_slots(self, size: int | None) -> int | None:
        """`None` if no cache is needed."""
        if size is None:
            return None
        if not self._layers:
            log.warning("--expert-cache has no effect, because the model has no experts")
            return None
        shapes = Counter(experts.shape for experts in self._layers)
        each = -(-sum(map(self._backend.expert_bytes, shapes.elements())) // shapes.total())
        least = -(-shapes.total() // min(shapes.values()))  # Gives the rarest shape a slot.
        slots, total = size // each, sum(experts.count for experts in self._layers)
        if slots < least:
            raise SetupError(
                f"--expert-cache of {size} bytes cannot hold one of this model's experts; give it "
                f"at least {each * least} bytes, or leave the flag out to keep all {total} in "
                "memory"
            )
        # All ranks have a cache or none has, because with one a rank cannot replay padded steps.
        if slots >= sum(-(-x.stored.count // self._ranks.size) for x in self._layers):
            log.info("--expert-cache holds every expert, so all are loaded now", experts=total)
            return None
        slots = min(slots, total)
        log.info("Experts are read on demand", cached=slots, experts=total)
        return slots

    def _whole(self, experts: _RankExperts) -> ExpertBank:
        bank = self._backend.expert_bank(experts.shape, experts.count)
        for index in range(experts.count):
            bank.load(index, experts.read(index))
        return bank
