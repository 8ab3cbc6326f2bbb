"""The runner of batch tasks, on a cluster."""

import asyncio

from tailrace.gateway.batches.concurrency import cancel_all
from tailrace.gateway.batches.tasks import TaskRunner
from tailrace.protocol.queue.shards import Shards
from tests.protocol.support import eventually


async def test_arq_runs_on_the_home_shard_despite_a_job_left_from_one_redis(redis_cluster, cell):
    home = Shards(redis_cluster.url, cell).home
    client, queue, running = home.connect(), f"{home.keys.prefix}tasks", []
    client.zadd(queue, {f"{cell}:feed:old:0123abcd": 1})

    async def feed(subject, attempt):
        running.extend(client.keys(f"arq:in-progress:{{{cell}}}:feed:{subject}:*"))

    runner = TaskRunner(redis_cluster.url, cell, {"feed": feed})
    task = asyncio.create_task(runner.run())
    try:
        await eventually(lambda: client.exists(f"{queue}:health-check"))
        await runner.assign("batch", "feed", 1)
        await eventually(lambda: running and not client.exists(queue))
        assert not client.keys(f"arq:*{cell}*")
    finally:
        await cancel_all([task])
