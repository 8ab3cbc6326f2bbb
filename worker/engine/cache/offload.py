"""The blocks of one cache group in host memory, and on their way to and from the disk.

The host tier takes a block as it leaves the device, and so adds to the device's cache instead of
repeating it. The disk takes a block as soon as it is full, since a worker may die at any time.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from tailrace.worker.engine.cache.pool import BlockPool
from tailrace.worker.engine.cache.speed import Clock, TransferCost
from tailrace.worker.models.offload.interface import Action, Group, Outcome, Transfer, Transfers

_CHUNK = 32 * 2**20  # Bytes of one read or write.
_MOST_READING, _MOST_WRITING = 8, 32  # Chunks. A lookup waits behind the reads.
_EVICTED_AT_ONCE = 4  # Chunks in one copy, so that its first blocks are soon known to be free.
_TRIAL_KEYS = 256


@dataclass
class Tier:
    """What one tier has done for all groups, and how fast it loads. Bytes are one rank's."""

    cost: TransferCost
    hit_tokens: int = 0
    loaded_bytes: int = 0
    stored_bytes: int = 0
    evictions: int = 0
    failures: int = 0
    dropped: int = 0


class TransferQueue:
    """The transfers that are under way, and what follows each."""

    def __init__(self, transfers: Transfers, clock: Clock) -> None:
        self.lookups = TransferCost(_TRIAL_KEYS, clock)
        self._transfers = transfers
        self._clock = clock
        self._numbers = itertools.count()
        self._open: dict[int, Callable[[Outcome], None]] = {}
        self._awaited: set[int] = set()  # Lookups and reads.
        self._answered = 0.0

    def __bool__(self) -> bool:
        return bool(self._open)

    def silence(self, now: float) -> float:
        """For how many seconds the disk has owed an answer, and given none."""
        return now - self._answered if self._awaited else 0.0

    def start(
        self,
        action: Action,
        group: Group,
        then: Callable[[Outcome], None],
        *,
        device: Iterable[int] = (),
        host: Iterable[int] = (),
        keys: Iterable[bytes] = (),
        parents: Iterable[bytes] = (),
    ) -> None:
        number = next(self._numbers)
        self._open[number] = then
        if action in (Action.FIND, Action.READ):
            if not self._awaited:
                self._answered = self._clock()
            self._awaited.add(number)
        blocks = list(device), list(host), list(keys), list(parents)
        self._transfers.start(Transfer(number, action, group, *blocks))

    def poll(self) -> None:
        while self._open and (outcomes := self._transfers.poll()):
            for outcome in outcomes:
                if outcome.number in self._awaited:
                    self._awaited.remove(outcome.number)
                    self._answered = self._clock()
                self._open.pop(outcome.number)(outcome)


@dataclass(eq=False)
class Load:
    """The blocks of one group that a sequence holds on the device, and waits to have filled."""

    missing: dict[bytes, int]  # By key.
    unread: list[bytes]  # Those to come from the disk that have not been asked for.
    owed: int  # How many the disk has yet to deliver.
    failed: set[bytes] = field(default_factory=set)
    from_host: int = 0  # Bytes that have arrived.
    from_disk: int = 0
    is_cancelled: bool = False


class Offloader:
    """Moves one group's blocks between its pool on the device and the tiers.

    A block in `host` is held while a transfer uses it. It is protected unless the device has it
    too, and has no key if it is only passing to or from the disk.
    """

    def __init__(
        self,
        group: Group,
        device: BlockPool,
        host_blocks: int,
        block_bytes: int,
        queue: TransferQueue,
        host_tier: Tier | None,
        disk_tier: Tier | None,
    ) -> None:
        self.group = group
        self.device = device
        self.host = BlockPool(host_blocks)
        self.block_bytes = block_bytes
        self.chunk = max(1, _CHUNK // block_bytes)
        self.reused: set[int] = set()  # Device blocks that were let go while a copy uses them.
        self._queue = queue
        self._host_tier, self._disk_tier = host_tier, disk_tier
        self._leaving: deque[tuple[bytes, int, int]] = deque()  # Key, device block, host block.
        self._copying = Counter[int]()  # Device blocks that copies use.
        self._evicted = 0  # Since the last copies ahead of eviction.
        # Blocks for the disk, in order, each with the key of the page before it.
        self._unconfirmed: dict[bytes, bytes] = {}
        self._unwritten: dict[bytes, bytes] = {}  # All are on the device.
        self._writing: dict[bytes, int] = {}  # Their host blocks.
        self._staged = Counter[Action]()  # Host blocks that reads and writes hold.
        device.on_eviction = self._leave_device
        self.host.on_eviction = self._leave_host

    @property
    def has_writes(self) -> bool:
        return bool(self._unconfirmed or self._unwritten or self._staged[Action.WRITE])

    def has(self, on_disk: Container[bytes], key: bytes) -> bool:
        return key in self.device or key in self.host or key in on_disk

    def copy_out(self) -> None:
        """Start the copies of the blocks that were evicted, before anything overwrites them."""
        while count := min(len(self._leaving), _EVICTED_AT_ONCE * self.chunk):
            keys, device, host = zip(*(self._leaving.popleft() for _ in range(count)), strict=True)
            then = partial(self._kept, keys, device, host)
            self._queue.start(Action.TO_HOST, self.group, then, device=device, host=host)

    def copy_ahead(self, count: int) -> None:
        """Copy the blocks that are next to be evicted, so that no step has to wait for that."""
        count = min(count, self.host.size // 4)
        if self._evicted > count // 4:
            self._evicted = 0
            for key, block, is_protected in self.device.next_evicted(count):
                self._keep(key, block, is_protected)
            self.copy_out()

    def write_later(
        self, keys: list[bytes], on_disk: Container[bytes], parent: bytes = b""
    ) -> None:
        """Write those of these consecutive blocks that the disk lacks, after `confirm`."""
        pairs = zip(keys, [parent, *keys], strict=False)
        self._unconfirmed.update(pair for pair in pairs if pair[0] not in on_disk)

    def confirm(self) -> None:
        """The steps that filled the blocks to be written have not failed."""
        for key, parent in self._unconfirmed.items():
            if key in self.device and key not in self._writing:
                self._unwritten[key] = parent
        self._unconfirmed.clear()

    def write(self) -> None:
        """Start as many writes as there is room for. The others wait on the device."""
        while self._unwritten and (room := self._room(Action.WRITE, _MOST_WRITING)):
            keys = list(itertools.islice(self._unwritten, room))
            device, host = list(map(self.device.block_of, keys)), self._stage(Action.WRITE, keys)
            parents = {key: self._unwritten.pop(key) for key in keys}
            self._writing.update(zip(keys, host, strict=True))
            self._copying.update(device)
            then = partial(self._write_staged, parents, device, host)
            self._queue.start(Action.TO_HOST, self.group, then, device=device, host=host)

    def find(self, keys: list[bytes], then: Callable[[set[bytes]], None]) -> None:
        """Passes on those that the disk has. Of a prefix's pages, it gets the others again."""

        def found(outcome: Outcome) -> None:
            self._queue.lookups.record(len(keys), outcome.seconds)
            on_disk = set(itertools.compress(keys, outcome.done))
            if self.group is Group.PAGES:
                self.write_later(keys, on_disk)
            then(on_disk)

        self._queue.start(Action.FIND, self.group, found, keys=keys)

    def load(self, keys: list[bytes]) -> tuple[list[int], Load]:
        """A device block for each key. Those that the device lacks are filled from a tier."""
        self.copy_out()  # Until its copy starts, a block may yet be taken from the host tier.
        # All are held first, or making room for one could evict another.
        blocks = {key: self.device.share(key) for key in keys if key in self.device}
        lacking = [key for key in keys if key not in blocks]
        kept = {key: self.host.share(key) for key in lacking if key in self.host}
        missing = {key: self.device.allocate() for key in lacking}
        blocks |= missing
        unread = [key for key in lacking if key not in kept]
        load = Load(missing, unread, len(unread))
        self.copy_out()
        if kept:
            self._copy_in(load, list(kept), list(kept.values()), from_disk=False)
        self.read(load)
        return [blocks[key] for key in keys], load

    def read(self, load: Load) -> None:
        """Start as many reads as there is room for."""
        while load.unread and (room := self._room(Action.READ, _MOST_READING)):
            keys, load.unread = load.unread[:room], load.unread[room:]
            host = self._stage(Action.READ, keys)
            then = partial(self._read_staged, load, keys, host)
            self._queue.start(Action.READ, self.group, then, host=host, keys=keys)

    def cancel(self, load: Load) -> None:
        """Its device blocks may be reused from now on."""
        load.is_cancelled = True
        self.reused.update(block for block in load.missing.values() if block in self._copying)

    def discard(self, keys: list[bytes]) -> None:
        for key in keys:
            self.host.evict(key)
            self._unwritten.pop(key, None)
            self._writing.pop(key, None)
        if self._disk_tier and keys:
            self._queue.start(Action.DISCARD, self.group, lambda _: None, keys=keys)

    def _leave_device(self, key: bytes, block: int, is_protected: bool) -> None:
        self._evicted += 1
        if self._disk_tier and key in self._unwritten:
            del self._unwritten[key]
            self._disk_tier.dropped += 1
        self._keep(key, block, is_protected)
        if block in self._copying:
            self.reused.add(block)

    def _leave_host(self, key: bytes, block: int, is_protected: bool) -> None:
        assert self._host_tier
        self._host_tier.evictions += is_protected

    def _keep(self, key: bytes, block: int, is_protected: bool) -> None:
        """Most snapshots and window pages lie where no request will start, and are let go."""
        if not (self._host_tier and (is_protected or self.group is Group.PAGES)):
            return
        if key not in self.host:
            if not self.host.available:
                self._host_tier.dropped += 1
                if not self._leaving:
                    return
                # A prefix leaves from its end, which is of no use without the rest.
                earliest, source, target = self._leaving.popleft()
                self._end_copy([source])
                self.host.evict(earliest)
                self.host.release([target])
            self._leaving.append((key, block, self.host.insert(self.host.allocate(), key)))
            self._copying[block] += 1
        self.host.protect(key)

    def _kept(
        self, keys: Sequence[bytes], device: Sequence[int], host: Sequence[int], outcome: Outcome
    ) -> None:
        assert self._host_tier
        self._end_copy(device)
        self._host_tier.stored_bytes += sum(outcome.done) * self.block_bytes
        for key in _failed(keys, outcome):
            self.host.evict(key)
            self._host_tier.dropped += 1
        self.host.release(host)

    def _end_copy(self, device: Iterable[int]) -> None:
        for block in device:
            self._copying[block] -= 1
            if not self._copying[block]:
                del self._copying[block]
                self.reused.discard(block)

    def _room(self, action: Action, chunks: int) -> int:
        """Reads and writes each keep to half of host memory, so neither can stop the other."""
        most = min(self.host.size // 2, chunks * self.chunk)
        return min(self.chunk, self.host.available, most - self._staged[action])

    def _stage(self, action: Action, keys: list[bytes]) -> list[int]:
        self._staged[action] += len(keys)
        return [self.host.allocate() for _ in keys]

    def _unstage(self, action: Action, host: list[int]) -> None:
        self._staged[action] -= len(host)
        self.host.release(host)

    def _write_staged(
        self, parents: dict[bytes, bytes], device: list[int], host: list[int], outcome: Outcome
    ) -> None:
        self._end_copy(device)
        copied = itertools.compress(zip(parents, host, strict=True), outcome.done)
        sound = {key: block for key, block in copied if self._writing.get(key) == block}
        then = partial(self._written, list(parents), host)
        if sound:
            before = [parents[key] for key in sound] if self.group is Group.PAGES else []
            self._queue.start(
                Action.WRITE, self.group, then, host=sound.values(), keys=sound, parents=before
            )
        else:
            then(outcome._replace(done=[]))

    def _written(self, keys: list[bytes], host: list[int], outcome: Outcome) -> None:
        assert self._disk_tier
        self._disk_tier.stored_bytes += sum(outcome.done) * self.block_bytes
        self._disk_tier.dropped += len(keys) - sum(outcome.done)
        for key, block in zip(keys, host, strict=True):
            if self._writing.get(key) == block:
                del self._writing[key]
        self._unstage(Action.WRITE, host)

    def _read_staged(
        self, load: Load, keys: list[bytes], host: list[int], outcome: Outcome
    ) -> None:
        assert self._disk_tier
        load.owed -= len(keys)
        self._disk_tier.cost.record(len(keys) * self.block_bytes, outcome.seconds)
        self._disk_tier.failures += len(failed := _failed(keys, outcome))
        load.failed.update(failed)
        if load.is_cancelled or load.failed:
            self._unstage(Action.READ, host)
        else:
            self._copy_in(load, keys, host, from_disk=True)

    def _copy_in(self, load: Load, keys: list[bytes], host: list[int], *, from_disk: bool) -> None:
        self._copying.update(device := [load.missing[key] for key in keys])
        then = partial(self._arrived, load, keys, host, from_disk)
        self._queue.start(Action.TO_DEVICE, self.group, then, device=device, host=host)

    def _arrived(
        self, load: Load, keys: list[bytes], host: list[int], from_disk: bool, outcome: Outcome
    ) -> None:
        tier, size = self._disk_tier if from_disk else self._host_tier, self.block_bytes
        assert tier
        self._end_copy(load.missing[key] for key in keys)
        # A read has counted these bytes already, and the copy adds to their time.
        tier.cost.record(0 if from_disk else len(keys) * size, outcome.seconds)
        tier.failures += len(failed := _failed(keys, outcome))
        load.failed.update(failed)
        for key in failed:
            self.host.evict(key)
        arrived = [] if load.is_cancelled else [key for key in keys if key not in load.failed]
        for key in arrived:
            block = load.missing.pop(key)
            if key not in self.device:  # Or another sequence has computed it meanwhile.
                self.device.insert(block, key)
            self.host.unprotect(key)
        tier.loaded_bytes += len(arrived) * size
        if from_disk:
            load.from_disk += len(arrived) * size
            self._unstage(Action.READ, host)
        else:
            load.from_host += len(arrived) * size
            self.host.release(reversed(host))


def _failed(keys: Sequence[bytes], outcome: Outcome) -> list[bytes]:
    return [key for key, done in zip(keys, outcome.done, strict=True) if not done]
