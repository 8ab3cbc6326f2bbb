"""One key's floods, bodies and replies leave the gateway to the others."""

import asyncio
import json
import socket
import threading

import psutil
import pytest

from tailrace.gateway.apis.common.api import ReplyMeta
from tailrace.gateway.apis.openai.choices import ChoicesView
from tailrace.gateway.http import intake
from tailrace.gateway.http.sharing import SMALL, Budget, compute
from tailrace.gateway.serving import replies
from tailrace.protocol.errors import TooManyRequests
from tailrace.protocol.events import Text
from tailrace.protocol.queue.cell import Keys
from tailrace.protocol.queue.turns import on_behalf_of
from tailrace.protocol.records import BrokenLog, pack
from tailrace.protocol.reports import system_fingerprint
from tests.gateway import script
from tests.gateway.support import BODIES, CHAT, CHAT_PATH, read_frames, until

KEYS = ("a", "b")
B = {"x-api-key": "b"}


def raw_request(fields, length=0):
    body = json.dumps(fields).encode()
    head = b"POST %b HTTP/1.1\r\nHost: localhost\r\nx-api-key: a\r\nContent-Length: %d\r\n\r\n"
    return head % (CHAT_PATH.encode(), length or len(body)) + body


async def test_flood_waits_while_another_key_is_served_and_leaves_nothing(
    worker, start_gateway, redis_server, cell
):
    def queued():
        return redis_server.client.xlen(Keys(cell).queue("idle"))

    gateway = await start_gateway(api_keys=KEYS, expect_models=("idle",))
    *flood, (_, last) = [
        await asyncio.open_connection("127.0.0.1", gateway.port) for _ in range(301)
    ]
    for _, writer in flood:
        writer.write(raw_request(CHAT | {"model": "idle"}))
    last.write(raw_request(CHAT | {"model": "idle"}).replace(b"key: a", b"key: b"))
    await until(lambda: queued() == 301)
    client, keys = redis_server.client, Keys(cell)
    ids = [fields[b"id"].decode() for _, fields in client.xrange(keys.queue("idle"))]
    owners = [client.hget(keys.job(job_id), "owner") for job_id in ids]
    assert owners.index(min(owners, key=owners.count)) < 50
    for writer in [last, *(writer for _, writer in flood)]:
        writer.transport.abort()
    await until(lambda: queued() == 0)


def test_budget_leaves_room_for_each_further_owner():
    budget = Budget(100, 100, "Full.", "full")
    with on_behalf_of("a"), budget.holding() as a, on_behalf_of("b"), budget.holding() as b:
        for hold, most in ((a, 100), (b, 50)):
            hold(most)
            with pytest.raises(TooManyRequests):
                hold(1)
    with on_behalf_of("b"), budget.holding() as b:
        b(99)
        b(1)


async def test_keys_large_bodies_wait_for_each_other_and_a_stalled_one_ends(
    worker, start_gateway, monkeypatch
):
    monkeypatch.setattr(intake, "MAX_READING_BYTES", 0)  # Two of the largest bodies, then.
    gateway = await start_gateway(api_keys=KEYS, max_body_size=2**17, send_timeout=1)
    stalled = [await asyncio.open_connection("127.0.0.1", gateway.port) for _ in range(2)]
    for _, writer in stalled:
        writer.write(raw_request(CHAT, length=2**17))
    body = json.dumps(CHAT).ljust(2**17)
    assert (await gateway.http.post(CHAT_PATH, data=body, headers=B)).status == 200
    assert (await gateway.http.post(CHAT_PATH, data=body, headers={"x-api-key": "a"})).status == 200
    for reader, writer in stalled:
        assert b" 408 " in await reader.readline()
        writer.close()


async def test_long_work_leaves_the_loop_and_is_done_in_turns_unless_cancelled():
    gate, order = threading.Event(), []

    def start(owner, work, *arguments):
        with on_behalf_of(owner):
            return asyncio.create_task(compute(SMALL + 1, work, *arguments))

    tasks = [start("a", gate.wait, 30)]
    tasks += [start(name[0], order.append, name) for name in ("a1", "a2", "a3", "b1")]
    await asyncio.sleep(0)
    tasks[2].cancel()
    gate.set()
    await asyncio.wait(tasks)
    assert order == ["a1", "b1", "a3"]


@pytest.mark.parametrize("path", [CHAT_PATH, "/v1/responses"])
async def test_reply_to_a_large_log_is_the_same_from_its_own_process(
    gateway, worker, monkeypatch, path
):
    worker.script = script.saying(Text(0, "é" * 2**17))
    headers = {"Idempotency-Key": "same"}
    usual = await (await gateway.http.post(path, json=BODIES[path], headers=headers)).text()
    monkeypatch.setattr(replies, "LARGE_LOG", 0)
    monkeypatch.setattr(replies, "_build", None)
    apart = await (await gateway.http.post(path, json=BODIES[path], headers=headers)).text()
    assert "é" * 2**17 in usual
    assert apart == usual


async def test_short_log_whose_reply_repeats_its_echo_is_built_apart_too(
    gateway, worker, monkeypatch
):
    monkeypatch.setattr(replies, "LARGE_LOG", 100_000)
    monkeypatch.setattr(replies, "_build", None)
    body = BODIES["/v1/completions"] | {"prompt": "a" * 400, "echo": True, "n": 64}
    reply = await (await gateway.http.post("/v1/completions", json=body)).json()
    assert [choice["text"][:400] for choice in reply["choices"]] == ["a" * 400] * 64


async def test_process_of_a_reply_reports_a_broken_log_and_ends_with_its_request():
    def processes():
        children = psutil.Process().children()
        return [c for c in children if c.status() != "zombie" and replies.__name__ in c.cmdline()]

    log = pack([Text(0, "a" * replies.LARGE_LOG)], previous=1)[0]
    arguments = CHAT_PATH, ReplyMeta("id", 0, "m"), ChoicesView(), log
    with pytest.raises(BrokenLog):
        await replies.build_reply(*arguments)
    building = asyncio.create_task(replies.build_reply(*arguments))
    await until(processes)
    building.cancel()
    await until(lambda: not processes())


async def test_client_that_reads_slowly_gets_the_whole_stream(worker, start_gateway):
    gateway, text = await start_gateway(send_timeout=0.5), "a" * 2**19
    worker.script = script.saying(*[Text(0, text)] * 12)
    loop, received = asyncio.get_running_loop(), bytearray()
    with socket.create_connection(("127.0.0.1", gateway.port)) as client:
        client.setblocking(False)
        client.sendall(raw_request(CHAT | {"stream": True}))
        while not received.endswith(b"\r\n0\r\n\r\n"):
            piece = await loop.sock_recv(client, 2**15)
            assert piece
            received += piece
            if len(received) < 2**20:  # Less than a third of a socket's usual buffer.
                await asyncio.sleep(0.04)
    assert len(received) > 12 * len(text)
    assert b"data: [DONE]" in received[-50:]


@pytest.mark.parametrize("path", [CHAT_PATH, "/v1/completions"])
async def test_completions_name_the_weights_of_their_log(gateway, path):
    whole = await gateway.http.post(path, json=BODIES[path])
    body = BODIES[path] | {"stream": True, "stream_options": {"include_usage": True}}
    chunks = read_frames(await (await gateway.http.post(path, json=body)).read())
    named = {reply["system_fingerprint"] for reply in (await whole.json(), *chunks)}
    assert named == {system_fingerprint("scripted")}
