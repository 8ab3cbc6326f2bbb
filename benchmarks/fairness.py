"""One key's first token beside another's backlog, and how two busy keys share the tokens.

    python -m benchmarks.fairness [--backlog 5000] [FLAGS OF `tailrace worker`]

It starts a deployment of its own, whose worker has one thread unless `--threads` gives more.
A key is busy while it has enough requests open to fill half of a step that saturates the device:
16 on a CPU, and half of the slots on a GPU.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import random
import resource
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

import aiohttp
import redis.asyncio
import uvloop

from tailrace.protocol.metrics.usage import read_total_usage
from tailrace.protocol.queue.cell import Keys
from tests.support.deployment import MODEL, Deployment
from tests.support.models import download
from tests.support.processes import RedisServer

PROMPT, PROBES = 30, 10
KEYS = Keys("fairness")
SECRETS = {name: f"the-secret-of-key-{name}" for name in "ab"}


class Load(NamedTuple):
    """One key's clients, each of which sends its next request when the last has ended."""

    clients: int
    max_tokens: int
    priority: int = 0


class Bench:
    """Two keys' clients of one deployment."""

    def __init__(self, session: aiohttp.ClientSession, store: redis.asyncio.Redis) -> None:
        self._session = session
        self._store = store

    async def first_token(self, key: str, max_tokens: int = 1, priority: int = 0) -> float:
        """Sends a request and reads it to its end. Returns the seconds to its first token."""
        body = {
            "model": MODEL,
            "prompt": random.choices(range(100, 1000), k=PROMPT),
            "max_tokens": max_tokens,
            "priority": priority,
            "ignore_eos": True,
            "stream": True,
        }
        headers, sent = {"Authorization": f"Bearer {SECRETS[key]}"}, time.perf_counter()
        async with self._session.post("/v1/completions", json=body, headers=headers) as reply:
            while not (await reply.content.readuntil(b"\n\n")).startswith((b"data:", b"id:")):
                pass
            waited = time.perf_counter() - sent
            await reply.read()
        return waited

    @contextlib.asynccontextmanager
    async def under(self, **loads: Load) -> AsyncIterator[None]:
        """Enters once every client has a request in the queue."""

        async def client(key: str, load: Load) -> None:
            while True:
                await self.first_token(key, load.max_tokens, load.priority)

        async with asyncio.TaskGroup() as group:
            clients = []
            for key, load in loads.items():
                clients += [group.create_task(client(key, load)) for _ in range(load.clients)]
                while await self.queued() < 0.95 * len(clients):
                    await asyncio.sleep(0.1)
            yield
            for task in clients:
                task.cancel()
        while await self.queued():
            await asyncio.sleep(0.1)

    async def queued(self) -> int:
        return await self._store.xlen(KEYS.queue(MODEL))

    async def generated(self) -> Counter[str]:
        usage = await read_total_usage(self._store, KEYS.prefix)
        return Counter({row.key: row.completion_tokens for row in usage})


async def measure(url: str, redis_url: str, slots: int, backlog: int, seconds: float) -> None:
    unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with (
        aiohttp.ClientSession(url, raise_for_status=True, **unlimited) as session,
        redis.asyncio.from_url(redis_url) as store,
    ):
        bench = Bench(session, store)
        print(f"b alone: first token in {await bench.first_token('b'):.2f} s", flush=True)
        for load in Load(backlog, 256), Load(backlog, 256, priority=-1):
            async with bench.under(a=load):
                waits = [await bench.first_token("b") for _ in range(PROBES)]
            median, worst = statistics.median(waits), max(waits)
            print(f"a {load}: b's first token in {median:.2f} s, {worst:.2f} at worst", flush=True)
        for a, b in [
            (Load(backlog, 64), Load(slots, 64)),
            (Load(2 * slots, 64), Load(24, 64)),
            (Load(2 * slots, 256), Load(2 * slots, 16)),
            (Load(2 * slots, 64, priority=-1), Load(slots, 64)),
        ]:
            async with bench.under(a=a, b=b):
                await asyncio.sleep(seconds / 2)
                before = await bench.generated()
                await asyncio.sleep(seconds)
                tokens = await bench.generated() - before
            share = tokens["b"] / tokens.total()
            print(f"a {a}, b {b}: b has {share:.1%} of {tokens.total()} tokens", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="SmolLM2-135M unless given")
    parser.add_argument("--backlog", type=int, default=5000)
    parser.add_argument("--seconds", type=float, default=20)
    options, flags = parser.parse_known_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with (
        tempfile.TemporaryDirectory() as name,
        RedisServer(folder := Path(name)) as server,
        Deployment(folder, server.url, KEYS.cell) as fleet,
    ):
        key_file = folder / "keys.toml"
        key_file.write_text("".join(f'[{n}]\nkey = "{key}"\n' for n, key in SECRETS.items()))
        gateway = fleet.gateway("--key-file", key_file)
        fleet.worker(options.model or download(), *flags).wait_ready()
        slots, url = fleet.reports()[0]["max_sequences"], gateway.wait_ready().url
        uvloop.run(measure(url, server.url, slots, options.backlog, options.seconds))


if __name__ == "__main__":
    main()
