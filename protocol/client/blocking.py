"""The client for plain code. It runs the other on a thread, so it works inside a notebook too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

from tailrace.protocol.client.asynchronous import PATIENCE, SILENCE, AsyncClient, AsyncStream
from tailrace.protocol.client.background import wait_for
from tailrace.protocol.client.exchange import Event


class Stream:
    """The API's own events, each once and in order. Closing it before its end cancels the job."""

    def __init__(self, stream: AsyncStream) -> None:
        self._stream = stream

    @property
    def id(self) -> str | None:
        """The job's id, once a gateway has answered."""
        return self._stream.id

    @property
    def reconnections(self) -> int:
        return self._stream.reconnections

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        try:
            return wait_for(self._stream.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        wait_for(self._stream.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Client:
    """`AsyncClient`, blocking. Threads may share one."""

    def __init__(
        self,
        urls: str | Sequence[str],
        api_key: str | None = None,
        *,
        patience: float = PATIENCE,
        silence: float = SILENCE,
    ) -> None:
        self._client = AsyncClient(urls, api_key, patience=patience, silence=silence)

    def stream(
        self, path: str, body: Mapping[str, Any], *, idempotency_key: str | None = None
    ) -> Stream:
        """The request is sent when the first event is asked for."""
        return Stream(self._client.stream(path, body, idempotency_key=idempotency_key))
