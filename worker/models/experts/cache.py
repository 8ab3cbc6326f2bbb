"""Where a model's experts live: all on the device, or behind a cache of those used last."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

import structlog
import torch
from torch import Tensor

from tailrace.kernels.interface.backend import Backend
from tailrace.kernels.interface.experts import NO_EXPERT
from tailrace.kernels.interface.ranks import Ranks
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.experts.ordered import ReorderingBank
from tailrace.worker.models.experts.stored import StoredExperts

RunExperts = Callable[[Tensor, Tensor], Tensor]
"""Takes tokens and the experts that each picked, and returns `[tokens, top_k, hidden]`."""

log = structlog.get_logger()


class ExpertCache:
    """An LRU cache of experts on the device, with a bank for each shape of expert.

    A quantized checkpoint may pack some layers differently. Each bank has a share of the slots for
    each of its layers, which must come to one or more.
    """

    def __init__(self, backend: Backend, layers: Sequence[StoredExperts], slots: int) -> None:
        self._banks: list[_CachedBank] = []
        self._places: dict[int, tuple[_CachedBank, int]] = {}
        for shape in dict.fromkeys(experts.shape for experts in layers):
            alike = [index for index, experts in enumerate(layers) if experts.shape == shape]
            bank = _CachedBank(
                backend, [layers[x] for x in alike], slots * len(alike) // len(layers)
            )
            self._banks.append(bank)
            self._places |= {index: (bank, place) for place, index in enumerate(alike)}

    def counters(self) -> dict[str, int]:
        each = [bank.counters() for bank in self._banks]
        return {name: sum(counters[name] for counters in each) for name in each[0]}

    def run(self, layer: int, x: Tensor, picks: Tensor) -> Tensor:
        """As an `ExpertBank` that holds the whole layer would."""
        bank, place = self._places[layer]
        return bank.run(place, x, picks)


class _CachedBank:
    """For layers that have as many experts as each other, of one shape."""

    def __init__(self, backend: Backend, layers: Sequence[StoredExperts], slots: int) -> None:
        self._layers = layers
        self._bank = ReorderingBank(backend, layers[0].shape, slots)
        self._slot_bytes = backend.expert_bytes(layers[0].shape)
        self._capacity = slots
        self._free = list(reversed(range(slots)))
        self._slots = OrderedDict[tuple[int, int], int]()  # By layer and expert, stalest first.
        # Filled now, because the KV cache is sized by the memory that is left.
        for turn in range(slots):
            expert, layer = divmod(turn, len(layers))
            self._load(layer, expert)
        self._hits = 0
        self._misses = 0

    def counters(self) -> dict[str, int]:
        """An expert counts once in a step, however many tokens pick it."""
        return {
            "expert_cache_hits": self._hits,
            "expert_cache_misses": self._misses,
            "expert_cache_bytes_copied": self._misses * self._slot_bytes,
        }

    def run(self, layer: int, x: Tensor, picks: Tensor) -> Tensor:
        wanted = set(picks.flatten().tolist()) - {NO_EXPERT}
        # Those that are here go first, so that none is evicted before its turn.
        order = sorted(wanted, key=lambda expert: ((layer, expert) not in self._slots, expert))
        out = self._wave(layer, order[: self._capacity], x, picks, None)
        for first in range(self._capacity, len(order), self._capacity):
            self._wave(layer, order[first : first + self._capacity], x, picks, out)
        return out

    def _wave(
        self, layer: int, experts: list[int], x: Tensor, picks: Tensor, out: Tensor | None
    ) -> Tensor:
        slots = [NO_EXPERT] * (len(self._layers[layer].held) + 1)  # `NO_EXPERT` indexes the last.
        for expert in experts:
            slots[expert] = self._fetch(layer, expert)
        table = torch.tensor(slots, dtype=picks.dtype, device=picks.device)
        return self._bank(x, table[picks], out)

    def _fetch(self, layer: int, expert: int) -> int:
        key = layer, expert
        if key in self._slots:
            self._hits += 1
            self._slots.move_to_end(key)
        else:
            self._load(layer, expert)
            self._misses += 1
        return self._slots[key]

    def _load(self, layer: int, expert: int) -> None:
        if not self._free:
            self._free.append(self._slots.popitem(last=False)[1])
        # The slot stays free until it is whole, in case the read or the copy fails.
        self._bank.load(self._free[-1], self._layers[layer].read(expert))
        self._slots[layer, expert] = self._free.pop()


class ExpertLoader:
    """A list of a model's layers of experts, which loads them once it knows whether all fit."""

    def __init__(self, backend: Backend, ranks: Ranks) -> None:
        self.cache: ExpertCache | None = None
        self._backend = backend
        self._ranks = ranks
        self._layers: list[StoredExperts] = []
        self._runs: list[RunExperts] = []

    def add(self, experts: StoredExperts) -> RunExperts:
        """The result may be called after `load`. It numbers this rank's experts from 0."""
        layer = len(self._layers)
        self._layers.append(experts)
        return lambda x, picks: self._runs[layer](x, picks)

    def load(self, cache_size: int | None) -> None:
        slots = self._cache_slots(cache_size)
        if slots is None:
            self._runs = [self._whole(experts) for experts in self._layers]
        else:
            self.cache = ExpertCache(self._backend, self._layers, slots)
            self._runs = [partial(self.cache.run, layer) for layer in range(len(self._layers))]

    def slots_in(self, size: int, backend: Backend) -> int:
        """The experts that a cache of `size` bytes holds. Fails if that is too few to run."""
        if not (shapes := Counter(experts.shape for experts in self._layers)):
            return 0
        each = -(-sum(map(backend.expert_bytes, shapes.elements())) // shapes.total())
        least = -(-shapes.total() // min(shapes.values()))  # Gives the rarest shape a slot.
        if size // each < least:
            raise SetupError(
                f"--expert-cache of {size} bytes cannot hold one of this model's experts; give it "
                f"at least {each * least} bytes, or leave the flag out to keep all {self._total} "
                "in memory"
            )
        return size // each

    @property
    def _total(self) -> int:
        return sum(len(experts.held) for experts in self._layers)

    def _cache_slots(self, size: int | None) -> int | None:
        """`None` if no cache is needed."""
        if size is None:
            return None
        if not self._layers:
            log.warning("--expert-cache has no effect, because the model has no experts")
            return None
        slots, total = self.slots_in(size, self._backend), self._total
        # All ranks have a cache or none has, because with one a rank cannot replay padded steps.
        if slots >= sum(-(-x.total // self._ranks.size) for x in self._layers):
            log.info("--expert-cache holds every expert, so all are loaded now", experts=total)
            return None
        slots = min(slots, total)
        log.info("Experts are read on demand", cached=slots, experts=total)
        return slots

    def _whole(self, experts: StoredExperts) -> ReorderingBank:
        bank = ReorderingBank(self._backend, experts.shape, len(experts.held))
        for index in range(len(experts.held)):
            bank.load(index, experts.read(index))
        return bank
