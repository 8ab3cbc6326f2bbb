"""Who may call the gateway: the checks that stand in for an API key, and CORS."""

from __future__ import annotations

import contextlib
import ipaddress
import re
import socket
from collections.abc import Iterable

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from tailrace.gateway.http.bodies import quote
from tailrace.gateway.http.key_file import parse_key_file, read_key_file
from tailrace.gateway.http.tls import tls_context
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import RequestError, SetupError

_EXPOSED = (
    "X-Request-Id, Request-Id, Retry-After, X-Should-Retry, X-Unenforced, "
    "X-RateLimit-Limit-Requests, X-RateLimit-Remaining-Requests, X-RateLimit-Reset-Requests, "
    "X-RateLimit-Limit-Tokens, X-RateLimit-Remaining-Tokens, X-RateLimit-Reset-Tokens"
)
_HEADER_NAMES = re.compile(r"[A-Za-z0-9_, -]+")


def check_settings(settings: GatewaySettings) -> None:
    """Raise `SetupError` for a bad key file or certificate, or for no guard at all."""
    check_exposure(settings)
    if path := settings.key_file:
        parse_key_file(path, read_key_file(path), settings.api_keys)
    tls_context(settings)


def check_exposure(settings: GatewaySettings) -> None:
    """Raise `SetupError` if other machines could call the gateway with no key."""
    host = settings.published_host or settings.host
    if not settings.has_keys and not settings.no_auth and not _is_loopback(host):
        raise SetupError(
            f"With no API key, anyone who can reach {host} could use this server; set --api-key "
            "(TAILRACE_API_KEY) or --key-file, or --no-auth (TAILRACE_NO_AUTH=true) if something "
            "else guards it"
        )


def _is_loopback(host: str) -> bool:
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), None)
    except (OSError, UnicodeError):
        raise SetupError(f"Cannot listen on {host}: unknown host; choose another --host") from None
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in addresses)


class OriginGuard:
    """The check of `Host` and `Origin` that stands in for a key.

    A browser lets any page post to any address, but names the page in `Origin`. A page can also
    point its own name at this machine (DNS rebinding), and then only `Host` gives it away.
    """

    def __init__(self, settings: GatewaySettings) -> None:
        self._checks_host = not settings.no_auth
        self._allowed_hosts = {_name(host) for host in settings.allowed_hosts}
        self._names = self._allowed_hosts | {"localhost", _name(settings.host)}
        self._origins = {origin.lower() for origin in settings.cors_origins}

    def check(self, request: web.Request) -> None:
        host = request.headers.get("Host", "")  # No browser leaves it out.
        if host and self._checks_host and not self._is_known(_parse(f"//{host}")):
            raise RequestError(
                f"This server has no API key, so it does not answer to the name {quote(host)}; "
                "start it with that name as an --allowed-host, or with an --api-key",
                code="host_not_allowed",
                status=403,
            )
        origin = request.headers.get("Origin")
        if origin is None or self._origins & {origin, "*"}:
            return
        # No page can set this header, which holds even if a proxy has rewritten `Host`.
        if request.headers.get("Sec-Fetch-Site") == "same-origin" or self._is_own(origin, host):
            return
        raise RequestError(
            f"This server has no API key, so pages of {quote(origin)} may not call it; start it "
            "with that as a --cors-origin, or with a proxy's name as an --allowed-host",
            code="origin_not_allowed",
            status=403,
        )

    def _is_known(self, url: URL) -> bool:
        name = _name(url.raw_host or "")
        with contextlib.suppress(ValueError):
            return name in self._names or bool(ipaddress.ip_address(name))
        return False

    def _is_own(self, origin: str, host: str) -> bool:
        page = _parse(origin)
        own = _parse(f"{page.scheme}://{host}")  # Behind a proxy, we cannot know the scheme.
        if not page.raw_host:
            return False
        if page.raw_host == own.raw_host and (own.explicit_port or page.port == own.port):
            return page.port == own.port
        # A proxy has put our address in place of its name, or has dropped its port.
        return _name(page.raw_host) in self._allowed_hosts


def _parse(text: str) -> URL:
    try:
        return URL(text)
    except ValueError:
        return URL()


def _name(host: str) -> str:
    return host.lower().strip("[]").removesuffix(".")


class Cors:
    """Lets pages from chosen origins call the gateway from a browser."""

    def __init__(self, origins: Iterable[str]) -> None:
        self._origins = {origin.lower() for origin in origins}

    def install(self, app: web.Application, position: int) -> None:
        """A preflight has no API key, so `position` must come before the middleware for keys."""

        @web.middleware
        async def preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
            asks = (
                request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers
            )
            return _permit(request) if asks and self._allowed(request) else await handler(request)

        app.middlewares.insert(position, preflight)
        app.on_response_prepare.append(self._mark)

    async def _mark(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add("Vary", "Origin")
        if origin := self._allowed(request):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = _EXPOSED

    def _allowed(self, request: web.Request) -> str | None:
        origin = request.headers.get("Origin")
        if origin in self._origins:
            return origin
        return "*" if origin and "*" in self._origins else None


def _permit(request: web.Request) -> web.Response:
    headers = {"Access-Control-Allow-Methods": "GET, POST, DELETE", "Access-Control-Max-Age": "600"}
    # Each SDK adds headers of its own, and `*` would not cover Authorization.
    if _HEADER_NAMES.fullmatch(names := request.headers.get("Access-Control-Request-Headers", "")):
        headers["Access-Control-Allow-Headers"] = names
    return web.Response(status=204, headers=headers)
