"""The gateways that a client may use, and how it moves from one to the next."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Sequence
from urllib.parse import urlsplit

from tailrace.protocol.client.errors import Unreachable

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


class _Gateways:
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
