"""A gateway's memory and deltas a second with 1,000 open streams, beside a bare aiohttp loop.

python -m benchmarks.gateway_streams
"""

from __future__ import annotations

import argparse
import asyncio
import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from multiprocessing.synchronize import Event
from pathlib import Path

import uvloop
from aiohttp import web

from benchmarks.memory import peak_memory
from benchmarks.scripted_worker import CELL, MODEL, produce
from tests.support.deployment import Deployment
from tests.support.processes import RedisServer, free_port

STREAMS, DELTAS, ROUNDS = 1000, 200, 3
BODY = json.dumps({"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "stream": True})
REQUEST = (
    "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    f"Content-Length: {len(BODY)}\r\n\r\n{BODY}"
).encode()
CHUNK = b"data: " + b"x" * 200 + b'" token"\n\n'  # About as long as the gateway's.
CONTEXT = multiprocessing.get_context("spawn")


def serve_bare(port: int, listening: Event, full: Event, go: Event) -> None:
    barrier = asyncio.Barrier(STREAMS)

    async def handle(request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse()
        await response.prepare(request)
        if await barrier.wait() == 0:
            full.set()
            go.wait()
        for _ in range(DELTAS):
            await response.write(CHUNK)
            await asyncio.sleep(0)  # The streams take turns, as real ones do.
        return response

    app = web.Application()
    app.router.add_post("/v1/chat/completions", handle)
    web.run_app(
        app,
        host="127.0.0.1",
        port=port,
        backlog=STREAMS,
        loop=uvloop.new_event_loop(),
        print=lambda _: listening.set(),
    )


class Reader(asyncio.Protocol):
    def __init__(self) -> None:
        self.parts: list[bytes] = []
        self.closed = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.parts.append(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()


async def deltas_per_second(port: int, full: Event, start: Callable[[], None]) -> float:
    readers = []
    for _ in range(STREAMS):
        connecting = asyncio.get_running_loop().create_connection(Reader, "127.0.0.1", port)
        transport, reader = await connecting
        transport.write(REQUEST)
        readers.append(reader)
    await asyncio.to_thread(full.wait)
    started = time.perf_counter()
    start()
    for reader in readers:
        await reader.closed.wait()
    seconds = time.perf_counter() - started
    received = sum(b"".join(reader.parts).count(b'" token"') for reader in readers)
    if received != STREAMS * DELTAS:
        raise RuntimeError(f"{received} of {STREAMS * DELTAS} deltas arrived")
    return received / seconds


def measure_bare() -> float:
    port, (listening, full, go) = free_port(), (CONTEXT.Event() for _ in range(3))
    server = CONTEXT.Process(target=serve_bare, args=(port, listening, full, go), daemon=True)
    server.start()
    listening.wait()
    try:
        return uvloop.run(deltas_per_second(port, full, go.set))
    finally:
        server.kill()


def measure_gateway(redis_url: str, port: int) -> float:
    full, go = CONTEXT.Event(), CONTEXT.Event()
    CONTEXT.Process(
        target=produce, args=(redis_url, STREAMS, DELTAS, full, go), daemon=True
    ).start()
    return uvloop.run(deltas_per_second(port, full, go.set))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(Path(folder), "--appendonly", "yes") as server,
        Deployment(Path(folder), server.url, CELL) as deployment,
    ):
        gateway = deployment.gateway("--expect-model", MODEL).wait_ready()
        for _ in range(ROUNDS):
            bare, ours = measure_bare(), measure_gateway(server.url, gateway.port)
            figures = {"bare": round(bare), "gateway": round(ours), "ratio": round(ours / bare, 2)}
            print(
                json.dumps(figures | {"peak_mb": round(peak_memory(gateway.pid) / 1e6)}), flush=True
            )


if __name__ == "__main__":
    main()
