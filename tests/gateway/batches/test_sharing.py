"""Whatever one key stores, only that key is refused or paused, and only until it frees room."""

import asyncio
import contextlib

import openai
import pytest

from tailrace.gateway.batches.store import BatchStore
from tailrace.gateway.batches.tasks import BatchTasks
from tailrace.gateway.http import keys
from tailrace.protocol.events import Text
from tailrace.protocol.metrics.usage import read_total_usage
from tailrace.protocol.queue.cell import Keys
from tailrace.protocol.queue.shards import Shards
from tailrace.protocol.queue.storage import read_storage
from tests.gateway import script
from tests.gateway.batches.support import (
    InboxProducer,
    finish,
    line,
    numbered,
    outcomes,
    reaching,
    start_batch,
)
from tests.gateway.support import CHAT, MODEL, RESPONSE, until
from tests.gateway.worker import ScriptedWorker
from tests.protocol.support import Hands
from tests.support.processes import RedisServer

MIB = 2**20
SCORED = {"logprobs": True, "top_logprobs": 20, "n": 32, "max_tokens": 8}  # A result of 250 kB.


class Deployment:
    """Two keys, of which `a` may have a limit on storage."""

    def __init__(self, url, cell, path):
        self.client, self.keys, self.path = Shards(url, cell).home.connect_async(), Keys(cell), path

    def limit(self, storage=None):
        limit = f'storage = "{storage}"' if storage else ""
        draft = self.path.with_suffix(".new")
        draft.write_text(f'[b]\nkey = "b"\n[a]\nkey = "a"\n{limit}\n')
        draft.replace(self.path)

    async def storage(self):
        return {row.key: row for row in await read_storage(self.client, self.keys)}

    async def becomes(self, condition):
        async with asyncio.timeout(30):
            while not condition(await self.storage()):
                await asyncio.sleep(0.02)

    async def pauses(self, name):
        """Waits until none of this key's lines runs, and it is still full."""
        async with asyncio.timeout(30):
            while True:
                await self.becomes(lambda held: name in held and held[name].is_full)
                running = await self.client.keys(f"{self.keys.prefix}running:*")
                if not running and (await self.storage())[name].is_full:
                    return


@pytest.fixture
async def deploy(start_gateway, redis_server, cell, tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "POLL_INTERVAL", 0.005)
    started = []

    async def deploy(url=redis_server.url, storage=None, **settings):
        started.append(deployment := Deployment(url, cell, tmp_path / "keys.toml"))
        deployment.limit(storage)
        sdk = (await start_gateway(url, key_file=deployment.path, **settings)).sdk
        return deployment, sdk.with_options(api_key="a"), sdk.with_options(api_key="b")

    yield deploy
    for deployment in started:
        await deployment.client.aclose()


@pytest.fixture
def small_redis(tmp_path, cell):
    with (
        RedisServer(tmp_path, "--maxmemory", "8mb") as server,
        ScriptedWorker(server.url, cell, MODEL),
    ):
        yield server


async def is_served(sdk):
    stored = await sdk.responses.create(**RESPONSE)
    assert (await sdk.responses.retrieve(stored.id)).status == "completed"
    _, output, _ = await finish(sdk, await start_batch(sdk, numbered(1)))
    return outcomes(output) == {"0": 200}


async def test_stored_responses_stop_at_their_keys_bound(small_redis, deploy):
    _, a, b = await deploy(small_redis.url)
    large, stored = RESPONSE | {"metadata": {"note": "x" * (MIB // 4)}}, []
    with contextlib.suppress(openai.RateLimitError):
        for _ in range(32):
            stored.append(await a.responses.create(**large))
    assert 8 <= len(stored) < 32
    assert await is_served(b)
    for response in stored:
        await a.responses.delete(response.id)
    await a.responses.create(**large)


async def test_the_inbox_pauses_while_its_results_are_unread(small_redis, deploy, cell):
    deployment, _, b = await deploy(small_redis.url)
    producer = InboxProducer(small_redis.client, cell)
    producer.send(numbered(30, **SCORED))
    await deployment.pauses("inbox")
    assert producer.backlog() > 0
    assert small_redis.client.info()["used_memory"] < 8 * MIB
    assert await is_served(b)

    read = []

    def has_read_all():
        for entry, _ in small_redis.client.xrange(producer.key()):
            read.append(small_redis.client.xdel(producer.key(), entry))
        return len(read) == 30

    await until(has_read_all)
    await deployment.becomes(lambda held: "inbox" not in held)


async def test_a_batch_pauses_at_its_keys_storage_and_goes_on_with_more(worker, deploy):
    deployment, a, b = await deploy(storage="1MiB")
    batch = await start_batch(a, numbered(8, **SCORED))
    await deployment.pauses("a")
    assert 0 < (await a.batches.retrieve(batch.id)).request_counts.completed < 8
    assert (await deployment.storage())["a"].bytes < 1.5 * MIB
    with pytest.raises(openai.RateLimitError, match="as much of Redis's memory"):
        await a.completions.create(model=MODEL, prompt="x" * (MIB // 8))
    with pytest.raises(openai.APIStatusError, match=r"413.*as much of Redis's memory"):
        await a.files.create(file=b"x" * (MIB // 8), purpose="batch")
    assert await is_served(b)

    deployment.limit("100MiB")
    batch, output, _ = await finish(a, batch)
    assert set(outcomes(output).values()) == {200}
    before = (await deployment.storage())["a"].bytes
    assert before > (await a.files.retrieve(batch.output_file_id)).bytes
    for file_id in (batch.input_file_id, batch.output_file_id):
        await a.files.delete(file_id)
    assert (await deployment.storage())["a"].bytes < 4096  # The batch's record.


async def test_a_batch_of_more_lines_than_fit_fails_before_any_runs(worker, deploy):
    _, a, _ = await deploy(storage="100KiB")
    batch = await reaching(a, await start_batch(a, [b"{}"] * 1000))
    assert (batch.status, batch.errors.data[0].code) == ("failed", "storage")


async def test_a_key_cannot_fill_the_file_quota_against_another(deploy):
    _, a, b = await deploy(file_quota=100_000)
    await a.files.create(file=b"x" * 98_000, purpose="batch")
    await b.files.create(file=b"x" * 20_000, purpose="batch")
    for sdk in (a, b):
        with pytest.raises(openai.APIStatusError, match="delete some files"):
            await sdk.files.create(file=b"x" * 20_000, purpose="batch")


async def test_keys_take_turns_however_many_batches_each_has(deploy, redis_server, cell):
    _, a, b = await deploy()
    batches = [(a, await start_batch(a, numbered(8))) for _ in range(8)]
    batches.append((b, await start_batch(b, numbered(64))))
    prefix = Keys(cell).prefix
    waiting = [f"{prefix}waiting:{batch.id}" for _, batch in batches]
    await until(lambda: sum(map(redis_server.client.zcard, waiting)) == 128)
    Hands(redis_server.url, cell, names=[MODEL]).announce()
    running = f"{prefix}open:batch:{MODEL}"
    await until(lambda: redis_server.client.scard(running) == 64)
    assert 30 <= redis_server.client.zcard(waiting[-1]) <= 34


async def test_lines_count_as_usage_and_not_against_the_rates(worker, deploy, producer):
    deployment, a, _ = await deploy(key_rate=1, key_concurrency=1)
    batch, _, _ = await finish(a, await start_batch(a, [*numbered(5), line("bad", n=0)]))
    producer.send(numbered(1))
    (result,) = await producer.results(1)

    own, inbox = await read_total_usage(deployment.client, deployment.keys.prefix)
    assert (own.key, own.model, own.requests, inbox.key, inbox.requests) == (
        "a",
        MODEL,
        5,
        "inbox",
        1,
    )
    assert own.prompt_tokens == batch.usage.input_tokens > 0
    assert own.completion_tokens == batch.usage.output_tokens > 0
    assert inbox.completion_tokens == result["response"]["body"]["usage"]["completion_tokens"]
    await a.chat.completions.create(**CHAT)


async def test_a_cancelled_line_counts_the_tokens_that_it_got(worker, deploy, producer):
    worker.hold_back = 1
    deployment, _, _ = await deploy()
    producer.send(numbered(1))
    totals = deployment.keys.totals(MODEL)
    await until(lambda: producer.redis.hget(totals, "generated_tokens") == b"6")
    producer.add({"batch": "b", "cancel": "1"})
    await producer.results(1)
    (used,) = await read_total_usage(deployment.client, deployment.keys.prefix)
    assert (used.requests, used.completion_tokens) == (0, 6)


async def test_one_keys_files_do_not_take_all_who_read_them(worker, deploy, monkeypatch):
    count, stalled = BatchTasks._count, []

    async def stalling(tasks, *arguments):
        if (await count(tasks, *arguments))[0] == 2:
            stalled.append(arguments)
            await asyncio.Event().wait()
        return await count(tasks, *arguments)

    monkeypatch.setattr(BatchTasks, "_count", stalling)
    _, a, b = await deploy()
    for _ in range(5):
        await start_batch(a, numbered(2))
    await until(lambda: len(stalled) >= 2)
    assert await is_served(b)
    assert len({file for file, *_ in stalled}) == 2


async def test_no_line_waits_for_the_result_of_a_large_log(worker, deploy, producer, monkeypatch):
    read_log, asked, release = BatchStore.read_log, asyncio.Event(), asyncio.Event()

    async def slowly(*arguments):
        asked.set()
        await release.wait()
        return await read_log(*arguments)

    monkeypatch.setattr(BatchStore, "read_log", slowly)
    _, _, b = await deploy()
    worker.script = script.saying(Text(0, "x" * MIB))
    producer.send(numbered(1))
    await asked.wait()
    worker.script = script.records
    assert await is_served(b)
    release.set()
    (result,) = await producer.results(1)
    assert result["response"]["body"]["choices"][0]["message"]["content"] == "x" * MIB


@pytest.mark.parametrize(
    ("lines", "key"),
    [
        (numbered(60, max_tokens=2000), "a"),
        ([line("x", n=128, logprobs=True, top_logprobs=20, max_tokens=2000)], "b"),
    ],
    ids=["many leave room for their own key", "a huge one leaves room for another"],
)
async def test_room_that_lines_reserve(tmp_path, cell, deploy, lines, key):
    with (
        RedisServer(tmp_path, "--maxmemory", "32mb") as server,
        ScriptedWorker(server.url, cell, MODEL) as worker,
    ):
        deployment, a, b = await deploy(server.url, storage="1MiB")
        await b.files.create(file=b"x" * 3 * MIB, purpose="batch")
        worker.hold_back = 99
        await start_batch(a, lines)
        await deployment.becomes(lambda held: held["a"].is_full)
        worker.hold_back = 0
        assert (await {"a": a, "b": b}[key].chat.completions.create(**CHAT)).choices
