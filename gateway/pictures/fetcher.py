"""Fetches pictures, from the hosts that the operator has listed and from no other."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from typing import Self

import aiohttp
from yarl import URL

from tailrace.gateway.bodies import quote
from tailrace.gateway.limits import MAX_REDIRECTS

_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_HEADERS = {"Accept": "image/png, image/jpeg, image/webp, image/gif", "User-Agent": "tailrace"}
_CHUNK = 2**16


class FetchError(Exception):
    """Its message is for the client."""


class ImageFetcher:
    """A host that is listed without a port stands for the usual one of each scheme."""

    def __init__(self, hosts: Sequence[str]) -> None:
        listed = [URL(f"{scheme}://{host}") for host in hosts for scheme in ("http", "https")]
        self._origins = {_origin(url) for url in listed}

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # Or slow fetches would queue the others.
            cookie_jar=aiohttp.DummyCookieJar(),  # One client's cookies must not serve another.
            headers=_HEADERS,
            timeout=aiohttp.ClientTimeout(),  # The caller times all of a request's pictures.
            trust_env=False,
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    def check(self, link: str, base: URL | None = None) -> URL:
        """The very object that is checked is then fetched, so no two parsers can disagree."""
        subject = "it redirects to a URL that" if base else "its URL"
        if not self._origins:
            raise FetchError(
                "this server fetches no pictures; send it in base64, "
                "or have its host listed with --picture-host"
            )
        try:
            url = base.join(URL(link)) if base else URL(link)
            origin = _origin(url)
        except (ValueError, IndexError):
            raise FetchError(f"{subject} is malformed") from None
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise FetchError(f"{subject} does not begin with http:// or https:// and a host")
        if url.raw_user is not None or url.raw_password is not None:
            raise FetchError(f"{subject} holds a user name or a password")
        if origin not in self._origins:
            raise FetchError(
                f"{subject} is on {quote(f'{url.raw_host}:{url.port}')}, "
                "which is not listed with --picture-host; send the picture in base64"
            )
        return url

    async def chunks(self, url: URL) -> AsyncGenerator[bytes]:
        """The body at a URL from `check`, decompressed no faster than it is read."""
        try:
            for _ in range(MAX_REDIRECTS + 1):
                async with self._session.get(url, allow_redirects=False) as response:
                    if response.status in _REDIRECTS and "Location" in response.headers:
                        url = self.check(response.headers["Location"], url)
                        continue
                    if response.status != 200:
                        raise FetchError(f"its host answered with status {response.status}")
                    async for chunk in response.content.iter_chunked(_CHUNK):
                        yield chunk
                    return
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # The error's own text may tell of addresses that only the gateway should know.
            raise FetchError(f"fetching it failed ({type(error).__name__})") from error
        raise FetchError(f"it redirects more than {MAX_REDIRECTS} times")


def _origin(url: URL) -> tuple[str, str | None, int | None]:
    return url.scheme, url.raw_host, url.port
