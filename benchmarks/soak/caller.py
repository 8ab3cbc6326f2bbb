"""What the exchanges share: their connections, and text and schemas that never repeat."""

import json
import random
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import aiohttp

from tailrace import AsyncBatchClient
from tests.support.deployment import MODEL

CHAT = "/v1/chat/completions"


@dataclass
class Caller:
    http: aiohttp.ClientSession
    inbox: AsyncBatchClient
    rng: random.Random
    requests: int = 0  # Over HTTP, and lines of batches.

    def name(self) -> str:
        return f"n{self.rng.getrandbits(48):x}"

    def text(self) -> str:
        return " ".join(str(self.rng.randrange(1000)) for _ in range(self.rng.randint(2, 20)))

    def chat(self, **fields: Any) -> dict:
        messages = [{"role": "user", "content": self.text()}]
        length = self.rng.randint(4, 24)
        return {"model": MODEL, "messages": messages, "max_tokens": length} | fields

    def schema(self) -> dict:
        """Its values are short, so that even random weights come to an end."""
        kinds = [
            {"type": "boolean"},
            {"type": "integer", "minimum": 0, "maximum": self.rng.randint(1, 9999)},
            {"type": "string", "maxLength": self.rng.randint(1, 12)},
            {"enum": [self.name(), self.name()]},
        ]
        properties = {self.name(): kind for kind in self.rng.sample(kinds, 2)}
        closed = {"required": list(properties), "additionalProperties": False}
        return {"type": "object", "properties": properties} | closed

    async def open(
        self, method: str, path: str, status: int = 200, **options: Any
    ) -> aiohttp.ClientResponse:
        self.requests += 1
        reply = await self.http.request(method, path, **options)
        assert reply.status == status, (path, reply.status, await reply.text())
        return reply

    async def ask(self, method: str, path: str, status: int = 200, **options: Any) -> Any:
        async with await self.open(method, path, status, **options) as reply:
            return await reply.json()

    async def stream(self, path: str, body: dict) -> list[dict]:
        async with await self.open("POST", path, json=body | {"stream": True}) as reply:
            return [event async for _, event in events(reply)]


async def events(reply: aiohttp.ClientResponse) -> AsyncIterator[tuple[str | None, dict]]:
    """Each with its id, if the stream is resumable."""
    fields: dict[str, str] = {}
    async for line in reply.content:
        name, _, value = line.decode().rstrip("\n").partition(": ")
        if value:
            fields[name] = value
        elif fields:
            if fields.get("data", "[DONE]") != "[DONE]":
                yield fields.get("id"), json.loads(fields["data"])
            fields = {}
