import asyncio
import contextlib
import gzip
from types import SimpleNamespace

import pytest
from aiohttp import web

from tailrace.protocol.jobs import images_in
from tests.gateway.conftest import CHAT_PATH, MODEL
from tests.support.images import asking, chat_part


def received(worker):
    """The last job's messages, each as its role and its texts and images in order."""
    job = worker.jobs[-1]
    image_data = worker.image_data_by_job[job.id]
    assert set(image_data) == {image.source for image in images_in(job.task)}
    messages = []
    for message in job.task.prompts[0].messages:
        pieces, start = [], 0
        for image in message.images:
            pieces += [message.content[start : image.at], image_data[image.source]]
            start = image.at
        messages.append((message.role, *filter(None, [*pieces, message.content[start:]])))
    return messages


async def show(gateway, *images, **options):
    """The status of a chat about these images, and its error if any."""
    body = {"model": MODEL, "messages": asking(*map(chat_part, images))}
    response = await gateway.http.post(CHAT_PATH, json=body, **options)
    return response.status, (await response.json()).get("error")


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
