"""A model whose state lies in a back end's pages and slots, whoever wrote its forward pass."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from tailrace.kernels.interface.backend import Backend, Executor, Forward
from tailrace.kernels.interface.copies import HostBlocks
from tailrace.kernels.interface.ranks import ALONE, Ranks
from tailrace.kernels.interface.state import Cache, Paged, Recurrent, State
from tailrace.worker.models.experts.cache import ExpertCache
from tailrace.worker.models.interface import Capacity, Footprint
from tailrace.worker.models.offload.interface import DiskCache, Group, Transfers
from tailrace.worker.models.offload.store import DiskStore
from tailrace.worker.models.offload.transfers import RankTransfers, share_of
from tailrace.worker.utils.devices import least_free_memory


@dataclass(frozen=True)
class PagedModel:
    """The `LanguageModel` of a `Forward`, or of one rank's share of it."""

    backend: Backend
    state: Sequence[State]  # `forward` takes one cache for each.
    forward: Forward
    expert_cache: ExpertCache | None = None
    ranks: Ranks = ALONE
    implementation: str = "native"
    replays: bool = True  # Whether `forward` never looks at values, apart from the expert cache.
    rope_switch: int | None = None
    batched = True
    _caches: WeakKeyDictionary[Executor, list[Cache]] = field(
        default_factory=WeakKeyDictionary, init=False, repr=False, compare=False
    )

    @property
    def footprint(self) -> Footprint:
        return replace(footprint_of(self.state, self.backend), rope_switch=self.rope_switch)

    def executor(self, capacity: Capacity, max_spans: int) -> Executor:
        caches = [self.backend.allocate(x, getattr(capacity, _group(x))) for x in self.state]
        executor = self._bind(caches, max_spans)
        self._caches[executor] = caches
        return executor

    def transfers(self, executor: Executor, host: Capacity, disk: DiskCache | None) -> Transfers:
        caches: dict[Group, list[Cache]] = {}
        for cache in self._caches[executor]:
            caches.setdefault(_group(cache.shape), []).append(cache)
        groups = {x.value: _host_blocks(own, getattr(host, x)) for x, own in caches.items()}
        store = None
        if disk is not None:
            store = DiskStore(share_of(disk, self.ranks, self.backend, caches))
        return RankTransfers(self.backend.copier(groups), groups, store)

    def spare_memory(self) -> int:
        return least_free_memory(self.backend.device)

    def counters(self) -> dict[str, int]:
        return {} if self.expert_cache is None else self.expert_cache.counters()

    def _bind(self, caches: Sequence[Cache], max_spans: int) -> Executor:
        # The cache looks at each layer's routing, so the calls cannot be recorded.
        if self.expert_cache is not None or not self.replays:
            return lambda step: self.forward(self.backend.inputs(step, caches), caches)
        agree = self.ranks.agree if self.ranks.size > 1 else None
        return self.backend.executor(self.forward, caches, max_spans, agree)


def footprint_of(state: Sequence[State], backend: Backend) -> Footprint:
    sizes = Counter[Group]()
    for shape in state:
        sizes[_group(shape)] += backend.page_bytes(shape)
    window = max((shape.window or 0 for shape in state if isinstance(shape, Paged)), default=0)
    return Footprint(sizes[Group.PAGES], sizes[Group.WINDOW_PAGES], sizes[Group.SLOTS], window)


def _host_blocks(caches: Sequence[Cache], count: int) -> HostBlocks:
    return HostBlocks([x for y in caches for x in (y.data, y.scales) if x is not None], count)


def _group(shape: State) -> Group:
    if isinstance(shape, Recurrent):
        return Group.SLOTS
    return Group.PAGES if shape.window is None else Group.WINDOW_PAGES
