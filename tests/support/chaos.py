"""Carries streams through seeded faults, and checks each against a run without any.

python -m tests.support.chaos [--streams 1000] [--faults 50] [--seed 0]
"""

import argparse
import asyncio
import contextlib
import json
import random
import signal
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import redis.asyncio

from tailrace import AsyncClient
from tailrace.protocol.metrics.usage import read_usage
from tests.support.checkpoints import tiny_checkpoint
from tests.support.deployment import MODEL, Deployment
from tests.support.models import download
from tests.support.processes import RedisServer, wait_until

CLIENTS = 24
REPEATS = 8  # Streams per distinct request.
HUNG_AFTER = 120
RETENTION = 15
LEASE = 1.5
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 60}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}
# What differs between two runs of one request. A call's id is checked by its being sent once.
VARYING = {"id", "item_id", "call_id", "created", "created_at", "completed_at", "signature"}
VARYING |= {"cached_tokens", "cache_read_input_tokens", "input_tokens", "encrypted_content"}


def make_request(number, rng):
    text = " ".join(str(rng.randrange(1000)) for _ in range(rng.randint(1, 40)))
    length = rng.randint(20, 80)
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": length}
    seeded = {"seed": rng.getrandbits(64), "stream_options": {"include_usage": True}}
    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}
    form = {"type": "json_schema", "json_schema": {"name": "f", "schema": SCHEMA}}
    kinds = [
        ("/v1/chat/completions", chat | seeded | {"n": 2, "presence_penalty": 0.5}),
        ("/v1/chat/completions", chat | seeded | {"tools": [tool], "tool_choice": "required"}),
        ("/v1/chat/completions", chat | seeded | {"response_format": form}),
        ("/v1/completions", seeded | {"prompt": text, "max_tokens": length, "top_k": 40}),
        ("/v1/messages", chat | {"temperature": 0}),
        (
            "/v1/responses",
            {"input": text, "max_output_tokens": length, "temperature": 0, "store": False},
        ),
    ]
    path, body = kinds[number % len(kinds)]
    return path, {"model": MODEL} | body


def steady(value):
    if isinstance(value, dict):
        return {key: steady(item) for key, item in value.items() if key not in VARYING}
    return [steady(item) for item in value] if isinstance(value, list) else value


def usage_in(event):
    """The prompt's and the answer's tokens, if this event of any API sums them up."""
    if not (usage := event.get("usage") or event.get("response", {}).get("usage")):
        return {}
    prompt = usage.get("prompt_tokens") or usage["input_tokens"]
    return {
        "prompt_tokens": prompt + usage.get("cache_read_input_tokens", 0),
        "completion_tokens": usage.get("completion_tokens") or usage["output_tokens"],
        "requests": 1,
    }


class Relay:
    """A TCP relay in front of a gateway, whose connections can be cut in mid-frame."""

    def __init__(self, port):
        self._port = port
        self._writers = set()

    async def start(self):
        self.server = await asyncio.start_server(self._join, "127.0.0.1", 0)
        return f"http://127.0.0.1:{self.server.sockets[0].getsockname()[1]}"

    def cut(self):
        for writer in self._writers:
            writer.write(b"7\r\ndata: {")
            writer.transport.abort()

    async def _join(self, reader, writer):
        self._writers.add(writer)
        with contextlib.suppress(OSError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
            await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))
        self._writers.discard(writer)

    async def _copy(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while (data := await reader.read(65536)) and not writer.is_closing():
                writer.write(data)


class Chaos:
    def __init__(self, deployment, redis, model, seed):
        self.deployment, self.redis, self.rng = deployment, redis, random.Random(seed)
        kept = ["--job-retention", RETENTION, "--stream-retention", RETENTION, "--grace-period", 1]
        engine = ["--dtype", "float32", "--lease", LEASE, "--grace-period", 0.2]
        self.gateways = [deployment.gateway(*kept, restarting=True) for _ in range(2)]
        self.workers = [deployment.worker(model, *engine, restarting=True) for _ in range(2)]
        for process in self.gateways + self.workers:
            process.wait_ready()
        self.relays = [Relay(gateway.port) for gateway in self.gateways]
        self.faults = {
            "kill a worker": lambda: self._end(self.workers, signal.SIGKILL),
            "kill a gateway": lambda: self._end(self.gateways, signal.SIGKILL),
            "restart Redis": self._restart_redis,
            "freeze a worker": lambda: self._freeze(self.rng.choice(self.workers).signal),
            "cut the clients off": self._cut_clients,
            "cut Redis's connections": self._cut_redis,
            "drain a worker": lambda: self._end(self.workers, signal.SIGTERM),
            "freeze Redis": lambda: self._freeze(self.redis.popen.send_signal),
            "drain a gateway": lambda: self._end(self.gateways, signal.SIGTERM),
            "kill both gateways and a worker": self._kill_most,
        }
        self.tally, self.usage = Counter(), Counter()
        self.longest_pause = 0.0

    async def run(self, streams, faults):
        urls = [await relay.start() for relay in self.relays]
        self.clients = [AsyncClient(urls), AsyncClient(urls[::-1])]
        requests = [make_request(number, self.rng) for number in range(-(-streams // REPEATS))]
        expected = await self._follow_all(requests, [], 0)

        self.tally.clear()
        self.longest_pause = 0.0
        picks = [number % len(requests) for number in range(streams)]
        names = [list(self.faults)[number % len(self.faults)] for number in range(faults)]
        self.rng.shuffle(names)
        found = await self._follow_all(
            [requests[pick] for pick in picks], names, streams / (faults + 1)
        )
        wrong = [
            (requests[p], expected[p], f)
            for p, f in zip(picks, found, strict=True)
            if f != expected[p]
        ]
        assert not wrong, f"{len(wrong)} streams differ. The first: {wrong[0]}"
        await self._check_usage()
        return {
            "streams": streams,
            "usage": dict(self.usage),
            "faults": dict(Counter(names)),
            "takeovers": sum(len(worker.logged("job resumed")) for worker in self.workers),
            "longest_pause": round(self.longest_pause, 1),
            **self.tally,
        }

    async def _check_usage(self):
        async with redis.asyncio.from_url(self.redis.url) as client:
            days = await read_usage(client, self.deployment.keys.prefix)
        counted = {name: sum(getattr(day, name) for day in days) for name in self.usage}
        assert counted == self.usage, f"Redis counted {counted}, and the replies {self.usage}"

    async def _follow_all(self, requests, faults, spacing):
        """Each fault strikes as a stream starts, and the next waits until all is whole again."""
        slots, following, striking = asyncio.Semaphore(CLIENTS), [], None
        due = {round(spacing * (number + 1)): name for number, name in enumerate(faults)}
        assert len(due) == len(faults), "there must be more streams than faults"
        async with asyncio.TaskGroup() as tasks:
            for number, request in enumerate(requests):
                if number in due and striking:
                    await striking
                await slots.acquire()
                speaks = asyncio.Event()
                following.append(tasks.create_task(self._follow(number, request, speaks)))
                following[-1].add_done_callback(lambda _: slots.release())
                if number in due:
                    await speaks.wait()
                    self.tally["streams_open_at_faults"] += sum(not f.done() for f in following)
                    striking = tasks.create_task(self.faults[due[number]]())
        return [task.result() for task in following]

    async def _follow(self, number, request, speaks):
        """The events, by choice: only their order within a choice is promised."""
        by_choice, last = defaultdict(list), None
        async with asyncio.timeout(HUNG_AFTER), self.clients[number % 2].stream(*request) as stream:
            async for event in stream:
                speaks.set()
                self.longest_pause = max(self.longest_pause, time.monotonic() - last if last else 0)
                last = time.monotonic()
                self.tally["events"] += 1
                self.usage.update(usage_in(event))
                by_choice[next((c["index"] for c in event.get("choices", [])), None)].append(
                    steady(event)
                )
        self.tally["reconnections"] += stream.reconnections
        return by_choice

    async def _end(self, processes, number, index=None):
        process = self.rng.choice(processes) if index is None else processes[index]
        starts = process.starts
        process.signal(number)
        await asyncio.to_thread(process.wait_ready, starts + 1)

    async def _kill_most(self):
        gateways = (self._end(self.gateways, signal.SIGKILL, index) for index in range(2))
        await asyncio.gather(self._end(self.workers, signal.SIGKILL), *gateways)

    async def _freeze(self, send):
        send(signal.SIGSTOP)
        await asyncio.sleep(self.rng.uniform(LEASE + 0.5, LEASE + 2.5))
        send(signal.SIGCONT)

    async def _restart_redis(self):
        self.redis.kill()
        await asyncio.sleep(self.rng.uniform(0, 2))
        await asyncio.to_thread(self.redis.start)

    async def _cut_clients(self):
        for relay in self.relays:
            relay.cut()

    async def _cut_redis(self):
        for kind in ("pubsub", "normal"):
            self.redis.client.client_kill_filter(_type=kind)

    def check_nothing_is_left(self, wait_for_expiry):
        deployment, client = self.deployment, self.redis.client
        wait_until(lambda: len(deployment.reports()) == 2 and deployment.is_idle())
        prefix = deployment.keys.prefix
        wait_until(lambda: not client.exists(f"{prefix}pools"), 5)  # The next sweep empties it.
        if wait_for_expiry:
            patterns = [f"{prefix}{kind}:*" for kind in ("job", "log", "storage")]
            wait_until(lambda: not any(map(client.keys, patterns)), 3 * RETENTION, 1)
        names = (key.decode() for key in client.scan_iter() if client.ttl(key) == -1)
        lasting = {name.removeprefix(prefix) for name in names if ":storage:" not in name}
        assert lasting <= {"clock", "bytes", "workers", "gateways", f"queue:{MODEL}"}, lasting
        assert client.hvals(f"{prefix}bytes") == [b"0"]
        assert client.xpending(deployment.keys.queue(MODEL), "workers")["pending"] == 0
        assert not client.exists(deployment.keys.dead_letters)


def run_chaos(folder, streams, faults, seed=0, wait_for_expiry=True):
    model = tiny_checkpoint(folder / "model", tokenizer=download())
    with (
        RedisServer(folder, "--appendonly", "yes") as redis,
        Deployment(folder, redis.url, "chaos") as deployment,
    ):
        chaos = Chaos(deployment, redis, model, seed)
        report = asyncio.run(chaos.run(streams, faults))
        chaos.check_nothing_is_left(wait_for_expiry)
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    folder = Path(tempfile.mkdtemp(prefix="tailrace-chaos-"))
    print(f"The processes log to {folder}", flush=True)
    print(json.dumps(run_chaos(folder, **vars(parser.parse_args())), indent=2))
