"""Serving the console's files. They hold no data, so they need no key."""

from __future__ import annotations

import hashlib
from functools import partial
from importlib import resources
from pathlib import PurePath

from aiohttp import web

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # With no policy allowed, no string can become markup.
    "trusted-types 'none'",
]
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # Or an upgrade could mix old modules with new ones.
}
_FILES = {
    "/" if file.name == "index.html" else f"/console/{file.name}": file
    for file in (resources.files(__package__) / "static").iterdir()
    if PurePath(file.name).suffix in _TYPES
}
PATHS = frozenset(_FILES)


def install(app: web.Application) -> None:
    for path, file in _FILES.items():
        body, kind = file.read_bytes(), _TYPES[PurePath(file.name).suffix]
        app.router.add_get(path, partial(_serve, body, kind, hashlib.sha256(body).hexdigest()[:32]))


async def _serve(body: bytes, kind: str, tag: str, request: web.Request) -> web.Response:
    headers = _HEADERS | {"ETag": f'"{tag}"'}
    if any(known.value == tag for known in request.if_none_match or ()):
        return web.Response(status=304, headers=headers)
    return web.Response(body=body, content_type=kind, charset="utf-8", headers=headers)
