"""A long chat on a tiny checkpoint: the worker's memory, and what its next turn does to a stream.

    python -m benchmarks.long_context [--tokens 131072]

The chat grows in four stages. After each, it takes some short turns while another client streams.
The model is so small that what remains is the work around it: rendering, tokenizing and admitting.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import itertools
import json
import math
import random
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from tests.support.checkpoints import tiny_checkpoint
from tests.support.deployment import MODEL, Deployment
from tests.support.models import download
from tests.support.processes import RedisServer

HEAD = 16
BYTES_PER_TOKEN = 2 * HEAD * 4  # A key and a value in float32, for one head in one layer.
TURNS = 5
AFTERMATH = 0.03  # Seconds after a turn's token that still count as its own: it frees its pages.
ROOM_FOR_TURNS = 512  # Tokens.
WORDS_PER_MESSAGE = 250
WORDS = "the river turns a wheel and leaves the mill through a narrow channel of old stone"
HEADING = """\
Times are in ms, and medians over the turns. The usual gap is the mean one while no turn is under
way, and "at rest" is the longest one then.
 tokens  cached  MiB outside pool  first token  usual gap  longest gap  at rest"""
Message = dict[str, str]


class Client:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def chunks(self, body: bytes) -> AsyncIterator[dict[str, Any]]:
        async with self._session.post("/v1/chat/completions", data=body) as response:
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))

    async def turn(self, chat: list[Message]) -> tuple[float, float, dict[str, Any]]:
        """When it was sent, when its first token came, and its usage."""
        body = request(chat, max_tokens=1)
        sent = time.perf_counter()
        timed = [(time.perf_counter(), chunk) async for chunk in self.chunks(body)]
        return sent, timed[0][0], timed[-1][1]["usage"]

    @contextlib.asynccontextmanager
    async def bystander(self) -> AsyncIterator[list[float]]:
        """The times at which another stream's tokens arrive."""
        arrivals: list[float] = []

        async def listen() -> None:
            async for _ in self.chunks(request([{"role": "user", "content": "Go on."}])):
                arrivals.append(time.perf_counter())

        listening = asyncio.create_task(listen())
        try:
            yield arrivals
            if listening.done():
                raise RuntimeError("the other stream ended too soon") from listening.exception()
        finally:
            listening.cancel()


def request(chat: list[Message], **fields: object) -> bytes:
    fields |= {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    return json.dumps({"model": MODEL, "messages": chat, "temperature": 1, **fields}).encode()


def exchange(words: int, rng: random.Random) -> list[Message]:
    """Each word is one token, and the template adds five to a message."""
    texts = (" ".join(rng.choices(WORDS.split(), k=words)) for _ in range(2))
    return [{"role": r, "content": t} for r, t in zip(("assistant", "user"), texts, strict=True)]


def gaps(arrivals: list[float], start: float, end: float) -> list[float]:
    return [b - a for a, b in itertools.pairwise(arrivals) if b > start and a < end]


async def measure(url: str, worker: psutil.Process, longest: int) -> None:
    rng, chat = random.Random(0), [{"role": "user", "content": "Hello."}]
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(total=600)) as session:
        client = Client(session)
        length = (await client.turn(chat))[2]["prompt_tokens"]
        print(HEADING)
        streamed = 0
        for stage in (longest // 8, longest // 4, longest // 2, longest):
            for _ in range((stage - ROOM_FOR_TURNS - length) // (2 * WORDS_PER_MESSAGE + 10)):
                chat += exchange(WORDS_PER_MESSAGE, rng)
            await client.turn(chat)
            rows = []
            async with client.bystander() as arrivals:
                await asyncio.sleep(0.1)
                for _ in range(TURNS):
                    chat += exchange(8, rng)
                    sent, first, usage = await client.turn(chat)
                    wait = first - sent
                    await asyncio.sleep(2 * AFTERMATH + wait)
                    over = first + AFTERMATH
                    busy, calm = gaps(arrivals, sent, over), gaps(arrivals, over, math.inf)
                    rows.append((wait, statistics.mean(calm), max(busy), max(calm)))
            length, streamed = usage["prompt_tokens"], streamed + len(arrivals)
            # The pool takes memory only for pages that have been used.
            outside = worker.memory_info().rss - BYTES_PER_TOKEN * (length + streamed)
            medians = map(statistics.median, zip(*rows, strict=True))
            wait, usual, worst, idle = (1000 * seconds for seconds in medians)
            print(
                f"{length:7} {usage['prompt_tokens_details']['cached_tokens']:7}"
                f" {outside / 2**20:17.0f} {wait:12.0f} {usual:10.1f} {worst:12.1f} {idle:8.1f}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2**17)
    longest = parser.parse_args().tokens
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
        shape |= {"hidden_size": HEAD, "max_position_embeddings": longest}
        model = tiny_checkpoint(folder / "model", tokenizer=download(), **shape)
        with RedisServer(folder) as redis, Deployment(folder, redis.url, "long") as deployment:
            gateway = deployment.gateway()
            worker = deployment.worker(
                model,
                *("--dtype", "float32", "--kv-cache-size", 4 * longest * BYTES_PER_TOKEN),
                *("--stream-interval", 0),  # So that every step shows as a gap.
            )
            process = psutil.Process(worker.wait_ready().pid)
            asyncio.run(measure(gateway.wait_ready().url, process, longest))


if __name__ == "__main__":
    main()
