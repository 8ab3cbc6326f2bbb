import asyncio
import contextlib
import gzip
from types import SimpleNamespace

import pytest
from aiohttp import web


@pytest.fixture
async def start_host():
    """Starts a server of images on loopback. `/slow/*` answers once `release` is set."""

    async def start():
        host = SimpleNamespace(requests=[], release=asyncio.Event())

        async def answer(request):
            host.requests.append(request)
            match request.path.split("/")[1:]:
                case ["redirect"]:
                    raise web.HTTPFound(request.query.get("to", "/redirect"))
                case ["missing"]:
                    raise web.HTTPNotFound
                case ["zeros", size]:
                    body = gzip.compress(bytes(int(size)))
                    return web.Response(body=body, headers={"Content-Encoding": "gzip"})
                case ["slow", _]:
                    await host.release.wait()
            return web.Response(body=request.path.encode(), headers={"Set-Cookie": "seen=1"})

        app = web.Application()
        app.router.add_get("/{path:.*}", answer)
        runner = web.AppRunner(app, handler_cancellation=True)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        stack.callback(host.release.set)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        host.stop = runner.cleanup
        host.port = runner.addresses[0][1]
        host.name = f"127.0.0.1:{host.port}"
        host.url = f"http://{host.name}"
        return host

    async with contextlib.AsyncExitStack() as stack:
        yield start


@pytest.fixture
async def host(start_host):
    return await start_host()
