"""What users send, and how: streams, and batches through Redis and through HTTP."""

import asyncio
import contextlib
import json
import time
from collections import Counter

import aiohttp
import msgspec

from tailrace import ApiError, AsyncBatchClient, AsyncClient, TailraceError
from tests.support.chaos.checker import SeenBatch, SeenStream
from tests.support.chaos.servers import PATIENCE

MODEL = "m"
KEYS = {name: f"{name}-{'0' * 32}" for name in ("streams", "files")}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 60}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}


def make_request(number, rng):
    text = " ".join(str(rng.randrange(1000)) for _ in range(rng.randint(1, 20)))
    length = rng.randint(12, 48)
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": length}
    seeded = {"seed": rng.getrandbits(64), "stream_options": {"include_usage": True}}
    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}
    call = {"tools": [tool], "tool_choice": "required"}
    form = {"type": "json_schema", "json_schema": {"name": "f", "schema": SCHEMA}}
    constraint = {1: call, 6: {"response_format": form}}.get(number % 30, {})  # They cost most.
    kinds = [
        ("/v1/chat/completions", chat | seeded | {"n": 2, "presence_penalty": 0.5}),
        ("/v1/chat/completions", chat | seeded | constraint),
        ("/v1/completions", seeded | {"prompt": text, "max_tokens": length, "top_k": 40}),
        ("/v1/messages", chat | {"temperature": 0}),
        (
            "/v1/responses",
            {"input": text, "max_output_tokens": length, "temperature": 0, "store": False},
        ),
    ]
    path, body = kinds[number % len(kinds)]
    return path, {"model": MODEL} | body


def make_line(number, rng):
    path, body = make_request(number, rng)
    limit = "max_tokens" if "max_tokens" in body else "max_output_tokens"
    body.pop("stream_options", None)
    return {"url": path, "body": body | {limit: body[limit] // 4}}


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


class _Refused(Exception):
    """A gateway's answer that no retry would change."""


class Clients:
    """Each way of sending a batch is a method, which returns its results."""

    def __init__(self, gateway_urls, redis_url, requests, lines):
        self.tally, self.usage = Counter(), Counter()
        self.longest_pause = 0.0
        self._urls, self._redis_url = gateway_urls, redis_url
        self._requests, self._lines = requests, lines
        self._streamers = [
            AsyncClient(urls, KEYS["streams"], patience=PATIENCE)
            for urls in (gateway_urls, gateway_urls[::-1])
        ]
        self._batches = 0

    async def stream(self, number, speaks):
        seen, last = SeenStream(number % len(self._requests)), None
        stream = self._streamers[number % 2].stream(*self._requests[seen.request])
        try:
            async with asyncio.timeout(PATIENCE), stream:
                async for event in stream:
                    speaks.set()
                    now = time.monotonic()
                    self.longest_pause, last = max(self.longest_pause, now - (last or now)), now
                    self.usage.update(usage_in(event))
                    seen.events.append(event)
        except ApiError as error:
            seen.error = error.code or error.message
            print(f"Stream {stream.id} ended with: {error}", flush=True)
        except TimeoutError:
            seen.error = f"stream {stream.id} hung"
        speaks.set()
        self.tally.update(events=len(seen.events), reconnections=stream.reconnections)
        return seen

    async def batch(self, numbers, way=None):
        """The ways take turns."""
        self._batches += 1
        way = way or (self.run, self.submit, self.upload)[self._batches % 3]
        picks = [number % len(self._lines) for number in numbers]
        if way == self.upload:  # A file has one endpoint.
            kin = [n for n, x in enumerate(self._lines) if x["url"] == self._lines[picks[0]]["url"]]
            picks = [kin[pick % len(kin)] for pick in picks]
        seen = SeenBatch(dict(zip(map(str, numbers), picks, strict=True)))
        lines = [self._lines[pick] | {"custom_id": name} for name, pick in seen.requests.items()]
        try:
            async with asyncio.timeout(PATIENCE):
                async for result in way(f"batch-{self._batches}", lines):
                    seen.results.append(msgspec.to_builtins(result))
        except (TimeoutError, TailraceError, _Refused) as error:  # The checker finds its lines.
            print(f"Lines {numbers} by {way.__name__} ended with: {error!r}", flush=True)
        self.tally[f"lines by {way.__name__}"] += len(lines)
        return seen

    async def run(self, name, lines):
        async with AsyncBatchClient(self._redis_url, patience=PATIENCE) as client:
            async for result in client.run(lines):
                yield result

    async def submit(self, name, lines):
        """One client submits, and another reads to the end, so it would see a result too many."""
        async with AsyncBatchClient(self._redis_url, patience=PATIENCE) as client:
            await client.submit(name, lines)
        async with AsyncBatchClient(self._redis_url, patience=PATIENCE) as client:
            async for result in client.results(name, delete=True):
                yield result

    async def upload(self, name, lines):
        headers = {"Authorization": f"Bearer {KEYS['files']}"}
        timeout = aiohttp.ClientTimeout(sock_connect=3, sock_read=10)
        async with aiohttp.ClientSession(headers=headers, timeout=timeout) as http:
            files = await self._through_http(http, lines)
        for line in b"".join(files).splitlines():
            yield json.loads(line)

    async def _through_http(self, http, lines):
        content = "".join(f"{json.dumps(line)}\n" for line in lines).encode()

        def form():
            data = aiohttp.FormData({"purpose": "batch"})
            data.add_field("file", content, filename="lines.jsonl")
            return data

        file = json.loads(await self._ask(http, "POST", "files", form))
        terms = {"input_file_id": file["id"], "endpoint": lines[0]["url"]}
        terms["completion_window"] = "30d"  # Longer than any skew of a clock.
        batch = json.loads(await self._ask(http, "POST", "batches", json=terms))
        while batch["status"] not in ("completed", "failed", "expired", "cancelled"):
            await asyncio.sleep(0.5)
            batch = json.loads(await self._ask(http, "GET", f"batches/{batch['id']}"))
        names = filter(None, (batch["output_file_id"], batch["error_file_id"]))
        return [await self._ask(http, "GET", f"files/{name}/content") for name in names]

    async def _ask(self, http, method, path, form=lambda: None, **options):
        """Tries the gateways in turn, after the errors that OpenAI's client retries."""
        while True:
            for url in self._urls:
                with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                    request = http.request(method, f"{url}/v1/{path}", data=form(), **options)
                    async with request as response:
                        body = await response.read()
                    if response.ok:
                        return body
                    if response.status not in (408, 429) and response.status < 500:
                        raise _Refused(body)
            await asyncio.sleep(0.2)
