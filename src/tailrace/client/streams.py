"""One request, followed over as many connections as it takes."""

from __future__ import annotations

import asyncio
import contextlib
import io
from collections.abc import AsyncGenerator
from typing import Any

import aiohttp
import msgspec

from tailrace.protocol.client.errors import ApiError, Unreachable
from tailrace.protocol.client.gateways import _Failover, _Gateways
from tailrace.protocol.client.sse import _SseFrame, _SseParser

Event = dict[str, Any]

_BRIEF = 3.0  # Seconds for connecting, and for requests that a healthy gateway answers at once.
_TRANSIENT = frozenset({408, 429, 502, 503, 504})
_DONE = b"[DONE]"
_PINGS = frozenset({"ping", "response.in_progress"})
_ENDINGS = frozenset({"message_stop", "response.completed", "response.incomplete"})
_LINK_ERRORS = (aiohttp.ClientError, OSError)


class _Reconnect(Exception):
    """This connection is over, but another may do."""

    def __init__(self, cause: Exception, wait: float = 0) -> None:
        self.cause = cause
        self.wait = wait


class _ResumableRequest:
    def __init__(self, gateways: _Gateways, path: str, body: bytes, idempotency_key: str) -> None:
        self.job_id: str | None = None
        self.reconnections = 0
        self._gateways = gateways
        self._rotation = _Failover(gateways)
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
                    except _Reconnect as setback:
                        await self._rotation.move_on(setback.cause, setback.wait)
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
            if await self._ask(http, "GET", f"{self._rotation.url}/ready") == 200:
                self._rotation.succeeded()
            raise _Reconnect(TimeoutError("it did not answer")) from None
        if response.status not in _TRANSIENT or response.headers.get("X-Should-Retry") == "false":
            raise error
        # Limits are shared, so they hold at the next gateway too. Other troubles may be local.
        wait = response.headers.get("Retry-After", "") if response.status == 429 else ""
        raise _Reconnect(error, int(wait) if wait.isdecimal() else 0)

    async def _send(self, http: aiohttp.ClientSession) -> aiohttp.ClientResponse:
        root = self._rotation.url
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
        self._rotation.succeeded()
        if frame.id is None:
            return None
        self._last_event_id = frame.id
        if "error" in event or kind == "response.failed":
            raise ApiError(event)
        self._has_ended = frame.data == _DONE or kind in _ENDINGS
        return event or None

    async def _cancel(self, http: aiohttp.ClientSession) -> None:
        for root in self._rotation.all_urls():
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
