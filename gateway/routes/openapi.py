"""`GET /openapi.json`. `python -m scripts.openapi` writes the file."""

from __future__ import annotations

from importlib import resources

from aiohttp import web

PATH = "/openapi.json"


def install(app: web.Application) -> None:
    document = (resources.files(__package__) / "openapi.json").read_bytes()

    async def serve(request: web.Request) -> web.Response:
        return web.Response(body=document, content_type="application/json")

    app.router.add_get(PATH, serve)
