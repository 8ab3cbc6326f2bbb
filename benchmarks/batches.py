"""What a batch costs: beside online requests, to an interactive one, and as it grows.

    python -m benchmarks.batches [--model FOLDER] [--only throughput|first-token|scale]

With no model it uses a tiny checkpoint, which leaves the queue's own work the least room to hide.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import aiohttp
import psutil
import uvloop

from benchmarks.first_token import arrivals
from benchmarks.memory import peak_memory
from tests.gateway.batches.support import ENDED, InboxProducer, line
from tests.support.checkpoints import tiny_checkpoint
from tests.support.deployment import MODEL, Deployment, Gateway
from tests.support.models import download
from tests.support.processes import RedisServer, wait_until

CELL, PATH = "main", "/v1/completions"


def requests(count: int, tokens: int) -> Iterator[dict]:
    """No two runs share a prompt, so none gains from the cache."""
    run = time.time_ns() % 10**9
    options = {"model": MODEL, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    return (options | {"prompt": f"{run} {number}: a river"} for number in range(count))


def lines(count: int, tokens: int) -> Iterator[bytes]:
    return (line(n, PATH, **body) for n, body in enumerate(requests(count, tokens)))


def online(gateway: Gateway, count: int, tokens: int, clients: int) -> None:
    bodies = requests(count, tokens)

    async def keep_asking(session: aiohttp.ClientSession) -> None:
        for body in bodies:
            async with session.post(PATH, json=body, raise_for_status=True) as reply:
                await reply.read()

    async def ask() -> None:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(gateway.url, connector=connector, timeout=timeout) as http:
            await asyncio.gather(*(keep_asking(http) for _ in range(clients)))

    uvloop.run(ask())


def through_redis(producer: InboxProducer, count: int, tokens: int) -> None:
    producer.send(lines(count, tokens))
    wait_until(lambda: producer.count() >= count, 3600, 0.05)
    if any(
        b'"status_code":200' not in e[b"line"] for _, e in producer.redis.xrange(producer.key())
    ):
        raise RuntimeError("lines failed")
    producer.redis.delete(producer.key())


def through_http(gateway: Gateway, count: int, tokens: int) -> None:
    client = gateway.client
    file = client.files.create(file=b"\n".join(lines(count, tokens)), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint=PATH, completion_window="24h")
    while (batch := client.batches.retrieve(batch.id)).status not in ENDED:
        time.sleep(0.2)
    if client.files.content(batch.output_file_id).content.count(b"\n") != count:
        raise RuntimeError("lines failed")
    for file_id in (file.id, batch.output_file_id):
        client.files.delete(file_id)


def timed(run, *arguments) -> float:
    started = time.perf_counter()
    run(*arguments)
    return time.perf_counter() - started


def throughput(site: Deployment, producer: InboxProducer, options: argparse.Namespace) -> None:
    count, tokens = options.lines, options.tokens
    clients = 2 * site.reports()[0]["max_sequences"]
    with site.gateway().wait_ready() as gateway:
        online(gateway, min(count, clients), tokens, clients)
        for _ in range(options.rounds):
            rates = {
                "online": count / timed(online, gateway, count, tokens, clients),
                "redis": count / timed(through_redis, producer, count, tokens),
                "http": count / timed(through_http, gateway, count, tokens),
            }
            ratios = {f"{way}_ratio": rates[way] / rates["online"] for way in ("redis", "http")}
            report("lines a second", rates | ratios)


def first_token(site: Deployment, producer: InboxProducer, options: argparse.Namespace) -> None:
    def measure(load: str) -> None:
        runs = []
        for _ in range(10 * options.rounds):
            time.sleep(0.1)
            runs.append(arrivals(f"127.0.0.1:{gateway.port}", MODEL))
        firsts = [run[0] for run in runs]
        step = statistics.median((run[-1] - run[0]) / max(1, len(run) - 1) for run in runs)
        figures = {"median": statistics.median(firsts), "worst": max(firsts), "step": step}
        report(f"first token, {load}, ms", figures)

    with site.gateway().wait_ready() as gateway:
        measure("idle")
        producer.send(lines(20_000, options.tokens))
        wait_until(producer.count, 600)
        measure("during a batch")
        if not producer.backlog():
            raise RuntimeError("the batch ended first; raise --tokens")
        producer.add({"batch": "b", "cancel": 1})
        wait_until(lambda: producer.count() == 20_000, 600)
        producer.redis.delete(producer.key())


def scale(site: Deployment, producer: InboxProducer, options: argparse.Namespace) -> None:
    for way in ("redis", "http"):
        for count in options.sizes:
            with site.gateway().wait_ready() as gateway:  # A new one, for its own peak.
                time.sleep(2)  # The last one's lease.
                process = psutil.Process(gateway.pid)
                before = sum(process.cpu_times()[:2])
                run = (through_redis, producer) if way == "redis" else (through_http, gateway)
                seconds = timed(*run, count, 1)
                figures = {
                    "ms_a_line": 1000 * seconds / count,
                    "gateway_cpu_ms_a_line": 1000 * (sum(process.cpu_times()[:2]) - before) / count,
                    "gateway_peak_mb": peak_memory(gateway.pid) / 1e6,
                }
                report(f"{count} lines through {way}", figures)


def report(title: str, figures: dict[str, float]) -> None:
    print(title, json.dumps({name: round(value, 2) for name, value in figures.items()}), flush=True)


def main() -> None:
    parts = {"throughput": throughput, "first-token": first_token, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--lines", type=int, default=3000, help="for throughput")
    parser.add_argument("--tokens", type=int, default=8, help="in each answer; scale uses 1")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sizes", type=int, nargs="+", default=[5000, 50_000], help="for scale")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(Path(folder), "--appendonly", "yes") as server,
        Deployment(Path(folder), server.url, CELL) as site,
    ):
        model = options.model or tiny_checkpoint(Path(folder) / "model", tokenizer=download())
        site.worker(model, "--threads", options.threads).wait_ready()
        wait_until(site.reports)
        for name, part in parts.items():
            if options.only in (None, name):
                part(site, InboxProducer(server.client, CELL), options)
                time.sleep(2)  # Its gateway's lease.


if __name__ == "__main__":
    main()
