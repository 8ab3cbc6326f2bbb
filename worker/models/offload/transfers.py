"""One rank's `Transfers`: its back end makes the copies, and two threads wait for the disk."""

import hashlib
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from queue import SimpleQueue

import structlog

from tailrace.kernels.interface.backend import Backend
from tailrace.kernels.interface.copies import Copier, Copy, Groups
from tailrace.kernels.interface.ranks import Ranks
from tailrace.kernels.interface.state import Cache
from tailrace.version import version
from tailrace.worker.models.offload.interface import (
    Action,
    BlockStore,
    DiskCache,
    DiskUsage,
    Group,
    Outcome,
    Transfer,
)

log = structlog.get_logger()

_Queue = SimpleQueue[Transfer | None]  # `None` ends its thread.


class RankTransfers:
    """Moves one rank's share of the blocks."""

    def __init__(self, copier: Copier, groups: Groups, store: BlockStore | None) -> None:
        self._copier = copier
        self._store = store
        self._copying: dict[int, int] = {}  # Each copy's blocks, by its number.
        self._ended: SimpleQueue[Outcome] = SimpleQueue()
        self._queues: dict[Action, _Queue] = {}
        if store is None:
            return
        for actions in [(Action.WRITE, Action.DISCARD), (Action.READ, Action.FIND)]:
            queue = _Queue()
            self._queues |= dict.fromkeys(actions, queue)
            # A daemon, so that a disk which hangs cannot keep the worker from exiting.
            arguments = queue, self._ended, store, groups
            threading.Thread(target=_serve, args=arguments, name="disk", daemon=True).start()
            weakref.finalize(self, queue.put, None)

    def start(self, transfer: Transfer) -> None:
        if transfer.action in (Action.TO_HOST, Action.TO_DEVICE):
            number, to_host = transfer.number, transfer.action is Action.TO_HOST
            self._copying[number] = len(transfer.host)
            self._copier.start(
                Copy(number, transfer.group, transfer.device, transfer.host, to_host)
            )
        else:
            self._queues[transfer.action].put(transfer)

    def fence(self) -> None:
        self._copier.fence()

    def poll(self) -> list[Outcome]:
        outcomes = [
            Outcome(number, [True] * self._copying.pop(number), seconds)
            for number, seconds in self._copier.poll().items()
        ]
        return outcomes + [self._ended.get() for _ in range(self._ended.qsize())]

    def disk_usage(self) -> DiskUsage:
        return DiskUsage("", 0, 0) if self._store is None else self._store.usage()


def share_of(
    disk: DiskCache, ranks: Ranks, backend: Backend, caches: Mapping[Group, Sequence[Cache]]
) -> DiskCache:
    """The blocks of `disk` that are this rank's, and that its kernels can read.

    Any release may change a layout without changing its size, so releases share no blocks.
    """
    layouts = [
        (group.value, cache.shape, cache.data.dtype, backend.layout(cache.shape))
        for group, members in caches.items()
        for cache in members
    ]
    terms = disk.identity, version(), ranks.rank, ranks.size, backend.page_size, layouts
    return replace(disk, identity=hashlib.sha256(repr(terms).encode()).hexdigest())


def _serve(queue: _Queue, ended: SimpleQueue[Outcome], store: BlockStore, groups: Groups) -> None:
    while (transfer := queue.get()) is not None:
        started = time.perf_counter()
        try:
            done = _carry_out(transfer, store, groups)
        except Exception:  # Without an outcome, the engine would never get these blocks back.
            log.exception("the disk cache failed", action=transfer.action.value)
            done = [False] * len(transfer.keys)
        ended.put(Outcome(transfer.number, done, time.perf_counter() - started))


def _carry_out(transfer: Transfer, store: BlockStore, groups: Groups) -> list[bool]:
    group, keys = transfer.group, transfer.keys
    if transfer.action is Action.FIND:
        return store.find(group, keys)
    if transfer.action is Action.DISCARD:
        store.discard(group, keys)
        return [True] * len(keys)
    blocks = [groups[group].view(block) for block in transfer.host]
    if transfer.action is Action.WRITE:
        return store.write(group, keys, blocks, transfer.parents)
    return store.read(group, keys, blocks)
