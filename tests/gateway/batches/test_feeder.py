import asyncio
import itertools

import msgspec

from tailrace.gateway.batches.feeder import SMALLEST_WINDOW
from tailrace.protocol.jobs import Priority
from tests.gateway.batches.support import line, numbered, outcomes, saying
from tests.gateway.support import CHAT, CHAT_PATH, MODEL, until
from tests.protocol.support import report


def queued(producer):
    return producer.redis.xlen(f"{producer.prefix}queue:{MODEL}")


async def settles_at(producer, count):
    await until(lambda: queued(producer) >= count)
    await asyncio.sleep(0.3)
    return queued(producer) == count


async def test_the_window_follows_the_slots_of_the_models_workers(start_gateway, producer):
    await start_gateway(expect_models=(MODEL,))
    producer.send(numbered(600))
    assert await settles_at(producer, SMALLEST_WINDOW)
    for worker, model in enumerate([MODEL, MODEL, "other"]):
        stored = msgspec.json.encode(report(model=model, max_sequences=100))
        producer.redis.set(f"{producer.prefix}worker:{worker}", stored)
        producer.redis.zadd(f"{producer.prefix}workers", {worker: 10**12})
    assert await settles_at(producer, 400)
    assert producer.backlog() == 600


async def test_a_batch_leaves_the_limits_to_interactive_requests(start_gateway, worker, producer):
    gateway = await start_gateway(max_queued_jobs=10, key_concurrency=1, key_rate=1)
    worker.takes_jobs = False
    producer.send(numbered(20))
    assert await settles_at(producer, 5)
    reply = asyncio.ensure_future(gateway.http.post(CHAT_PATH, json=CHAT))
    await until(lambda: queued(producer) == 6)
    worker.takes_jobs = True
    assert (await reply).status == 200
    assert worker.jobs[0].priority == Priority.NORMAL  # It was prepared first, too.
    assert set(outcomes(await producer.results(20)).values()) == {200}


async def test_long_lines_take_half_of_the_queues_bytes_at_most(start_gateway, producer):
    await start_gateway(expect_models=(MODEL,), max_queued_size=75_000)
    producer.send(saying(number, "x" * 10_000) for number in range(9))
    assert await settles_at(producer, 3)


async def test_a_small_batch_takes_turns_with_a_large_one(start_gateway, worker, producer):
    await start_gateway(max_queued_jobs=8)
    worker.takes_jobs = False
    producer.send(numbered(1000), "large")
    producer.send((saying(number, "small") for number in range(3)), "small")
    await until(lambda: producer.backlog("small") == 3)
    worker.takes_jobs = True
    await producer.results(3, "small")
    texts = [job.task.prompts[0].messages[0].content for job in worker.jobs]
    assert texts[:16].count("small") == 3


async def test_lines_that_start_alike_run_together(start_gateway, worker, producer):
    def asking(number, document):
        texts = ("You answer questions. " * 6, document * 150, f"Question {number}?")
        return line(number, messages=[{"role": "user", "content": text} for text in texts])

    producer.send(asking(number, document) for number, document in enumerate("abcd" * 6))
    await start_gateway()
    await producer.results(24)
    documents = [job.task.prompts[0].messages[1].content for job in worker.jobs]
    assert len(list(itertools.groupby(documents))) == 4
