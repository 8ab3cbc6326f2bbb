"""The clients for gateways, whose streams go on through the loss of any gateway."""

from __future__ import annotations

import asyncio
import contextlib
import io
import random
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp
import msgspec

from tailrace.client.background import wait_for
from tailrace.client.errors import ApiError, Unreachable

PATIENCE = 60.0
SILENCE = 25.0  # A gateway pings after 10 s.

Event = dict[str, Any]

_BRIEF = 3.0  # Seconds for connecting, and for requests that a healthy gateway answers at once.
_TRANSIENT = frozenset({408, 429, 502, 503, 504})
_DONE = b"[DONE]"
_PINGS = frozenset({"ping", "response.in_progress"})
_ENDINGS = frozenset({"message_stop", "response.completed", "response.incomplete"})
_LINK_ERRORS = (aiohttp.ClientError, OSError)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


class _SseFrame(NamedTuple):
    id: str | None
    data: bytes  # Empty for a comment.


class _SseParser:
    """An incremental parser of server-sent events. It never gives a frame that was cut short."""

    def __init__(self) -> None:
        self._rest = bytearray()
        self._id: str | None = None
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> list[_SseFrame]:
        self._rest += chunk
        if b"\n" not in chunk:
            return []
        *lines, self._rest = self._rest.split(b"\n")
        return [frame for line in lines if (frame := self._take(bytes(line.removesuffix(b"\r"))))]

    def _take(self, line: bytes) -> _SseFrame | None:
        name, colon, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            self._data.append(value)
        elif name == b"id":
            self._id = value.decode()
        elif colon and not name:
            return _SseFrame(None, b"")
        elif not line and self._data:
            frame = _SseFrame(self._id, b"\n".join(self._data))
            self._id, self._data = None, []
            return frame
        return None


class _Gateways:
    """The gateways that a client may use, and its terms for them."""

    def __init__(
        self, urls: str | Sequence[str], api_key: str | None, patience: float, silence: float
    ) -> None:
        self.urls = [_root(url) for url in ([urls] if isinstance(urls, str) else urls)]
        if not self.urls:
            raise ValueError("Give the URL of at least one gateway")
        self.headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.patience = patience
        self.silence = silence
        self.preferred = 0  # The last that worked.


class _Failover:
    """One request's way round the gateways. It pauses after each round in which all failed."""

    def __init__(self, gateways: _Gateways) -> None:
        self._gateways = gateways
        self._index = gateways.preferred
        self._failures = 0
        self._deadline = 0.0
        self._pause = _FIRST_PAUSE

    @property
    def url(self) -> str:
        return self._gateways.urls[self._index]

    def all_urls(self) -> list[str]:
        urls = self._gateways.urls
        return urls[self._index :] + urls[: self._index]

    def succeeded(self) -> None:
        self._failures = 0
        self._gateways.preferred = self._index

    async def move_on(self, cause: Exception, at_least: float = 0) -> None:
        """Raises `Unreachable` once patience has run out, and each gateway has had its turn."""
        patience, count = self._gateways.patience, len(self._gateways.urls)
        if not self._failures:
            self._deadline, self._pause = time.monotonic() + patience, _FIRST_PAUSE
        self._failures += 1
        pause = at_least
        if self._failures % count == 0:
            pause += self._pause * random.uniform(0.5, 1)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        if pause and time.monotonic() + pause > self._deadline:
            raise Unreachable(
                f"No gateway could serve the request within {patience:g} s. The last was "
                f"{urlsplit(self.url).netloc.rpartition('@')[2]}: {str(cause) or repr(cause)}"
            ) from cause
        self._index = (self._index + 1) % count
        await asyncio.sleep(pause)


def _root(url: str) -> str:
    if urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname:
        raise ValueError(f"A gateway's URL looks like http://HOST:PORT, not {url!r}")
    return url.rstrip("/").removesuffix("/v1")


class _Reconnect(Exception):
    """This connection is over, but another may do."""

    def __init__(self, cause: Exception, wait: float = 0) -> None:
        self.cause = cause
        self.wait = wait


class _ResumableRequest:
    """One request, followed over as many connections as it takes."""

    def __init__(self, gateways: _Gateways, path: str, body: bytes, idempotency_key: str) -> None:
        self.job_id: str | None = None
        self.reconnections = 0
        self._gateways = gateways
        self._failover = _Failover(gateways)
        self._path = path
        self._body = body
        self._key = {"Idempotency-Key": idempotency_key}
        self._last_event_id: str | None = None
        self._has_ended = False

    async def events(self) -> AsyncGenerator[Event, None]:
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=_BRIEF)
        async with aiohttp.ClientSession(headers=self._gateways.headers, timeout=timeout) as http:
            try:
                while not self._has_ended:
                    try:
                        async with await self._connect(http) as response:
                            parser = _SseParser()
                            while not self._has_ended:
                                for frame in parser.feed(await self._read(response)):
                                    if (event := self._accept(frame)) is not None:
                                        yield event
                    except _Reconnect as reconnect:
                        await self._failover.move_on(reconnect.cause, reconnect.wait)
                        self.reconnections += 1
            except (ApiError, Unreachable):  # The job is over, out of reach, or somebody else's.
                raise
            except BaseException:
                if not self._has_ended:
                    await self._cancel(http)
                raise

    async def _connect(self, http: aiohttp.ClientSession) -> aiohttp.ClientResponse:
        try:
            async with asyncio.timeout(self._gateways.silence):
                response = await self._send(http)
                if response.status == 200 and response.content_type == "text/event-stream":
                    self.job_id = response.headers.get("X-Request-Id")
                    return response
                async with response:
                    error = _api_error(await response.read(), response.status)
        except _LINK_ERRORS as failure:
            if type(failure) is not TimeoutError:
                raise _Reconnect(failure) from None
            # No headers come while a job waits for a worker, which the queue timeout bounds.
            if await self._ask(http, "GET", f"{self._failover.url}/ready") == 200:
                self._failover.succeeded()
            raise _Reconnect(TimeoutError("it did not answer")) from None
        if response.status not in _TRANSIENT or response.headers.get("X-Should-Retry") == "false":
            raise error
        # Limits are shared, so they hold at the next gateway too. Other troubles may be local.
        wait = response.headers.get("Retry-After", "") if response.status == 429 else ""
        raise _Reconnect(error, int(wait) if wait.isdecimal() else 0)

    async def _send(self, http: aiohttp.ClientSession) -> aiohttp.ClientResponse:
        root = self._failover.url
        if self._last_event_id:
            url, place = f"{root}/v1/streams/{self.job_id}", {"Last-Event-ID": self._last_event_id}
            return await http.get(url, headers=place, allow_redirects=False)
        headers = self._key | {"X-Resumable": "true", "Content-Type": "application/json"}
        body = io.BytesIO(self._body)  # Sent in pieces, however large.
        return await http.post(root + self._path, data=body, headers=headers, allow_redirects=False)

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        try:
            async with asyncio.timeout(self._gateways.silence):
                chunk = await response.content.readany()
        except TimeoutError:
            raise _Reconnect(TimeoutError("it fell silent")) from None
        except _LINK_ERRORS as failure:
            raise _Reconnect(failure) from None
        if not chunk:
            raise _Reconnect(ConnectionError("it closed the stream before its end"))
        return chunk

    def _accept(self, frame: _SseFrame) -> Event | None:
        """Only events from the job's log have an id. The others speak of one connection."""
        event: Event = {} if frame.data in (b"", _DONE) else msgspec.json.decode(frame.data)
        kind = event.get("type")
        if frame.id is None and frame.data and kind not in _PINGS:
            raise _Reconnect(ApiError(event))
        self._failover.succeeded()
        if frame.id is None:
            return None
        self._last_event_id = frame.id
        if "error" in event or kind == "response.failed":
            raise ApiError(event)
        self._has_ended = frame.data == _DONE or kind in _ENDINGS
        return event or None

    async def _cancel(self, http: aiohttp.ClientSession) -> None:
        for root in self._failover.all_urls():
            if await self._ask(http, "DELETE", f"{root}/v1/streams") in (200, 404):
                return

    async def _ask(self, http: aiohttp.ClientSession, method: str, url: str) -> int | None:
        with contextlib.suppress(*_LINK_ERRORS):
            async with asyncio.timeout(min(_BRIEF, self._gateways.silence)):
                request = http.request(method, url, headers=self._key, allow_redirects=False)
                async with request as response:
                    return response.status
        return None


def _api_error(data: bytes, status: int) -> ApiError:
    """A proxy's error may be anything."""
    with contextlib.suppress(ValueError):
        body = msgspec.json.decode(data)
        if isinstance(body, dict) and isinstance(body.get("error"), dict):
            return ApiError(body, status)
    message = f"Expected a stream, but got HTTP {status}: {data[:200].decode(errors='replace')!r}"
    return ApiError({"error": {"message": message}}, status)


class AsyncStream(AsyncIterator[Event], contextlib.AbstractAsyncContextManager["AsyncStream"]):
    """An iterator of the API's own events, each once and in order. Closing it cancels the job."""

    def __init__(self, request: _ResumableRequest) -> None:
        self._request = request
        self._events = request.events()
        self._turn = asyncio.Lock()  # A generator cannot be closed while it runs.

    @property
    def id(self) -> str | None:
        """The job's id, once a gateway has answered."""
        return self._request.job_id

    @property
    def reconnections(self) -> int:
        return self._request.reconnections

    async def __anext__(self) -> Event:
        async with self._turn:
            return await anext(self._events)

    async def aclose(self) -> None:
        async with self._turn:
            await self._events.aclose()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


class AsyncClient:
    """A client for asyncio, of one or more gateways that share a Redis.

    `patience` is the seconds of failed attempts, in a row, after which a stream gives up.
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


class Stream(Iterator[Event], contextlib.AbstractContextManager["Stream"]):
    """`AsyncStream`, blocking."""

    def __init__(self, stream: AsyncStream) -> None:
        self._stream = stream

    @property
    def id(self) -> str | None:
        """The job's id, once a gateway has answered."""
        return self._stream.id

    @property
    def reconnections(self) -> int:
        return self._stream.reconnections

    def __next__(self) -> Event:
        try:
            return wait_for(self._stream.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        wait_for(self._stream.aclose())

    def __exit__(self, *exception: object) -> None:
        self.close()


class Client:
    """`AsyncClient`, blocking. Threads may share one, and it works inside a notebook too."""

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
