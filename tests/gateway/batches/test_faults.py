import asyncio

import arq
import msgspec
import openai
import pytest
import redis

from tailrace.gateway.batches import dispatcher, tasks
from tailrace.gateway.batches.store import BatchStore
from tests.gateway.batches.support import (
    InboxProducer,
    finish,
    line,
    numbered,
    outcomes,
    reaching,
    start_batch,
)
from tests.gateway.support import MODEL, until
from tests.gateway.worker import ScriptedWorker
from tests.support.processes import Process, RedisServer, free_port


@pytest.fixture(autouse=True)
def short_leases(monkeypatch):
    monkeypatch.setattr(dispatcher, "_LEASE", 0.3)
    for module in (dispatcher, tasks):
        monkeypatch.setattr(module, "TASK_LEASE", 1)


@pytest.fixture
def arq_jobs(monkeypatch):
    """The ids of the jobs that arq has run."""
    ran, run_job = [], arq.Worker.run_job

    async def recording(worker, job_id, score):
        assert msgspec.msgpack.decode(await worker.pool.get(f"arq:job:{job_id}"))["f"] in job_id
        ran.append(job_id)
        await run_job(worker, job_id, score)

    monkeypatch.setattr(arq.Worker, "run_job", recording)
    return ran


def all_answered(count):
    return {str(number): 200 for number in range(count)}


async def test_a_job_that_ends_with_no_gateway_keeps_its_log(start_gateway, worker, producer):
    gateway = await start_gateway(job_retention=0.01)
    worker.hold_back = 1
    producer.send([line("a")])
    await until(lambda: worker.is_running_a_job)
    await gateway.stop()
    worker.hold_back = 0
    await until(lambda: not worker.is_running_a_job)
    log = f"{producer.prefix}log:{worker.jobs[0].id}"
    assert producer.redis.ttl(log) == -1
    await start_gateway()
    assert outcomes(await producer.results(1)) == {"a": 200}
    assert (len(worker.jobs), producer.redis.exists(log)) == (1, 0)


async def test_gateways_that_all_repeat_every_step_give_one_result_a_line(
    start_gateway, worker, producer, monkeypatch
):
    run = BatchStore.run

    async def twice_and_with_no_lease(store, name, *arguments):
        await store.client.delete(f"{store.prefix}pump")
        reply = await run(store, name, *arguments)
        if name in ("admit", "start", "settle") or "add" in arguments:
            await run(store, name, *arguments)
        return reply

    monkeypatch.setattr(BatchStore, "run", twice_and_with_no_lease)
    gateway, _ = await start_gateway(), await start_gateway()
    producer.send([*numbered(30), b"{"])
    _, output, errors = await finish(gateway.sdk, await start_batch(gateway.sdk, numbered(30)))
    assert (outcomes(output), errors) == (all_answered(30), [])
    assert outcomes(await producer.results(31)) == all_answered(30) | {None: "invalid_line"}
    assert len(worker.jobs) == 60


async def test_another_gateway_takes_over_halfway_through_a_file(
    start_gateway, monkeypatch, arq_jobs, cell
):
    run, added = BatchStore.run, []

    async def hanging_once(store, name, *arguments):
        if name == "advance" and "add" in arguments:
            added.append(arguments[5])
            if len(added) == 2:
                await asyncio.Event().wait()
        return await run(store, name, *arguments)

    monkeypatch.setattr(BatchStore, "run", hanging_once)
    first = await start_gateway()
    batch = await start_batch(first.sdk, [*numbered(600), line("0")])
    await until(lambda: len(added) >= 2)
    await first.stop()
    sdk = (await start_gateway()).sdk
    await reaching(sdk, batch, lambda batch: batch.request_counts.failed)
    await sdk.batches.cancel(batch.id)
    _, _, (duplicate, *cancelled) = await finish(sdk, batch)
    assert added[:3] == [0, 256, 256]
    assert duplicate["error"]["message"].startswith("Line 601:")
    assert outcomes(cancelled) == dict.fromkeys(all_answered(600), "batch_cancelled")
    assert f"{cell}:feed:{batch.id}" in {job.rpartition(":")[0] for job in arq_jobs}


async def test_leases_from_before_the_clock_went_back_hold_up_no_batch(
    start_gateway, worker, producer, monkeypatch
):
    assigned = []

    async def dropping(runner, subject, *_):
        assigned.append(subject)

    with monkeypatch.context() as patch:
        patch.setattr(tasks.TaskRunner, "assign", dropping)
        first = await start_gateway()
        batch = await start_batch(first.sdk, numbered(3))
        await until(lambda: assigned)
        await first.stop()
    hour = 3600 * 1000
    producer.redis.set(f"{producer.prefix}pump", "a gateway that has gone", px=hour)
    producer.redis.zincrby(f"{producer.prefix}agenda", hour, batch.id)
    _, output, _ = await finish((await start_gateway()).sdk, batch)
    assert outcomes(output) == all_answered(3)


async def test_arq_comes_back_after_redis_does(start_gateway, tmp_path, cell, arq_jobs):
    socket = tmp_path / "s"
    with RedisServer(tmp_path, "--appendonly", "yes", "--unixsocket", socket) as server:
        sdk = (await start_gateway(f"unix://{socket}")).sdk
        server.kill()
        await asyncio.sleep(0.3)
        server.start()
        with ScriptedWorker(server.url, cell, MODEL):
            async with asyncio.timeout(30):
                while not arq_jobs:
                    try:
                        batch = await start_batch(sdk, numbered(1))
                    except openai.InternalServerError:  # A connection from before the restart.
                        continue
                    assert outcomes((await finish(sdk, batch))[1]) == all_answered(1)


async def test_arq_finds_redis_through_sentinel(
    start_gateway, worker, redis_server, tmp_path, arq_jobs
):
    (settings := tmp_path / "sentinel.conf").write_text(
        f"bind 127.0.0.1\nport {(port := free_port())}\ndir {tmp_path}\n"
        f"sentinel monitor queue 127.0.0.1 {redis_server.port} 1\n"
    )
    with Process([redis_server.command[0], settings, "--sentinel"], tmp_path / "log") as sentinel:
        sentinel.wait_until(lambda: "+monitor" in sentinel.output)
        sdk = (await start_gateway(f"redis+sentinel://127.0.0.1:{port}/queue")).sdk
        _, output, _ = await finish(sdk, await start_batch(sdk, numbered(1)))
    assert outcomes(output) == all_answered(1)
    assert arq_jobs


async def test_a_full_redis_refuses_uploads_and_still_finishes_batches(
    start_gateway, tmp_path, cell
):
    with RedisServer(tmp_path) as server:
        producer, sdk = InboxProducer(server.client, cell), (await start_gateway(server.url)).sdk
        server.client.set(f"{producer.prefix}pump", "a gateway that is about to die")
        batch = await start_batch(sdk, numbered(3))
        producer.send(numbered(3))
        server.client.config_set("maxmemory", 1)
        server.client.delete(f"{producer.prefix}pump")
        with pytest.raises(redis.OutOfMemoryError):
            producer.add({"batch": "b", "line": line("more")})
        with pytest.raises(openai.RateLimitError):
            await start_batch(sdk, numbered(3))
        with ScriptedWorker(server.url, cell, MODEL):
            assert outcomes((await finish(sdk, batch))[1]) == all_answered(3)
            assert outcomes(await producer.results(3)) == all_answered(3)


@pytest.mark.parametrize("more", [["~arq:*"], []])
async def test_an_acl_user_needs_only_our_keys_and_arqs(
    start_gateway, tmp_path, cell, arq_jobs, more
):
    rules = ["on", ">secret", "~tailrace:*", "&tailrace:*", "+@all", "-@dangerous", "+info", *more]
    with RedisServer(tmp_path) as server, ScriptedWorker(server.url, cell, MODEL):
        server.client.execute_command("ACL", "SETUSER", "tailrace", *rules)
        sdk = (await start_gateway(f"redis://tailrace:secret@127.0.0.1:{server.port}")).sdk
        _, output, _ = await finish(sdk, await start_batch(sdk, numbered(1)))
        assert outcomes(output) == all_answered(1)
        assert bool(arq_jobs) == bool(more) == (not server.client.acl_log())


async def test_a_gateway_leaves_a_newer_format_to_newer_gateways(gateway, producer):
    producer.redis.hset(f"{producer.prefix}batching", "format", 2)
    producer.send([line("a")])
    await asyncio.sleep(0.5)
    assert producer.redis.xlen(f"{producer.prefix}inbox") == 1
    producer.redis.hset(f"{producer.prefix}batching", "format", 1)
    assert outcomes(await producer.results(1)) == {"a": 200}
