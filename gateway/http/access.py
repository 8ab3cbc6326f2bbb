"""Keeping other machines and other sites' pages out of a gateway that has no API key."""

from __future__ import annotations

import contextlib
import ipaddress
import socket

from aiohttp import web
from yarl import URL

from tailrace.gateway.bodies import quote
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import RequestError, SetupError


def check_exposure(settings: GatewaySettings) -> None:
    """Raise `SetupError` if other machines could call the gateway with no key."""
    host = settings.published_host or settings.host
    if not settings.api_keys and not settings.no_auth and not _is_loopback(host):
        raise SetupError(
            f"With no API key, anyone who can reach {host} could use this server; set --api-key "
            "(TAILRACE_API_KEY), or --no-auth (TAILRACE_NO_AUTH=true) if something else guards it"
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
