import contextlib
import ssl
from types import SimpleNamespace

import aiohttp
import anthropic
import openai
import pytest
from aiohttp import web

from tailrace.gateway.app import RELAY
from tailrace.gateway.server import create_producer, create_runner
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.queue.producer import Producer
from tests.gateway.support import MODEL
from tests.gateway.worker import ScriptedWorker

_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Or each SDK client loads every root certificate.


@pytest.fixture
def worker(deployment, cell):
    url, shard = deployment.url, deployment.workers_shard
    if not shard.is_home:
        ScriptedWorker(url, cell, MODEL, shard=deployment.home).announce()
    with ScriptedWorker(url, cell, MODEL, shard=shard) as worker:
        yield worker


@pytest.fixture
async def start_gateway(deployment, cell):
    """Starts a gateway in this process, and returns a raw client and the two SDKs'."""

    async def start(redis_url=deployment.url, queue=None, port=0, **settings):
        settings = GatewaySettings(redis_url=redis_url, cell=cell, grace_period=0, **settings)
        producer = Producer(redis_url, cell, **queue) if queue else create_producer(settings)
        runner = create_runner(settings, await stack.enter_async_context(producer))
        await runner.setup()
        serving = await stack.enter_async_context(contextlib.AsyncExitStack())
        serving.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", port).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        options = {"api_key": "unused", "max_retries": 0}
        sdk = openai.AsyncOpenAI(
            base_url=f"{url}/v1", http_client=openai.DefaultAsyncHttpxClient(verify=_TLS), **options
        )
        claude = anthropic.AsyncAnthropic(
            base_url=url, http_client=anthropic.DefaultAsyncHttpxClient(verify=_TLS), **options
        )
        return SimpleNamespace(
            url=url,
            port=runner.addresses[0][1],
            relay=runner.app[RELAY],
            stop=serving.aclose,
            http=await stack.enter_async_context(aiohttp.ClientSession(url)),
            sdk=await stack.enter_async_context(sdk),
            claude=await stack.enter_async_context(claude),
        )

    async with contextlib.AsyncExitStack() as stack:
        yield start


@pytest.fixture
async def gateway(worker, start_gateway):
    return await start_gateway()
