"""A model whose state lies in a back end's pages and slots, whoever wrote its forward pass."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tailrace.kernels.interface.backend import Backend, Executor, Forward, Paged, Recurrent, State
from tailrace.kernels.interface.ranks import ALONE, Ranks
from tailrace.worker.models.experts.cache import ExpertCache
from tailrace.worker.models.interface import Capacity, Footprint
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

    @property
    def footprint(self) -> Footprint:
        return replace(footprint_of(self.state, self.backend), rope_switch=self.rope_switch)

    def executor(self, capacity: Capacity, max_spans: int) -> Executor:
        counts = {
            "page": capacity.pages,
            "window_page": capacity.window_pages,
            "slot": capacity.slots,
        }
        caches = [self.backend.allocate(shape, counts[_unit(shape)]) for shape in self.state]
        # The cache looks at each layer's routing, so the calls cannot be recorded.
        if self.expert_cache is not None or not self.replays:
            return lambda step: self.forward(self.backend.inputs(step, caches), caches)
        agree = self.ranks.agree if self.ranks.size > 1 else None
        return self.backend.executor(self.forward, caches, max_spans, agree)

    def spare_memory(self) -> int:
        return least_free_memory(self.backend.device)

    def counters(self) -> dict[str, int]:
        return {} if self.expert_cache is None else self.expert_cache.counters()


def footprint_of(state: Sequence[State], backend: Backend) -> Footprint:
    sizes = Counter[str]()
    for shape in state:
        sizes[_unit(shape)] += backend.page_bytes(shape)
    window = max((shape.window or 0 for shape in state if isinstance(shape, Paged)), default=0)
    return Footprint(sizes["page"], sizes["window_page"], sizes["slot"], window)


def _unit(shape: State) -> str:
    if isinstance(shape, Recurrent):
        return "slot"
    return "page" if shape.window is None else "window_page"
