import asyncio
import contextlib
import subprocess
import sys

import pytest

from tailrace import ApiError, AsyncClient, Client, Unreachable
from tailrace.client.streams import _SseFrame, _SseParser
from tailrace.gateway.serving import relay
from tailrace.protocol.events import Failed
from tailrace.protocol.queue.admission import AdmissionLimits
from tailrace.protocol.queue.cell import Keys
from tests.gateway import script
from tests.gateway.conftest import gateway, start_gateway, worker  # noqa: F401
from tests.gateway.support import BODIES, CHAT, CHAT_PATH, MODEL, read_frames, until
from tests.support.processes import free_port

# ruff: noqa: F811


@contextlib.asynccontextmanager
async def unreliable(gateway, allowance, *, goes_silent=False):
    """A proxy whose nth connection carries only `allowance(n)` bytes of the reply."""
    connections = []

    async def serve(reader, writer):
        connections.append(asyncio.current_task())
        left = allowance(len(connections))
        replies, upstream = await asyncio.open_connection("127.0.0.1", gateway.port)

        async def forward():
            while data := await reader.read(2**16):
                upstream.write(data)

        forwarding = asyncio.create_task(forward())
        with contextlib.suppress(asyncio.CancelledError, ConnectionError):
            while left and (data := await replies.read(left)):
                writer.write(data)
                left -= len(data)
            if goes_silent:
                await forwarding
        forwarding.cancel()
        writer.close()
        upstream.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        for connection in connections:
            connection.cancel()
        await asyncio.gather(*connections)


async def uncut(gateway, stream):
    data = await (await gateway.http.get(f"/v1/streams/{stream.id}")).read()
    return read_frames(b"\n".join(x for x in data.split(b"\n") if not x.startswith(b"id: ")))


def text_of(chunks):
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


@pytest.mark.parametrize("path", BODIES)
async def test_connections_cut_anywhere_lose_and_repeat_nothing(gateway, worker, path):
    worker.script = script.records if path == "/v1/completions" else script.AGENT_TURN
    async with unreliable(gateway, lambda n: 173 * n) as url:
        stream = AsyncClient([url] * 8).stream(path, BODIES[path])
        events = [event async for event in stream]
    assert events == await uncut(gateway, stream)
    assert stream.reconnections >= 4
    assert len(worker.jobs) == 1


@pytest.mark.parametrize("allowance", [0, 900])
async def test_refusing_and_silent_gateways_are_passed_over(gateway, worker, allowance):
    async with unreliable(gateway, lambda n: allowance, goes_silent=True) as silent:
        urls = [f"http://127.0.0.1:{free_port()}", silent, f"{gateway.url}/v1/"]
        stream = AsyncClient(urls, silence=0.3).stream(CHAT_PATH, CHAT)
        assert text_of([event async for event in stream]) == "Olé 0"
    assert len(worker.jobs) == 1


@pytest.mark.parametrize("path", BODIES)
async def test_shutdown_and_pings_stay_out_of_sight(
    gateway, start_gateway, worker, path, monkeypatch
):
    monkeypatch.setattr(relay, "PING_INTERVAL", 0.005)
    other, worker.hold_back = await start_gateway(), 3
    stream = AsyncClient([gateway.url, other.url]).stream(path, BODIES[path])
    first, rest = await anext(stream), asyncio.create_task(collect(stream))
    gateway.relay.drain(0.1)
    await until(lambda: stream.reconnections)
    worker.hold_back = 0
    assert [first, *await rest] == await uncut(other, stream)


async def collect(stream):
    return [event async for event in stream]


async def test_full_queue_is_waited_out_unless_that_takes_too_long(worker, start_gateway):
    gateway = await start_gateway(queue={"limits": AdmissionLimits(queue_jobs=1)})
    worker.hold_back = 1
    async with gateway.http.post(CHAT_PATH, json=CHAT | {"stream": True}):
        with pytest.raises(Unreachable, match="queue is full"):
            await anext(AsyncClient(gateway.url, patience=0.5).stream(CHAT_PATH, CHAT))
        stream = AsyncClient(gateway.url).stream(CHAT_PATH, CHAT)
        events = asyncio.create_task(collect(stream))
        await asyncio.sleep(0.2)
    worker.hold_back = 0
    assert text_of(await events) == "Olé 0"
    assert stream.reconnections <= 2


async def test_wait_for_a_worker_costs_no_patience_and_its_timeout_is_final(start_gateway):
    gateway = await start_gateway(queue={"queue_timeout": 1, "expect_models": [MODEL]})
    stream = AsyncClient(gateway.url, patience=0.1, silence=0.3).stream(CHAT_PATH, CHAT)
    with pytest.raises(ApiError) as caught:
        await anext(stream)
    assert (caught.value.status, caught.value.code) == (503, "queue_timeout")


def test_patience_ends_with_an_error_that_names_the_gateway():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(Unreachable, match=f"within 0.2 s.*{address}"):
        next(Client(f"http://{address}", patience=0.2).stream(CHAT_PATH, CHAT))


@pytest.mark.parametrize("path", BODIES)
async def test_refusals_and_failures_are_raised_and_not_retried(worker, start_gateway, path):
    url = (await start_gateway(api_keys=("secret",))).url
    failure = Failed(503, "queue_timeout", "No worker had room")
    worker.script = lambda job: [*script.records(job)[:3], [failure]]
    for key, message, status in [(None, "API key", 401), ("secret", failure.message, None)]:
        stream = AsyncClient(url, key).stream(path, BODIES[path])
        with pytest.raises(ApiError, match=message) as caught:
            await collect(stream)
        assert (caught.value.status, stream.reconnections) == (status, 0)


async def test_blocking_client_streams_and_leaving_early_cancels(gateway, worker):
    def leave_block():
        with client.stream(CHAT_PATH, CHAT) as stream:
            next(stream)

    def drop():
        next(client.stream(CHAT_PATH, CHAT))

    client = Client(gateway.url)
    assert await asyncio.to_thread(text_of, client.stream(CHAT_PATH, CHAT)) == "Olé 0"
    worker.hold_back = 2
    await asyncio.to_thread(leave_block)
    await asyncio.to_thread(drop)
    await until(lambda: len(worker.lost) == 2)


async def test_cancelled_task_cancels_a_job_that_still_waits(gateway, worker, redis_server, cell):
    worker.takes_jobs, queue = False, Keys(cell).queue(MODEL)
    task = asyncio.create_task(collect(AsyncClient(gateway.url).stream(CHAT_PATH, CHAT)))
    await until(lambda: redis_server.client.xlen(queue))
    task.cancel()
    await asyncio.wait([task])
    assert redis_server.client.xlen(queue) == 0


@pytest.mark.parametrize("urls", [[], "localhost:8000", ["http://"]])
def test_bad_urls_are_refused_at_once(urls):
    with pytest.raises(ValueError, match="URL"):
        Client(urls)


def test_parser_gives_only_whole_frames_however_they_are_split():
    data = b": ping\nevent: a\r\ndata: 1\r\nid: x\r\n\r\ndata: 2\ndata: 3\n\ndata: 4\nid: y\n"
    for at in range(len(data)):
        parser = _SseParser()
        frames = parser.feed(data[:at]) + parser.feed(data[at:])
        assert frames == [_SseFrame(None, b""), _SseFrame("x", b"1"), _SseFrame(None, b"2\n3")]


def test_client_loads_late_brings_no_server_with_it_and_lets_the_program_end():
    program = (
        "import sys, tailrace; assert 'aiohttp' not in sys.modules; tailrace.Client;"
        "assert not {'torch', 'redis', 'tailrace.gateway'} & set(sys.modules)\n"
        "def relay():\n"
        "    with tailrace.Client('http://127.0.0.1:1').stream('/never-sent', {}): yield\n"
        "left_open = relay(); next(left_open)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
