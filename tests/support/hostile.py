"""Sends everything that one key could harm another with, and measures what that other key sees.

python -m tests.support.hostile [--seconds 300] [--baseline 120] [--flood 5000] [--redis-mib 32]

Key B streams one short request after another: first while key A keeps the worker ordinarily full,
and then while A runs all of its attacks at once.
"""

import argparse
import asyncio
import contextlib
import json
import math
import multiprocessing
import os
import random
import resource
import secrets
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import aiohttp
import redis.asyncio

from tests.support.deployment import MODEL, Deployment
from tests.support.models import download
from tests.support.processes import RedisServer, wait_until

A, B = "key-of-a", "key-of-b"
CELL = "hostile"
SLOWDOWN = 3  # Allowed, of B's 99th-percentile first token.
PAUSE = 0.25  # Seconds between one of B's requests and the next.
FULL_LOAD = 160  # Clients: more than a CPU worker runs at once.


def words(count=10):
    """About three tokens each, and in no prefix cache."""
    return " ".join(str(random.randrange(10, 100)) for _ in range(count))


def completion(**fields):
    return {"model": MODEL, "prompt": words(), "max_tokens": 64, "ignore_eos": True} | fields


def chat(**fields):
    return {"model": MODEL, "messages": [{"role": "user", "content": words()}]} | fields


def slow_schema():
    return {"type": "integer", "multipleOf": 2**24, "$comment": secrets.token_hex()}


class Attacker:
    """Key A. Each attack is one round, which `run` repeats."""

    def __init__(self, url, redis_url, flood):
        self.outcomes = Counter()
        self._url, self._redis_url, self._flood = url, redis_url, flood

    async def run(self, attacks, seconds):
        async def repeat(attack):
            while True:
                await attack(self)
                await asyncio.sleep(1)

        self._http = aiohttp.ClientSession(
            self._url,
            headers={"Authorization": f"Bearer {A}"},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
        )
        with contextlib.suppress(TimeoutError):
            async with self._http, asyncio.timeout(seconds), asyncio.TaskGroup() as tasks:
                for attack in attacks:
                    tasks.create_task(repeat(attack))
        return dict(sorted(self.outcomes.items()))

    async def _call(self, name, path, method="POST", **options):
        """The reply, if it is a success."""
        try:
            async with self._http.request(method, path, **options) as response:
                body = await response.read()
        except aiohttp.ClientError as error:
            self.outcomes[f"{name}: {type(error).__name__}"] += 1
            return None
        self.outcomes[f"{name}: {response.status}"] += 1
        return json.loads(body) if response.ok else None

    async def _many(self, name, path, bodies):
        await asyncio.gather(*(self._call(name, path, json=body) for body in bodies))

    async def ordinary_load(self):
        async def client():
            while True:
                await self._call("ordinary", "/v1/completions", json=completion())

        await asyncio.gather(*(client() for _ in range(FULL_LOAD)))

    async def slow_schemas(self):
        def body():
            wanted = {"name": "n", "schema": slow_schema()}
            return chat(
                response_format={"type": "json_schema", "json_schema": wanted}, max_tokens=9
            )

        await self._many("schemas", "/v1/chat/completions", [body() for _ in range(6)])

    async def abandoned_tools(self):
        def tool(number):
            parameters = {"type": "object", "properties": {"n": slow_schema()}, "required": ["n"]}
            return {
                "type": "function",
                "function": {"name": f"f{number}", "parameters": parameters},
            }

        bodies = [chat(tools=list(map(tool, range(6))), tool_choice="required") for _ in range(2)]
        try:
            await asyncio.wait_for(self._many("tools", "/v1/chat/completions", bodies), 1)
        except TimeoutError:
            self.outcomes["tools: abandoned"] += 1

    async def huge_prompts(self):
        body = completion(prompt=words(1000) * 700)
        await self._many("huge prompts", "/v1/completions", [body] * 8)

    async def flood(self):
        await self._many("flood", "/v1/completions", (completion() for _ in range(self._flood)))

    async def scored_batch(self):
        lines = "\n".join(json.dumps(_scored_line(number)) for number in range(500))
        form = aiohttp.FormData({"purpose": "batch"})
        form.add_field("file", lines, filename="lines.jsonl")
        if not (file := await self._call("file", "/v1/files", data=form)):
            return
        body = {"input_file_id": file["id"], "endpoint": "/v1/chat/completions"}
        if await self._call("batch", "/v1/batches", json=body | {"completion_window": "24h"}):
            await asyncio.Event().wait()

    async def stored_responses(self):
        """Stores 56 MiB if it can, and then deletes it, so that the other attacks get room too."""
        body = {"model": MODEL, "input": "Hi", "max_output_tokens": 16}
        body["metadata"] = {"note": "x" * 2**20}
        calls = (self._call("stored", "/v1/responses", json=body) for _ in range(56))
        stored = await asyncio.gather(*calls)
        await asyncio.sleep(10)
        for response in filter(None, stored):
            await self._call("deleted", f"/v1/responses/{response['id']}", "DELETE")
        await asyncio.sleep(10)

    async def unread_results(self):
        """Keeps to the manual's limit on the backlog, and never reads a result."""
        inbox, backlog = (f"tailrace:{{{CELL}}}:{name}" for name in ("inbox", "backlog"))
        async with redis.asyncio.from_url(self._redis_url) as client:
            waiting = await client.xlen(inbox) + int(await client.hget(backlog, "unread") or 0)
            with contextlib.suppress(redis.OutOfMemoryError):
                for _ in range(2000 - waiting):
                    line = json.dumps(_scored_line(secrets.token_hex(8)))
                    await client.xadd(inbox, {"batch": "unread", "line": line})
                    self.outcomes["inbox: sent"] += 1

    async def slow_reader(self):
        body = completion(stream=True, logprobs=20, max_tokens=200, n=4)
        async with self._http.post("/v1/completions", json=body) as response:
            while await response.content.read(1000):
                await asyncio.sleep(0.1)
            self.outcomes[f"slow reader: {response.status}"] += 1


ATTACKS = [
    Attacker.slow_schemas,
    Attacker.abandoned_tools,
    Attacker.huge_prompts,
    Attacker.flood,
    Attacker.scored_batch,
    Attacker.stored_responses,
    Attacker.unread_results,
    Attacker.slow_reader,
]


def _scored_line(name):
    body = chat(logprobs=True, top_logprobs=20, max_tokens=200, ignore_eos=True)
    return {"custom_id": str(name), "method": "POST", "url": "/v1/chat/completions", "body": body}


def attack(url, redis_url, flood, attacks, seconds):
    os.nice(10)  # Real clients have cores of their own.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    return asyncio.run(Attacker(url, redis_url, flood).run(attacks, seconds))


async def observe(url, attacking):
    """What key B sees until the attack has ended."""
    first_tokens, errors = [], Counter()
    async with aiohttp.ClientSession(url, headers={"Authorization": f"Bearer {B}"}) as http:
        while not attacking.done():
            try:
                first_tokens.append(await _first_token(http))
            except (aiohttp.ClientError, TimeoutError) as error:
                errors[str(error)[:200] or type(error).__name__] += 1
            await asyncio.sleep(PAUSE)
    first_tokens.sort()
    return {
        "requests": len(first_tokens),
        "errors": dict(errors),
        "median": _percentile(first_tokens, 0.5),
        "p99": _percentile(first_tokens, 0.99),
    }


async def _first_token(http):
    started, first = time.monotonic(), None
    async with http.get("/ready") as ready:
        ready.raise_for_status()
    async with http.post("/v1/completions", json=completion(stream=True, max_tokens=2)) as response:
        async for line in response.content:
            if b'"error"' in line:
                raise aiohttp.ClientError(line.decode())
            first = first or (line.startswith(b"data:") and time.monotonic() - started)
            if line.startswith(b"data: [DONE]"):
                return first
    raise aiohttp.ClientError("the stream was cut off")


def _percentile(ascending, share):
    return round(ascending[math.ceil(share * len(ascending)) - 1], 3) if ascending else math.inf


def run_hostile(folder, model, seconds=300, baseline=120, flood=5000, redis_mib=32):
    spawning = multiprocessing.get_context("spawn")
    with (
        RedisServer(folder, "--maxmemory", f"{redis_mib}mb") as server,
        Deployment(folder, server.url, CELL) as deployment,
        ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as attackers,
    ):
        gateway = deployment.gateway("--api-key", A, "--api-key", B)
        deployment.worker(model, "--max-model-len", 8192).wait_ready()
        gateway.wait_ready()

        def beside(attacks, seconds):
            wait_until(deployment.is_idle)
            attacking = attackers.submit(attack, gateway.url, server.url, flood, attacks, seconds)
            return asyncio.run(observe(gateway.url, attacking)) | {"a": attacking.result()}

        report = {"ordinary": beside([Attacker.ordinary_load], baseline)}
        report["hostile"] = beside(ATTACKS, seconds)
        report["redis_peak_mib"] = round(server.client.info("memory")["used_memory_peak"] / 2**20)
    return report | {"slowdown": round(report["hostile"]["p99"] / report["ordinary"]["p99"], 2)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--baseline", type=float, default=120)
    parser.add_argument("--flood", type=int, default=5000)
    parser.add_argument("--redis-mib", type=int, default=32)
    folder = Path(tempfile.mkdtemp(prefix="tailrace-hostile-"))
    print(f"The processes log to {folder}", flush=True)
    found = run_hostile(folder, download(), **vars(parser.parse_args()))
    print(json.dumps(found, indent=2))
    errors = found["ordinary"]["errors"] or found["hostile"]["errors"]
    sys.exit("B was harmed" if errors or found["slowdown"] > SLOWDOWN else 0)
