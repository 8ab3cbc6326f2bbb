"""A worker's loop, preprocessing and heartbeat in this process, on a real cluster."""

import asyncio

from tailrace.protocol.events import Done
from tailrace.protocol.jobs import Job, new_job_id
from tailrace.protocol.queue.cluster_consumer import open_queue
from tailrace.protocol.queue.producer import Producer
from tailrace.protocol.queue.shards import Shards
from tailrace.worker.runtime.loop import Heartbeat, WorkerLoop
from tailrace.worker.runtime.preprocess import PreprocessPool
from tailrace.worker.settings import WorkerSettings
from tests.protocol.support import CARD, events_of, eventually
from tests.worker.support import task


async def test_one_worker_finishes_the_jobs_of_every_shard_and_then_leaves_them_all(
    bench, redis_cluster, cell
):
    shards = Shards(redis_cluster.url, cell)
    shards.refresh()
    clients = {shard: shard.connect() for shard in shards.all}
    terms = {"fingerprint": "f", "max_model_len": bench.model.max_model_len, "lease": 60}
    queue = open_queue(redis_cluster.url, cell, shards, names=["m"], **terms)
    worker = WorkerLoop(queue, bench.engine, bench.model)

    def work():
        with Heartbeat(worker, WorkerSettings(model="m")), PreprocessPool(worker, bench.model):
            worker.run()

    async def ask():
        async with producer.submit(Job(new_job_id(), task("[plain]", max_tokens=6)), CARD) as feed:
            return (await events_of(feed))[-1]

    async with Producer(redis_cluster.url, cell) as producer:
        asking = asyncio.gather(*(ask() for _ in range(24)))
        await eventually(lambda: all(c.xlen(s.keys.queue("m")) for s, c in clients.items()))
        working = asyncio.create_task(asyncio.to_thread(work))
        try:
            ends = await asking
        finally:
            worker.drain(0)
            await working
    assert {(type(end), end.completion_tokens) for end in ends} == {(Done, 6)}
    assert not any(c.exists(s.keys.worker(queue.id)) for s, c in clients.items())
