"""A KV cache with tiers below it: which prefixes are restored from them, and what the disk gets.

A sequence whose prefix lies in a tier is admitted like any other, with all of its blocks, and sits
out the steps until they are filled. So it is preempted like any other too. If a load fails or is
too slow, the sequence waits for admission again, and finds in the cache what did arrive.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

import structlog

from tailrace.worker.engine.cache.groups import CacheGroup, pages_for
from tailrace.worker.engine.cache.manager import KVCacheManager
from tailrace.worker.engine.cache.offload import Load, Offloader, Tier, TransferQueue
from tailrace.worker.engine.cache.speed import Clock, PrefillCost, TransferCost
from tailrace.worker.engine.cache.stats import TierStats
from tailrace.worker.engine.sequence import Sequence
from tailrace.worker.models.interface import Capacity, Footprint
from tailrace.worker.models.offload.interface import DiskCache, Group, Transfers

_PATIENCE = 1.0  # Seconds of a lookup, and of a read beyond what computing its blocks would take.
_SLACK = 0.05  # Seconds that a load may lose, since it leaves the device to other sequences.
_NAP = 0.0005  # Seconds between polls, while there is nothing else to do.
_TRIAL_TOKENS = 256  # See `TransferCost`.
# Snapshots and windows go to the disk this many times in a sequence, and so many tokens apart.
_STOPS, _CLOSEST_STOPS = 16, 512

log = structlog.get_logger()


@dataclass(frozen=True)
class Tiers:
    """The tiers of one model, and how to reach them."""

    transfers: Transfers
    footprint: Footprint
    host: Capacity  # Each rank's.
    keeps_host: bool  # Or host memory only leads to the disk.
    disk: DiskCache | None
    prefill: PrefillCost
    ranks: int = 1
    copies_ahead: bool = False  # Of use where copies run beside the steps.
    clock: Clock = time.monotonic


@dataclass(eq=False)
class _DiskView:
    """Which of a sequence's blocks the disk has, or has been given."""

    patience: float  # Seconds that the sequence waits for an answer.
    asked_at: float
    unanswered: int = 0
    keys: defaultdict[Group, set[bytes]] = field(default_factory=lambda: defaultdict(set))
    last_stop: int = 0  # The last boundary that the disk can restore.

    def is_awaited(self, now: float) -> bool:
        return self.unanswered > 0 and now < self.asked_at + self.patience

    def answer(self, group: Group, keys: set[bytes]) -> None:
        self.unanswered -= 1
        self.keys[group].update(keys)


@dataclass(eq=False)
class _Restore:
    """A prefix on its way to the device."""

    start: int  # The boundary that the device could restore by itself.
    loads: dict[Offloader, Load] = field(default_factory=dict)


class TieredCacheManager(KVCacheManager):
    """A `KVCacheManager` that also finds prefixes in host memory and on a disk."""

    def __init__(self, tiers: Tiers, capacity: Capacity, page_size: int, **options: Any) -> None:
        super().__init__(capacity, page_size, **options)
        self._tiers, self._prefill, self._clock = tiers, tiers.prefill, tiers.clock
        sizes = tiers.footprint
        self._token_bytes = (sizes.page or sizes.window_page) / page_size
        self._token_bytes = self._token_bytes or sizes.slot / _CLOSEST_STOPS
        trial = _TRIAL_TOKENS * self._token_bytes
        self._host = Tier(TransferCost(trial, tiers.clock)) if tiers.keeps_host else None
        self._disk = Tier(TransferCost(trial, tiers.clock)) if tiers.disk else None
        self._queue = TransferQueue(tiers.transfers, tiers.clock)
        blocks = {
            Group.PAGES: (tiers.host.pages, sizes.page),
            Group.WINDOW_PAGES: (tiers.host.window_pages, sizes.window_page),
            Group.SLOTS: (tiers.host.slots, sizes.slot),
        }
        self._offloaders = {
            group: Offloader(name, group.pool, *blocks[name], self._queue, self._host, self._disk)
            for name, group in self._movable.items()
        }
        # Full pages serve every boundary after them, and the other groups only one each.
        self._at_stops = {g: o for g, o in self._offloaders.items() if o.group is not Group.PAGES}
        self._full_pages = next(
            (o for o in self._offloaders.values() if o.group is Group.PAGES), None
        )
        self._step_pages = pages_for(options["step_tokens"], page_size)
        self._views: dict[Sequence, _DiskView] = {}
        self._restores: dict[Sequence, _Restore] = {}
        self.restoring = self._restores.keys()
        self._disk_hangs = self._has_warned = False
        # A rank answers only between its steps, so lateness is judged as of the step before.
        self._step_start = self._previous_start = tiers.clock()

    def remove(self, sequence: Sequence) -> None:
        pages = sequence.page_hashes(range(sequence.computed // self.page_size), self.page_size)
        super().remove(sequence)
        self._views.pop(sequence, None)
        if self._disk and self._full_pages and pages and not self._disk_hangs:
            # Its first pages were written first, and must not be the first to leave the disk.
            self._full_pages.find(pages, lambda _: None)

    def begin_step(self, sequences: Iterable[Sequence] = ()) -> None:
        super().begin_step(sequences)
        self._previous_start, self._step_start = self._step_start, self._clock()
        if len(self.running) == len(self._restores):
            self._prefill.restart()
        self._poll()
        for sequence, restore in list(self._restores.items()):
            self._continue(sequence, restore)

    def cached_prefix(self, sequence: Sequence, filling: Container[bytes]) -> int | None:
        """Also `None` while the disk is being asked, or another sequence loads the same blocks."""
        if (resident := super().cached_prefix(sequence, filling)) is None:
            return None
        view = self._view(sequence, resident)
        if view and view.is_awaited(self._previous_start) and not self._disk_hangs:
            return None
        size = self.page_size
        for other in self._restores if resident < sequence.first_wanted // size else ():
            is_ahead = resident < other.computed // size
            if is_ahead and other.page_hash(resident, size) == sequence.page_hash(resident, size):
                return None
        return resident

    def admit(self, sequence: Sequence, boundary: int) -> bool:
        """Starts it further on, if the tiers can restore that."""
        if not self._has_room(sequence, boundary):  # Asked at every step, and quick to answer.
            return False
        if self._host:
            boundary = self._furthest(sequence, boundary, {})
        if (view := self._views.get(sequence)) and not self._disk_hangs:
            boundary = self._furthest(sequence, boundary, view.keys)
        if view:
            view.last_stop = boundary
        return super().admit(sequence, boundary)

    def advance(self, sequence: Sequence, end: int) -> None:
        filled = range(sequence.computed // self.page_size, end // self.page_size)
        super().advance(sequence, end)
        if filled and (view := self._views.get(sequence)):
            self._write_pages(sequence, view, filled)
            if filled.stop >= self._next_stop(sequence, view):
                self._write_stop(sequence, view, filled.stop)

    def release(self, sequence: Sequence) -> None:
        if restore := self._restores.pop(sequence, None):
            for offloader, load in restore.loads.items():
                offloader.cancel(load)
            self._count_hit(restore, self._resident(sequence)[1])
            super().release(sequence)
        elif sequence in self.running:
            super().release(sequence)
            self._views.pop(sequence, None)  # The disk will have changed when it runs again.

    def evict(self, sequence: Sequence) -> None:
        super().evict(sequence)
        keys = sequence.page_hashes(range(len(sequence.tokens) // self.page_size), self.page_size)
        for offloader in self._offloaders.values():
            offloader.discard(keys)
            for restore in self._restores.values():
                load = restore.loads[offloader]
                load.failed |= load.missing.keys() & keys

    def before_forward(self, batch: Iterable[tuple[Sequence, int, int]]) -> None:
        """A long prompt takes all its pages at once, and a step waits only for its own."""
        for offloader in self._offloaders.values():
            offloader.copy_out()
        if not any(offloader.reused for offloader in self._offloaders.values()):
            return
        size = self.page_size
        spans = [(s, slice(start // size, pages_for(end, size))) for s, start, end in batch]
        if any(
            not offloader.reused.isdisjoint(group.written(*span))
            for group, offloader in self._offloaders.items()
            for span in spans
        ):
            self._tiers.transfers.fence()
            for offloader in self._offloaders.values():
                offloader.reused.clear()

    def record_step(self, tokens: int, sequences: int, *, waited: bool) -> None:
        self._prefill.record(tokens, sequences, waited=waited)
        for offloader in self._offloaders.values():
            offloader.confirm()

    def end_step(self, *, is_idle: bool) -> None:
        for offloader in self._offloaders.values():
            if is_idle:
                offloader.confirm()
            offloader.write()
            if self._host and self._tiers.copies_ahead:
                is_slots = offloader.group is Group.SLOTS
                offloader.copy_ahead(len(self.running) if is_slots else 2 * self._step_pages)
        self._poll()
        if is_idle and self._queue and (self._restores or self._views):
            time.sleep(_NAP)

    def flush(self, timeout: float) -> None:
        deadline = self._clock() + timeout
        while self._clock() < deadline and (
            self._queue or any(offloader.has_writes for offloader in self._offloaders.values())
        ):
            self.end_step(is_idle=True)
            time.sleep(_NAP)

    def tier_stats(self) -> dict[str, TierStats]:
        stats, ranks = {}, self._tiers.ranks
        if self._host:
            pools = [(each.host, each.block_bytes * ranks) for each in self._offloaders.values()]
            size = sum(pool.size * block for pool, block in pools)
            used = sum(pool.cached * block for pool, block in pools)
            stats["host"] = self._stats(self._host, size, used, "")
        if self._disk and (disk := self._tiers.disk):
            usage = self._tiers.transfers.disk_usage()
            shared_id = usage.folder_id and f"{usage.folder_id}:{disk.identity}"
            found = self._stats(self._disk, disk.size, usage.used, shared_id)
            restores = found.restores and not self._disk_hangs
            stats["disk"] = found._replace(
                evictions=usage.evictions, restores=restores, folder_id=usage.folder_id
            )
        return stats

    def _stats(self, tier: Tier, size: int, used: int, shared_id: str) -> TierStats:
        ranks = self._tiers.ranks
        return TierStats(
            size=size,
            used=used,
            tokens=int(size / ranks / self._token_bytes),
            restores=tier.cost.of(self._token_bytes) <= self._prefill.of(1),
            shared_id=shared_id,
            hit_tokens=tier.hit_tokens,
            loaded_bytes=tier.loaded_bytes * ranks,
            stored_bytes=tier.stored_bytes * ranks,
            evictions=tier.evictions,
            failures=tier.failures,
            dropped=tier.dropped,
        )

    def _poll(self) -> None:
        self._queue.poll()
        read = max(each.chunk * each.block_bytes for each in self._offloaders.values())
        worth = min(read / self._token_bytes, self._step_pages * self.page_size)
        silence = self._queue.silence(self._previous_start)
        self._disk_hangs = silence > _PATIENCE + self._prefill.of(worth)
        if self._disk_hangs:
            self._warn_of_slow_disk()

    def _warn_of_slow_disk(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("The disk cache is slower than computing, and is passed over while it is")

    def _view(self, sequence: Sequence, resident: int) -> _DiskView | None:
        """The first call asks the disk, even for a prefix that the device has: that is a use."""
        if self._disk and sequence not in self._views:
            limit = sequence.first_wanted // self.page_size
            keys = sequence.page_hashes(range(limit), self.page_size)
            waits = self._is_quicker(self._queue.lookups.of(limit), limit - resident)
            patience = _PATIENCE if waits and resident < limit else 0.0
            view = self._views[sequence] = _DiskView(patience, self._clock())
            if keys and not self._disk_hangs:
                view.unanswered = 1
                if self._full_pages:
                    self._full_pages.find(keys, partial(self._ask_others, view, keys, resident))
                else:
                    self._ask_others(view, keys, resident, set(keys))
        return self._views.get(sequence)

    def _ask_others(
        self, view: _DiskView, keys: list[bytes], resident: int, pages: set[bytes]
    ) -> None:
        """Snapshots and windows are of use only as far as there are pages."""
        view.answer(Group.PAGES, pages)
        reach = self._leading_pages(keys, pages)
        for group, offloader in self._at_stops.items():
            if wanted := keys[group.restored_from(min(resident, reach)).start : reach]:
                view.unanswered += 1
                offloader.find(wanted, partial(view.answer, offloader.group))
        view.asked_at = self._clock()
        if reach <= resident:
            view.patience = 0.0

    def _leading_pages(self, keys: list[bytes], on_disk: Container[bytes]) -> int:
        if not self._full_pages:
            return len(keys)
        return len(list(takewhile(partial(self._full_pages.has, on_disk), keys)))

    def _furthest(self, sequence: Sequence, known: int, on_disk: dict[Group, set[bytes]]) -> int:
        """The last boundary that every group can restore, if that is quicker than from `known`."""

        def can_restore(boundary: int) -> bool:
            return all(
                offloader.has(on_disk.get(offloader.group, ()), key)
                for group, offloader in self._at_stops.items()
                for key in group.keys(sequence, boundary)
            )

        keys = sequence.page_hashes(range(sequence.first_wanted // self.page_size), self.page_size)
        boundary = self._leading_pages(keys, on_disk.get(Group.PAGES, ()))
        if self._full_pages:
            self._checkpoints.mark(sequence, boundary)  # An earlier request diverged here.
        while boundary > known and not can_restore(boundary):
            boundary -= 1
        if boundary <= known:
            return known
        extra = self._loading_time(sequence, boundary) - self._loading_time(sequence, known)
        return boundary if self._is_quicker(extra, boundary - known) else known

    def _loading_time(self, sequence: Sequence, boundary: int) -> float:
        from_host = from_disk = 0
        for group, offloader in self._offloaders.items():
            lacking = [key for key in group.keys(sequence, boundary) if key not in offloader.device]
            kept = sum(key in offloader.host for key in lacking)
            from_host += kept * offloader.block_bytes
            from_disk += (len(lacking) - kept) * offloader.block_bytes
        tiers = (self._host, from_host), (self._disk, from_disk)
        return sum(tier.cost.of(size) for tier, size in tiers if tier)

    def _is_quicker(self, seconds: float, pages: float) -> bool:
        return seconds <= self._prefill.of(pages * self.page_size) + _SLACK

    def _take(self, sequence: Sequence, needs: dict[CacheGroup, list[bytes]]) -> list[list[int]]:
        if all(group.pool.count_leading(keys) == len(keys) for group, keys in needs.items()):
            return super()._take(sequence, needs)
        restore = self._restores[sequence] = _Restore(self._resident(sequence)[1])
        taken = []
        for group, keys in needs.items():
            if offloader := self._offloaders.get(group):
                blocks, restore.loads[offloader] = offloader.load(keys)
            else:  # Nominal pages, which hold nothing.
                blocks = [group.pool.insert(group.pool.allocate(), key) for key in keys]
            taken.append(blocks)
        return taken

    def _continue(self, sequence: Sequence, restore: _Restore) -> None:
        loads, view = restore.loads.items(), self._views.get(sequence)
        if any(load.failed for _, load in loads):
            if view:
                for offloader, load in loads:
                    view.keys[offloader.group] -= load.failed
            self.release(sequence)
        elif not any(load.missing for _, load in loads):
            del self._restores[sequence]
            self._count_hit(restore, boundary := sequence.computed // self.page_size)
            self._protect(sequence, boundary)
            if view and not view.unanswered:  # The host tier may have had what the disk lost.
                self._write_pages(sequence, view, range(boundary))
        elif self._disk and view and self._is_too_slow(sequence, restore, self._disk):
            self._disk.failures += sum(load.owed for _, load in loads)
            self._warn_of_slow_disk()
            view.keys.clear()
            self.release(sequence)
        else:
            for offloader, load in loads:
                offloader.read(load)

    def _is_too_slow(self, sequence: Sequence, restore: _Restore, disk: Tier) -> bool:
        """Whether what the disk still owes would come sooner by computing."""
        owed = sum(offloader.block_bytes * load.owed for offloader, load in restore.loads.items())
        if not owed or self._disk_hangs:
            return owed > 0
        pages = sequence.computed // self.page_size - restore.start
        if not self._at_stops:  # Those that have arrived are of use as they are.
            pages = sum(len(load.missing) for load in restore.loads.values())
        return not self._is_quicker(disk.cost.of(owed), pages)

    def _count_hit(self, restore: _Restore, reached: int) -> None:
        """The tiers share the tokens as they did the bytes."""
        from_host = sum(load.from_host for load in restore.loads.values())
        from_disk = sum(load.from_disk for load in restore.loads.values())
        pages = max(0, reached - restore.start)
        host_pages = pages * from_host // max(1, from_host + from_disk)
        if self._host:
            self._host.hit_tokens += host_pages * self.page_size
        if self._disk and from_disk:
            self._disk.hit_tokens += (pages - host_pages) * self.page_size

    def _limit_step(self, sequence: Sequence, end: int) -> int:
        """A snapshot exists only where a step ends on a boundary."""
        end = super()._limit_step(sequence, end)
        if Group.SLOTS in self._movable and (view := self._views.get(sequence)):
            stop = end // self.page_size
            if (
                stop >= self._next_stop(sequence, view)
                and stop * self.page_size > sequence.computed
            ):
                return stop * self.page_size
        return end

    def _protect(self, sequence: Sequence, boundary: int) -> None:
        super()._protect(sequence, boundary)
        if view := self._views.get(sequence):
            self._write_stop(sequence, view, boundary)

    def _next_stop(self, sequence: Sequence, view: _DiskView) -> int:
        return view.last_stop + max(_CLOSEST_STOPS, sequence.length // _STOPS) // self.page_size

    def _write_stop(self, sequence: Sequence, view: _DiskView, boundary: int) -> None:
        """Give the disk the snapshot and the window of a boundary, if the device has both."""
        if all(group.can_restore(sequence, boundary) for group in self._at_stops):
            view.last_stop = max(view.last_stop, boundary)
            for group, offloader in self._at_stops.items():
                keys, given = group.keys(sequence, boundary), view.keys[offloader.group]
                offloader.write_later(keys, given)
                given.update(keys)

    def _write_pages(self, sequence: Sequence, view: _DiskView, pages: range) -> None:
        if self._full_pages:
            parent = sequence.page_hash(pages.start - 1, self.page_size) if pages.start else b""
            keys = sequence.page_hashes(pages, self.page_size)
            self._full_pages.write_later(keys, view.keys[Group.PAGES], parent)
