"""The kinds of fault, and the order in which they strike. Each ends once its victim is whole."""

import asyncio
import contextlib
import datetime
import signal
import subprocess
from collections import Counter
from functools import partial

from tests.support.chaos.servers import until

FAILOVER = "fail over, losing writes"
RESHARD = "move a slot"
_AT_ONCE = 3
_AHEAD = 8  # Faults that may pass one which waits for its victims.
_SKEWS = (2, 45, 3600, 12 * 3600)  # Seconds.
_SKEWS_OF_REDIS = (2, 45, 300)  # A jump of over --stream-retention expires streams that just ended.


class Faults:
    """Strikes up to three victims at a time, never one that has yet to recover."""

    def __init__(self, network, shards, gateways, workers, rng, spares_suspects):
        """The first worker has a disk cache, and the last has two ranks.

        Four workers that die under one job make it a dead letter, as if it had killed them. With
        `spares_suspects`, no worker is struck while a job is halfway there.
        """
        self.struck = Counter()
        self._network, self._rng = network, rng
        self._shards, self._spared = shards, set(workers if spares_suspects else ())
        self._busy, self._running = set(), 0
        self._recovered = asyncio.Event()
        self._election = asyncio.Lock()  # With two of three masters dead, there could be none.
        each_worker, each_gateway, each_shard = (
            [[victim] for victim in group] for group in (workers, gateways, shards)
        )
        # For each kind: what it does, and its choices of victims.
        self.kinds = {
            "kill a worker": (partial(self._end, signal.SIGKILL), each_worker),
            "drain a worker": (partial(self._end, signal.SIGTERM), each_worker),
            "freeze a worker": (self._freeze, each_worker),
            "kill a rank": (partial(self._end_rank, signal.SIGKILL), each_worker[-1:]),
            "stop a rank": (partial(self._end_rank, signal.SIGSTOP), each_worker[-1:]),
            "fill a worker's disk": (self._fill_disk, each_worker[:1]),
            "skew a worker's clock": (partial(self._skew_clock, _SKEWS), each_worker),
            "kill a gateway": (partial(self._end, signal.SIGKILL), each_gateway),
            "drain a gateway": (partial(self._end, signal.SIGTERM), each_gateway),
            "skew a gateway's clock": (partial(self._skew_clock, _SKEWS), each_gateway),
            "kill both gateways and a worker": (
                partial(self._end, signal.SIGKILL),
                [[*gateways, worker] for worker in workers],
            ),
            "reset a gateway's connections": (self._reset_connections, each_gateway),
            "partition a host": (partial(self._partition, 2), each_worker + each_gateway),
            "partition a host one way": (partial(self._partition, 1), each_worker + each_gateway),
            "lose packets": (self._lose_packets, each_worker + each_gateway + each_shard),
            "delay packets": (self._delay_packets, each_worker + each_gateway + each_shard),
            "partition Redis": (partial(self._partition, 2), each_shard),
            "partition Redis one way": (partial(self._partition, 1), each_shard),
            "reset Redis's connections": (self._reset_connections, each_shard),
            "restart Redis": (self._restart_redis, each_shard),
            "freeze Redis": (self._freeze, each_shard),
            "fill Redis's disk": (self._fill_disk_of_redis, each_shard),
            "skew Redis's clock": (partial(self._skew_clock, _SKEWS_OF_REDIS), each_shard),
            "hand over to a replica": (self._hand_over, each_shard),
            FAILOVER: (self._fail_over, each_shard),
        }
        if len(shards) > 1:
            self.kinds[RESHARD] = self._reshard, [shards]

    async def take_one_of(self, names):
        """Removes the first whose victims are free, once there is one, and returns it to be run."""
        while True:
            for name in names[:_AHEAD] if self._running < _AT_ONCE else ():
                fault, choices = self.kinds[name]
                if free := [victims for victims in choices if self._busy.isdisjoint(victims)]:
                    victims = self._rng.choice(free)
                    names.remove(name)
                    self._busy.update(victims)
                    self._running += 1
                    return partial(self._strike, name, fault, victims)
            self._recovered.clear()
            await self._recovered.wait()

    async def _strike(self, name, fault, victims):
        for victim in victims:
            await victim.ready()
        if self._spared.intersection(victims):
            await until(self._has_no_suspect)
        note(name, victims, "strikes")
        await fault(*victims)
        for victim in victims:
            await victim.ready()
        note(name, victims, "is over")
        self.struck[name] += 1
        self._busy.difference_update(victims)
        self._running -= 1
        self._recovered.set()

    async def _has_no_suspect(self):
        for shard in self._shards:
            client = shard.master.client
            for key in await client.keys("tailrace:*:job:*"):
                strikes, state = await client.hmget(key, "strikes", "state")
                if int(strikes or 0) >= 2 and state != "ended":
                    return False
        return True

    async def _last(self):
        """Mostly short, but up to more than a lease and every timeout of Redis's."""
        await asyncio.sleep(self._rng.triangular(0.3, 5, 0.3))

    async def _end(self, number, *services):
        await asyncio.gather(*(service.end(number) for service in services))

    async def _end_rank(self, number, worker):
        await worker.end(number, in_follower=True)

    async def _freeze(self, victim):
        victim.signal(signal.SIGSTOP)
        await self._last()
        victim.signal(signal.SIGCONT)

    async def _fill_disk(self, victim):
        with victim.host.full_disk():
            await self._last()

    async def _fill_disk_of_redis(self, shard):
        master = shard.master
        await self._fill_disk(shard)
        await master.rewrite_file()

    async def _skew_clock(self, skews, victim):
        """It jumps, and later jumps back."""
        host = victim.host
        host.skew_clock(self._rng.choice((-1, 1)) * self._rng.choice(skews))
        await self._last()
        host.skew_clock(0)

    async def _reset_connections(self, victim):
        command = ["ss", "-N", victim.host.name, "--kill", "--tcp", "state", "established"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    async def _partition(self, directions, victim):
        """From all other hosts, or from half of them."""
        others = self._network.others(victim.host)
        others = self._rng.sample(others, len(others) // self._rng.choice((1, 2)))
        ways = [([victim.host], others), (others, [victim.host])]
        with contextlib.ExitStack() as cuts:
            for senders, receivers in self._rng.sample(ways, directions):
                cuts.enter_context(self._network.cut(senders, receivers))
            await self._last()

    async def _lose_packets(self, victim):
        share = self._rng.uniform(0.05, 0.3)
        with self._network.impair(victim.host, lambda: None if self._rng.random() < share else 0):
            await self._last()

    async def _delay_packets(self, victim):
        """Unevenly, so they also change places."""
        delay = self._rng.uniform(0.05, 0.5)
        with self._network.impair(victim.host, lambda: delay * self._rng.uniform(0.8, 1.2)):
            await self._last()

    async def _restart_redis(self, shard):
        shard.master.kill()
        await asyncio.sleep(self._rng.uniform(0, 2))
        shard.master.start()

    async def _hand_over(self, shard):
        await shard.hand_over()
        await shard.ready(planned=True)

    async def _fail_over(self, shard):
        """The replica misses the master's last writes."""
        async with self._election:
            with self._network.cut([shard.host], [shard.replica.host]):
                await asyncio.sleep(self._rng.uniform(0.1, 1))
                shard.master.kill()
                await self._reset_connections(shard.replica)  # Or they would arrive late.
            await shard.replace_dead_master()

    async def _reshard(self, *shards):
        """From the master that has the most slots in use to the one that has the fewest."""
        slots = {shard: await shard.busy_slots() for shard in shards}
        shuffled = self._rng.sample(shards, len(shards))
        target, *_, source = sorted(shuffled, key=lambda shard: len(slots[shard]))
        await source.give(self._rng.choice(sorted(slots[source])), target)


def note(name, victims, verb):
    """In the form of the servers' own times, to be read beside their logs."""
    now = datetime.datetime.now(datetime.UTC)
    print(f"{now:%T.%f} {name} ({', '.join(x.host.name for x in victims)}) {verb}", flush=True)
