"""A model of one of our own families, built on a back end."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import structlog
import torch

from tailrace.kernels.interface import Backend, Executor, Forward
from tailrace.kernels.quantise import Scheme
from tailrace.kernels.ranks import ALONE, Ranks
from tailrace.kernels.state import PagedKV, Recurrent, State
from tailrace.protocol.errors import SetupError
from tailrace.worker.heap import trim_heap
from tailrace.worker.models.builder import Builder
from tailrace.worker.models.checkpoint import NativeCheckpoint
from tailrace.worker.models.expert_cache import ExpertCache
from tailrace.worker.models.matrices import MatrixReader
from tailrace.worker.models.memory import gib, is_out_of_memory, least_free_memory, require_room
from tailrace.worker.models.model import Capacity, Footprint
from tailrace.worker.models.room import memory_need
from tailrace.worker.models.shares import check_size

log = structlog.get_logger()


@dataclass(frozen=True)
class NativeModel:
    backend: Backend
    state: Sequence[State]  # `forward` takes one cache for each.
    forward: Forward
    expert_cache: ExpertCache | None = None
    ranks: Ranks = ALONE
    implementation = "native"

    @property
    def footprint(self) -> Footprint:
        return footprint_of(self.state, self.backend)

    def executor(self, capacity: Capacity, max_spans: int) -> Executor:
        counts = {
            "page": capacity.pages,
            "window_page": capacity.window_pages,
            "slot": capacity.slots,
        }
        caches = [self.backend.allocate(shape, counts[_unit(shape)]) for shape in self.state]
        if self.expert_cache is None:
            agree = self.ranks.agree if self.ranks.size > 1 else None
            return self.backend.executor(self.forward, caches, max_spans, agree)
        # The cache looks at each layer's routing, so the calls cannot be recorded.
        return lambda step: self.forward(self.backend.inputs(step, caches), caches)

    def room(self) -> int:
        return least_free_memory(self.backend.device)

    def counters(self) -> dict[str, int]:
        return {} if self.expert_cache is None else self.expert_cache.counters()


def footprint_of(state: Sequence[State], backend: Backend) -> Footprint:
    sizes = Counter[str]()
    for shape in state:
        sizes[_unit(shape)] += backend.page_bytes(shape)
    window = max((shape.window or 0 for shape in state if isinstance(shape, PagedKV)), default=0)
    return Footprint(sizes["page"], sizes["window_page"], sizes["slot"], window)


def _unit(shape: State) -> str:
    if isinstance(shape, Recurrent):
        return "slot"
    return "page" if shape.window is None else "window_page"


def load_native(
    checkpoint: NativeCheckpoint,
    backend: Backend,
    max_positions: int,
    expert_cache: int | None,
    quantize: Scheme | None,
    ranks: Ranks,
) -> NativeModel:
    check_size(checkpoint.config, ranks.size)
    matrices = MatrixReader(checkpoint.weights, backend, quantize)
    weights, remedy = memory_need(checkpoint, matrices, expert_cache, ranks.size)
    _require_room(weights, backend.device, remedy, ranks)
    if (quantize or checkpoint.weights.packed) and backend.unpacks:
        log.warning(
            "Packing saves memory but costs speed here: these kernels unpack each matrix at every "
            "step",
            kernels=backend.name,
        )
    builder = Builder(checkpoint.config, matrices, max_positions, ranks, checkpoint.shared_table)
    try:
        forward = checkpoint.family.build(checkpoint.config, builder)
        checkpoint.spare.check_text(builder.unread)
        builder.pool.load(expert_cache)
    except (MemoryError, OSError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise SetupError(
            f"The weights ({gib(weights)}) do not fit in the free memory of {backend.device}; "
            f"{remedy}"
        ) from error
    _return_free_memory()
    state = checkpoint.rank_shapes(ranks.size)
    return NativeModel(backend, state, forward, builder.pool.cache, ranks)


def _require_room(weights: int, device: torch.device, remedy: str, ranks: Ranks) -> None:
    if ranks.size == 1 or device.type != "cpu":
        require_room(weights, device, remedy)
        return
    # They all draw on one memory, so none may start to fill it before the last has looked.
    try:
        require_room(weights * ranks.size, device, remedy)
    finally:
        ranks.agree(True)


def _return_free_memory() -> None:
    """Allocators hold on to the gaps that each tensor's first copy left between the packed ones."""
    torch.cuda.empty_cache()
    trim_heap()
