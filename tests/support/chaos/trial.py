"""One run, from inside the sandbox: starts the hosts, loads them, strikes, and reports."""

import asyncio
import json
import os
import random
import re
import signal
import time
import traceback
from collections import Counter
from pathlib import Path

from tests.support.chaos import servers
from tests.support.chaos.checker import batch_flaws, stream_flaws
from tests.support.chaos.clients import KEYS, MODEL, Clients, make_line, make_request
from tests.support.chaos.faults import FAILOVER, Faults
from tests.support.chaos.hosts import Network
from tests.support.chaos.servers import Service, until
from tests.support.forks import preload

_STREAMS_AT_ONCE, _BATCHES_AT_ONCE = 160, 16
_LINES_IN_A_BATCH = 50
_MOST_REQUESTS = 200  # Distinct ones.
_FAULTS_A_FAILOVER = 8  # In a run's last part. The first loses no write, so its usage is exact.
_OF_UNFINISHED_WORK = re.compile(
    r"}:(job|log|lanes?|ready|kept|held|due|tied|ended|lines|waiting|running|dead)\b"
)


class Trial:
    def __init__(self, folder, seed, spares_suspects):
        self._spares_suspects = spares_suspects
        self._folder, self._rng = folder, random.Random(seed)
        self._carried = Counter()
        self._cut_short = []  # Streams with an error, when each was sent and when it ended.
        self._flaws = []
        self._open_at_faults = 0

    async def run(self, redis, streams, lines, faults, kinds):
        await self._deploy({"one": servers.one_redis, "cluster": servers.cluster}[redis])
        await self._learn_answers(range(min(_MOST_REQUESTS, max(10, streams // 8))))
        first, rest = self._plan(kinds or list(self._faults.kinds), faults)
        streams_first, lines_first = (n * len(first) // len(first + rest) for n in (streams, lines))

        started = time.monotonic()
        await self._carry(range(streams_first), range(lines_first), first)
        is_usage_checked = await self._check_usage()
        await self._carry(range(streams_first, streams), range(lines_first, lines), rest)
        seconds = round(time.monotonic() - started)
        self._check_errors()
        await self._check_nothing_is_left()

        logs = (worker.host.log.read_bytes() for worker in self._workers)
        return {
            "redis": redis,
            **self._carried,
            "faults": self._faults.struck,
            "flaws": Counter(kind for kind, _ in self._flaws),
            "first flaws": dict(reversed(self._flaws)),
            "unplanned failovers": len(self._failovers),
            "streams ended by an error": Counter(seen.error for seen, *_ in self._cut_short),
            "streams open at faults": self._open_at_faults,
            "usage checked": is_usage_checked,
            "takeovers": sum(log.count(b'"job resumed"') for log in logs),
            "longest pause": round(self._clients.longest_pause, 1),
            "seconds": seconds,
            **self._clients.tally,
        }

    async def _deploy(self, start_redis):
        network = Network(self._folder)
        url, self._shards = await start_redis(network)
        gateways = [self._gateway(network.add(f"gateway{n}"), url) for n in range(2)]
        caching, plain, split = (network.add(f"worker{n}") for n in range(3))
        disk_cache = "--disk-cache", caching.disk / "blocks", "--disk-cache-size", "256MiB"
        self._workers = workers = [
            self._worker(caching, url, "--threads", 1, *disk_cache),
            self._worker(plain, url, "--threads", 1),
            self._worker(split, url, "--threads", 2, "--tensor-parallel-size", 2),
        ]
        self._supervisors = [asyncio.create_task(x.supervise()) for x in gateways + workers]
        for service in gateways + workers:
            await service.ready()
        self._faults = Faults(
            network, self._shards, gateways, workers, self._rng, self._spares_suspects
        )
        self._urls = [f"http://{gateway.host.address}:8000" for gateway in gateways], url

    def _gateway(self, host, url):
        keys = host.disk / "keys.toml"
        keys.write_text("".join(f'[{name}]\nkey = "{key}"\n' for name, key in KEYS.items()))
        options = ["--host", host.address, "--key-file", keys, "--grace-period", 1]
        return Service(host, "gateway listening", "gateway", "--redis-url", url, *options)

    def _worker(self, host, url, *options):
        options += ("--model", self._folder / "model", "--served-name", MODEL, "--dtype", "float32")
        options += ("--max-sequences", 96, "--kv-cache-size", "16MiB", "--grace-period", 0.2)
        return Service(host, "worker ready", "worker", "--redis-url", url, *options)

    async def _learn_answers(self, distinct):
        requests = [make_request(number, self._rng) for number in distinct]
        lines = [make_line(number, self._rng) for number in distinct]
        self._clients = clients = Clients(*self._urls, requests, lines)
        streams = [clients.stream(number, asyncio.Event()) for number in distinct]
        batch, *self._expected = await asyncio.gather(
            clients.batch(distinct, clients.run), *streams
        )
        self._responses = {int(x["custom_id"]): x["response"] for x in batch.results}
        assert [self._responses[n]["status_code"] for n in distinct] == [200] * len(distinct)
        assert not any(stream.error for stream in self._expected)
        clients.tally.clear()
        clients.longest_pause = 0.0

    def _plan(self, kinds, count):
        """The faults of the run's two parts."""
        names = [kinds[number % len(kinds)] for number in range(count or len(kinds))]
        self._rng.shuffle(names)
        names.sort(key=lambda name: name == FAILOVER)
        failovers = names.count(FAILOVER)
        cut = max(len(names) - _FAULTS_A_FAILOVER * failovers, (len(names) - failovers + 1) // 2)
        return names[:cut], self._rng.sample(names[cut:], len(names) - cut)

    async def _carry(self, streams, lines, faults):
        """Load and faults keep pace with each other: a fault strikes as its streams begin."""
        rounds = len(faults)
        batches = [
            lines[n : n + _LINES_IN_A_BATCH] for n in range(0, len(lines), _LINES_IN_A_BATCH)
        ]
        stream_slots, batch_slots = map(asyncio.Semaphore, (_STREAMS_AT_ONCE, _BATCHES_AT_ONCE))
        open_streams = set()

        async def start(slots, follow):
            await slots.acquire()
            task = tasks.create_task(follow)
            task.add_done_callback(lambda _: slots.release())
            return task

        def share(items, number):
            return items[len(items) * number // rounds : len(items) * (number + 1) // rounds]

        async with asyncio.TaskGroup() as tasks:
            for number in range(rounds):
                fault = await self._faults.take_one_of(faults)
                for batch in share(batches, number):
                    await start(batch_slots, self._follow_batch(batch))
                speaks = asyncio.Event()
                for stream in share(streams, number):
                    follow = self._follow_stream(stream, speaks)
                    open_streams.add(task := await start(stream_slots, follow))
                    task.add_done_callback(open_streams.discard)
                await speaks.wait()
                self._open_at_faults += len(open_streams)
                tasks.create_task(fault())
                if number % 25 == 0:
                    print(f"So far: {dict(self._carried)}, {len(self._flaws)} flaws", flush=True)
        for shard in self._shards:
            await shard.ready()

    @property
    def _failovers(self):
        return [span for shard in self._shards for span in shard.failovers]

    async def _follow_stream(self, number, speaks):
        sent = time.monotonic()
        seen = await self._clients.stream(number, speaks)
        self._carried["streams"] += 1
        if seen.error:
            self._cut_short.append((seen, sent, time.monotonic()))
        else:
            self._flaws += stream_flaws(self._expected[seen.request], seen)

    async def _follow_batch(self, numbers):
        seen = await self._clients.batch(numbers)
        self._carried["lines"] += len(numbers)
        self._flaws += batch_flaws(self._responses, seen)

    def _check_errors(self):
        """Only now is every failover known."""
        for seen, sent, ended in self._cut_short:
            seen.met_failover = any(sent < end and start < ended for start, end in self._failovers)
            self._flaws += stream_flaws(self._expected[seen.request], seen)

    async def _check_usage(self):
        """Returns whether it could: a failover may lose what was counted."""
        if self._failovers:
            return False
        counted = Counter()
        for shard in self._shards:
            client = shard.master.client
            for key in await client.keys("tailrace:*:usage:1:total"):
                for counter in self._clients.usage:
                    amount = await client.hget(key, f"{counter}:{MODEL}:streams")
                    counted[counter] += int(amount or 0)
        if counted != self._clients.usage:
            self._flaws.append(("miscounted", {"Redis": counted, "replies": self._clients.usage}))
        return True

    async def _check_nothing_is_left(self):
        left = []

        async def is_clean():
            left.clear()
            for shard in self._shards:
                client = shard.master.client
                for key in await client.keys("tailrace:*"):
                    is_stuck = _OF_UNFINISHED_WORK.search(key) and await client.ttl(key) == -1
                    if is_stuck or (key.endswith(f"}}:queue:{MODEL}") and await client.xlen(key)):
                        left.append(key)
            return not left

        try:
            await until(is_clean)
        except TimeoutError:
            self._flaws.append(("left in Redis", left))


def main(folder, terms):
    """This is the sandbox's first process, so every other ends with it."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(1))  # Which it would otherwise ignore.
    preload(__name__, "llguidance", "tailrace.worker.distributed.follower")
    folder, terms = Path(folder), json.loads(terms)
    try:
        trial = Trial(folder, terms.pop("seed"), terms.pop("spares_suspects"))
        report = asyncio.run(trial.run(**terms))
        (folder / "report.json").write_text(json.dumps(report))
        os._exit(0)  # An orderly exit would wait for the forks.
    except BaseException:
        traceback.print_exc()
        os._exit(1)
