import asyncio
import json
import operator
import re

import msgspec
import openai
import pytest
from click.testing import CliRunner

from tailrace.cli.main import main
from tailrace.protocol.admin.client import AdminClient
from tailrace.protocol.admin.reader import read_snapshot
from tailrace.protocol.admin.snapshot import Snapshot
from tailrace.protocol.queue.shards import Shards
from tests.gateway.batches.support import InboxProducer, line, numbered, reaching, start_batch
from tests.gateway.support import CHAT, MODEL
from tests.gateway.worker import ScriptedWorker
from tests.support.processes import RedisServer


async def fleet_of(gateway, key="none", once=lambda fleet: True):
    async with asyncio.timeout(20):
        while True:
            reply = await gateway.http.get("/v1/fleet", headers={"x-api-key": key})
            if once(fleet := msgspec.json.decode(await reply.read(), type=Snapshot)):
                return fleet
            await asyncio.sleep(0.02)


async def test_key_sees_its_own_batches_and_the_operator_sees_all(
    start_gateway, redis_server, cell
):
    gateway = await start_gateway(api_keys=("a", "b"), expect_models=(MODEL,))
    assert (await gateway.http.get("/v1/fleet")).status == 401
    sdk = gateway.sdk.with_options(api_key="a")
    batch = await start_batch(sdk, numbered(3, model="private-name"))
    await reaching(sdk, batch, lambda batch: batch.status == "in_progress")

    (own,) = (await fleet_of(gateway, "a")).batches
    assert (own.id, own.status, own.total, own.done) == (batch.id, "in_progress", 3, 0)
    home = Shards(redis_server.url, cell).home
    async with home.connect_async() as client, asyncio.timeout(20):
        admin = AdminClient(client, home)
        while len((whole := await read_snapshot([admin])).queues) < 2:
            await asyncio.sleep(0.02)
    assert whole.batches == (own,)
    assert {each.model: each.backlog for each in whole.queues} == {MODEL: 0, "private-name": 3}
    theirs = await fleet_of(gateway, "b")
    assert not theirs.batches
    assert "private-name" not in repr(theirs)


async def test_batches_show_their_progress(worker, gateway, redis_server, cell):
    await reaching(gateway.sdk, await start_batch(gateway.sdk, [line("a"), line("b", n=-1)]))
    worker.takes_jobs = False
    InboxProducer(redis_server.client, cell).send([*numbered(40), b"broken"], "nightly")
    fleet = await fleet_of(gateway, once=lambda fleet: fleet.queues[0].waiting.total)
    assert [(each.source, each.total, each.done, each.failed) for each in fleet.batches] == [
        ("inbox", 41, 1, 1),
        ("file", 2, 2, 1),
    ]
    assert (fleet.batches[0].id, fleet.batches[1].status) == ("nightly", "completed")
    (queue,) = fleet.queues
    assert queue.waiting.total + queue.backlog == 40
    assert queue.oldest_online_wait is None
    assert fleet.totals[MODEL]["requests:batch:completed"] == 1


async def test_a_failed_batch_says_why_to_its_own_key(start_gateway):
    gateway = await start_gateway(api_keys=("a", "b"))
    sdk = gateway.sdk.with_options(api_key="a")
    batch = await reaching(sdk, await start_batch(sdk, b"id,prompt\n1,Hi\n2,Ho\n"))
    (own,) = (await fleet_of(gateway, "a")).batches
    assert (own.status, own.reason) == ("failed", batch.errors.data[0].message)
    assert not (await fleet_of(gateway, "b")).batches


async def test_gateway_is_listed_until_it_stops(start_gateway):
    first = await start_gateway()
    (staying,) = (await fleet_of(first, once=lambda fleet: fleet.gateways)).gateways
    assert None not in (staying.host, staying.port, staying.version, staying.uptime)
    second = await start_gateway()
    await fleet_of(first, once=lambda fleet: len(fleet.gateways) == 2)
    await second.stop()
    assert [each.id for each in (await fleet_of(first)).gateways] == [staying.id]


async def test_usage_is_the_same_in_the_route_the_command_and_the_metrics(
    worker, start_gateway, redis_server, cell, tmp_path
):
    keys = tmp_path / "keys.toml"
    keys.write_text('[ads]\nkey = "a"\n[search]\nkey = "s"\n[ops]\nkey = "o"\nrole = "monitor"')
    gateway, monitor = await start_gateway(key_file=keys), {"x-api-key": "o"}

    async def command(*flags):
        words = ["usage", "--redis-url", redis_server.url, "--cell", cell, *flags]
        return (await asyncio.to_thread(CliRunner().invoke, main, words)).stdout

    assert await command("--days=1") == f"Cell {cell} has no usage today.\n"
    for key in "ass":
        reply = await gateway.sdk.with_options(api_key=key).chat.completions.create(**CHAT)
    prompt, output = reply.usage.prompt_tokens, reply.usage.completion_tokens

    report = await (await gateway.http.get("/v1/usage", headers=monitor)).json()
    fields = operator.itemgetter("key", "model", "requests", "prompt_tokens", "completion_tokens")
    assert [*map(fields, report["usage"])] == [
        ("ads", MODEL, 1, prompt, output),
        ("search", MODEL, 2, 2 * prompt, 2 * output),
    ]
    assert json.loads(await command("--json")) == report
    assert re.search(rf"\nsearch +2 +{2 * prompt} +\d+ +{2 * output}\n", await command())
    metrics = await (await gateway.http.get("/metrics", headers=monitor)).text()
    labels = f'cell="{cell}",key="search",model="{MODEL}"'
    assert f"tailrace_key_generated_tokens_total{{{labels}}} {2 * output}.0" in metrics
    assert (await gateway.http.get("/v1/usage", headers={"x-api-key": "s"})).status == 403


@pytest.mark.parametrize("days", ["0", "-1", "", "1.5", "٣", "9" * 99])
async def test_usage_refuses_a_bad_number_of_days(start_gateway, days):
    reply = await (await start_gateway()).http.get("/v1/usage", params={"days": days})
    assert (reply.status, (await reply.json())["error"]["param"]) == (400, "days")


async def test_inbox_that_is_paused_for_room_is_a_problem_until_its_results_are_read(
    start_gateway, tmp_path, cell
):
    def is_paused(fleet):
        return any("The inbox holds" in problem.message for problem in fleet.problems)

    with (
        RedisServer(tmp_path, "--maxmemory", "8mb") as server,
        ScriptedWorker(server.url, cell, MODEL),
    ):
        gateway, inbox = await start_gateway(server.url), InboxProducer(server.client, cell)
        inbox.send([line("first")])
        await inbox.results(1)
        assert not is_paused(await fleet_of(gateway))
        while server.client.info("memory")["used_memory"] < 7.2 * 2**20:
            server.client.xadd(inbox.key(), {"line": "x" * 50_000})  # As if nobody had read them.
        inbox.send([line("second"), line("third")])
        await fleet_of(gateway, once=is_paused)
        server.client.delete(inbox.key())
        await fleet_of(gateway, once=lambda fleet: not is_paused(fleet) and not inbox.backlog())
        await gateway.stop()


async def test_key_that_is_refused_at_its_own_limit_is_a_problem(worker, start_gateway, tmp_path):
    keys = tmp_path / "keys.toml"
    keys.write_text('[ads]\nkey = "a"\nstorage = "100kB"')
    gateway = await start_gateway(key_file=keys, api_keys=("admin",))
    sdk = gateway.sdk.with_options(api_key="a")
    request = {"model": MODEL, "input": "Hi", "metadata": dict.fromkeys("abcd", "x" * 500)}

    async def fill():
        for _ in range(100):
            await sdk.responses.create(**request)

    with pytest.raises(openai.RateLimitError):
        await fill()
    problems = (await fleet_of(gateway, "admin")).problems
    assert [each.code for each in problems if "ads" in each.message] == ["storage_full"]


async def test_retiring_answers_a_waiting_request_and_names_gateways_that_expect_the_model(
    start_gateway, redis_server, cell
):
    gateway = await start_gateway(expect_models=(MODEL,))
    waiting = asyncio.create_task(gateway.sdk.chat.completions.create(**CHAT))
    await fleet_of(gateway, once=lambda fleet: any(each.waiting.total for each in fleet.queues))
    words = ["retire", MODEL, "--redis-url", redis_server.url, "--cell", cell]
    result = await asyncio.to_thread(CliRunner().invoke, main, words)
    with pytest.raises(openai.NotFoundError, match="retired the model"):
        await waiting
    assert "ended 1 waiting job" in result.stdout
    assert "--expect-model" in result.stdout
