"""Tiers under the simulated engine. Each transfer happens as late as its contract allows."""

import random
from collections import deque
from functools import partial

from tailrace.worker.engine.cache.speed import PrefillCost
from tailrace.worker.engine.cache.tiered import TieredCacheManager, Tiers
from tailrace.worker.models.interface import Capacity, Footprint
from tailrace.worker.models.offload.interface import Action, DiskCache, DiskUsage, Group, Outcome
from tests.worker.engine.simulation import PAGE, require, simulate

BLOCK = 2**20  # Bytes.
TOKEN_TIME = 0.01  # Seconds.


class SimulatedTransfers:
    """`disk` maps a group and a key to a block's cells, or to `None` if it is damaged."""

    def __init__(self, disk, seed, eagerness):
        self.disk, self.world = disk, None
        self.host = {}
        self.hung = set()  # Actions.
        self.seconds = dict.fromkeys(Action, 0.0)  # For each block.
        self.started = []
        self.fences = 0
        self.delay = 1  # Only one poll in so many sees anything.
        self._polls = 0
        self._copies, self._writes, self._reads = deque(), deque(), deque()
        self._ended = []
        self._random, self._eagerness = random.Random(seed), eagerness

    def start(self, transfer):
        self.started.append(transfer)
        if transfer.action in (Action.TO_HOST, Action.TO_DEVICE):
            self._copies.append(transfer)
        else:
            is_read = transfer.action in (Action.READ, Action.FIND)
            (self._reads if is_read else self._writes).append(transfer)

    def fence(self):
        self.fences += 1
        while self._copies:
            self._run(self._copies.popleft())

    def poll(self):
        self._polls += 1
        if self._polls % self.delay:
            return []
        for queue in (self._copies, self._writes, self._reads):
            while queue and queue[0].action not in self.hung:
                if self._random.random() >= self._eagerness:
                    break
                self._run(queue.popleft())
        ended, self._ended = self._ended, []
        return ended

    def disk_usage(self):
        return DiskUsage("folder", len(self.disk) * BLOCK, 0)

    def _run(self, transfer):
        count = len(transfer.keys or transfer.host)
        done = [self._move(transfer, index) for index in range(count)]
        self._ended.append(Outcome(transfer.number, done, count * self.seconds[transfer.action]))

    def _move(self, transfer, index):
        group, memory = transfer.group, self.world.memory
        name = transfer.keys and (group, transfer.keys[index])
        host = transfer.host and (group, transfer.host[index])
        match transfer.action:
            case Action.TO_HOST:
                self.host[host] = [memory.get(c) for c in _cells(group, transfer.device[index])]
            case Action.TO_DEVICE:
                cells = _cells(group, transfer.device[index])
                memory.update(zip(cells, self.host[host], strict=True))
            case Action.WRITE:
                require(bool(transfer.parents) == (group is Group.PAGES), "a page has no parent")
                parent = transfer.parents and transfer.parents[index]
                if parent and (group, parent) not in self.disk:
                    return False
                self.disk.setdefault(name, self.host[host])
            case Action.DISCARD:
                self.disk.pop(name, None)
            case Action.FIND:
                return name in self.disk
            case Action.READ:  # A damaged block stays, as in a folder that cannot be written.
                self.host[host] = self.disk.get(name)
                return self.host[host] is not None
        return True


def _cells(group, block):
    return [("slot", block)] if group is Group.SLOTS else [(group, block, i) for i in range(PAGE)]


class TieredWorld:
    """A `Simulation` with tiers, and a clock that each of its steps moves on."""

    def __init__(self, mix, *, host=0, staging=8, disk=None, seed=0, eagerness=1.0, **options):
        self.transfers = SimulatedTransfers(disk, seed, eagerness)
        self.now = 0.0
        sizes = [BLOCK * (kind in mix) for kind in ("full", "window", "slots")]
        tiers = Tiers(
            self.transfers,
            Footprint(*sizes),
            Capacity(*((host or staging) * bool(size) for size in sizes)),
            keeps_host=host > 0,
            disk=None if disk is None else DiskCache("", 2**40, "model"),
            prefill=PrefillCost(100, 100 * TOKEN_TIME, lambda: self.now),
            copies_ahead=options.get("runs_ahead", False),
            clock=lambda: self.now,
        )
        self.simulation = simulate(mix, manager=partial(TieredCacheManager, tiers), **options)
        self.transfers.world = self.simulation
        self.engine, self.add = self.simulation.engine, self.simulation.add

    def step(self):
        batch = self.simulation.step()
        self.now += TOKEN_TIME * max(1, sum(end - start for _, start, end in batch))
        return batch

    def finish(self):
        for _ in range(5000):
            if not self.engine.has_sequences:
                assert self.engine.stats().free_pages == self.engine.stats().pages
                return
            self.step()
        raise AssertionError("a sequence starves")

    def settle(self):
        """Lets the writes end."""
        self.finish()
        for _ in range(60):
            self.step()

    def ask(self, prompt, count=1, **fields):
        added = self.add(prompt, count, **fields)
        self.settle()
        return added

    def stats(self, tier):
        return self.engine.tier_stats()[tier]
