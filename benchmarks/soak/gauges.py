"""What is measured, and how far each may grow."""

from dataclasses import dataclass

import psutil
from redis import Redis

from benchmarks.memory import MIB, own_memory
from tailrace.protocol.queue.cell import Keys
from tests.support.processes import RedisServer

PREFIX_MINUTES = 10  # How long Redis remembers the worker of a prefix. No flag shortens it.


@dataclass(frozen=True)
class Gauge:
    name: str
    limit: float  # The growth allowed after warm-up.
    share: float = 0  # Of the level, which is allowed as well.
    fills_for: float = 0  # Minutes in which it must grow.
    fills_by: int = 0  # The same, in requests.
    by_floor: bool = False  # Its lowest sample is judged, in place of the median.


GAUGES = (
    Gauge("gateway MiB", 2),
    # The first 750 requests fill its KV cache and its 64 cached grammars.
    # Between two trims of its heap it rises with the largest step. A leak would lift the floor.
    Gauge("worker MiB", 5, fills_by=750, by_floor=True),
    Gauge("Redis MiB", 1, fills_for=PREFIX_MINUTES),
    # A count of what expires follows the rate of requests, and one batch adds some 40.
    Gauge("prefix keys", 100, share=0.1, fills_for=PREFIX_MINUTES),
    Gauge("other keys", 100, share=0.1),
    # Pools of connections grow to the busiest moment so far, and up to 32 exchanges are open.
    Gauge("gateway fds", 48),
    Gauge("worker fds", 4),
    Gauge("Redis fds", 16),
)


@dataclass(frozen=True)
class Sample:
    minute: float
    requests: int
    values: tuple[float, ...]  # One for each of the gauges.


class Meter:
    def __init__(self, gateway: int, worker: int, redis: RedisServer, keys: Keys) -> None:
        self._processes = [psutil.Process(pid) for pid in (gateway, worker, redis.popen.pid)]
        self._redis = redis.client
        self._prefixes = f"{keys.prefix}prefix:".encode()

    def read(self, minute: float, requests: int) -> Sample:
        own = [own_memory(process.pid) / MIB for process in self._processes[:2]]
        # Before KEYS, whose reply takes memory too.
        used = self._redis.info("memory")["used_memory"] / MIB
        keys = self._redis.keys()  # DBSIZE counts expired keys until Redis comes across them.
        prefixes = sum(key.startswith(self._prefixes) for key in keys)
        files = [process.num_fds() for process in self._processes]
        return Sample(minute, requests, (*own, used, prefixes, len(keys) - prefixes, *files))


def leftovers(redis: Redis, keys: Keys) -> dict[str, int]:
    """The bytes of each key, but for those of prefixes that will expire in time."""
    left = {}
    for key in map(bytes.decode, redis.keys()):
        name, lifetime = key.removeprefix(keys.prefix), redis.ttl(key)
        if not name.startswith("prefix:") or lifetime == -1 or lifetime > 60 * PREFIX_MINUTES:
            left[name] = redis.memory_usage(key, samples=0) or 0
    return left
