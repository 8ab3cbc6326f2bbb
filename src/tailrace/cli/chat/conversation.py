"""The history of a chat, and the gateway that continues it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import click
import msgspec

from tailrace.cli.terminal import escape_controls
from tailrace.protocol.client import ApiError, Client, Unreachable

REASONING, CONTENT = "reasoning_content", "content"
_LISTING_TIMEOUT = 10.0

Message = dict[str, str]


class ChatError(click.ClickException):
    """Its words may quote the server's."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(escape_controls(message))
        self.code = code


class _ServedId(msgspec.Struct):
    id: str


class _ServedIds(msgspec.Struct):
    data: list[_ServedId]


class ChatServer:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = url
        self.client = Client(url, api_key)
        self._key = api_key

    def choose_model(self, wanted: str | None, or_first: bool = False) -> str:
        """Fails at once where a stream would wait for a gateway to come back."""
        names = self.models()
        if wanted is not None and wanted in names:
            return wanted
        if not names:
            raise ChatError(f"{self.url} serves no model yet; start a worker")
        if wanted is not None and not or_first:
            raise ChatError(f"{self.url} does not serve {wanted}; choose from {', '.join(names)}")
        return names[0]

    def models(self) -> list[str]:
        try:
            status, body = asyncio.run(self._get("/v1/models"))
        except (aiohttp.ClientError, OSError) as error:
            raise ChatError(
                f"No server answers at {self.url} ({str(error) or 'it is silent'}); "
                "start one with `tailrace serve`, or check --url"
            ) from error
        if status == 401:
            problem = "refused the key; check" if self._key else "needs a key; give it with"
            raise ChatError(f"{self.url} {problem} --api-key or TAILRACE_API_KEY")
        try:
            return [model.id for model in msgspec.json.decode(body, type=_ServedIds).data]
        except ValueError:
            remedy = "look at the gateway's log" if status >= 500 else "check --url"
            raise ChatError(f"{self.url} lists no models (HTTP {status}); {remedy}") from None

    async def _get(self, path: str) -> tuple[int, bytes]:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        async with (
            asyncio.timeout(_LISTING_TIMEOUT),
            aiohttp.ClientSession(headers=headers) as http,
            http.get(self.url + path, allow_redirects=False) as response,
        ):
            return response.status, await response.read()


@dataclass
class ChatHistory:
    gateway: ChatServer
    model: str
    system: str | None
    sampling: Mapping[str, Any]
    turns: list[tuple[str, Message]] = field(default_factory=list)  # Each question and its answer.

    def ask(self, question: str, show: Callable[[str, str], None]) -> str | None:
        """Shows each piece and its kind as it comes, and returns the reason for the answer's end.

        However that ends, the history keeps the turn as far as it came, if any text did.
        """
        body = {"model": self.model, "messages": self._messages(question), **self.sampling}
        answer, reason = {"role": "assistant"}, None
        try:
            with self.gateway.client.stream("/v1/chat/completions", body) as chunks:
                for choice in (choice for chunk in chunks for choice in chunk["choices"]):
                    reason = choice.get("finish_reason")
                    for kind in (REASONING, CONTENT):
                        if piece := choice["delta"].get(kind):
                            answer[kind] = answer.get(kind, "") + piece
                            show(kind, piece)
        except ApiError as error:
            raise ChatError(error.message, error.code) from error
        except Unreachable as error:
            raise ChatError(str(error)) from error
        finally:
            if CONTENT in answer or reason:
                self.turns.append((question, {CONTENT: "", **answer}))
        return reason

    def _messages(self, question: str) -> list[Message]:
        messages = [{"role": "system", CONTENT: _valid(self.system)}] if self.system else []
        for asked, answer in self.turns:
            messages += [{"role": "user", CONTENT: _valid(asked)}, answer]
        return [*messages, {"role": "user", CONTENT: _valid(question)}]


def _valid(text: str) -> str:
    """Python keeps an argument's bytes that are not UTF-8 as surrogates, which JSON cannot hold."""
    return text.encode(errors="surrogateescape").decode(errors="replace")
