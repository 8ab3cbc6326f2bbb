"""The client for asyncio."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Self

import msgspec

from tailrace.protocol.client.exchange import Event, _ResumableRequest
from tailrace.protocol.client.gateways import _Gateways

PATIENCE = 60.0
SILENCE = 25.0  # A gateway pings after 10 s.


class AsyncStream:
    """The API's own events, each once and in order. Closing it before its end cancels the job."""

    def __init__(self, exchange: _ResumableRequest) -> None:
        self._exchange = exchange
        self._events = exchange.events()
        self._turn = asyncio.Lock()  # A generator cannot be closed while it runs.

    @property
    def id(self) -> str | None:
        """The job's id, once a gateway has answered."""
        return self._exchange.job_id

    @property
    def reconnections(self) -> int:
        return self._exchange.reconnections

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        async with self._turn:
            return await anext(self._events)

    async def aclose(self) -> None:
        async with self._turn:
            await self._events.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


class AsyncClient:
    """`patience` is the seconds of failed attempts, in a row, after which a stream gives up.
    `silence` is the seconds without a byte after which a connection counts as dead.
    """

    def __init__(
        self,
        urls: str | Sequence[str],
        api_key: str | None = None,
        *,
        patience: float = PATIENCE,
        silence: float = SILENCE,
    ) -> None:
        self._gateways = _Gateways(urls, api_key, patience, silence)

    def stream(
        self, path: str, body: Mapping[str, Any], *, idempotency_key: str | None = None
    ) -> AsyncStream:
        """The request is sent when the first event is asked for."""
        data = msgspec.json.encode({**body, "stream": True})
        key = idempotency_key or secrets.token_hex(16)
        return AsyncStream(_ResumableRequest(self._gateways, f"/{path.lstrip('/')}", data, key))
