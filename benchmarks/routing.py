"""What choosing a job's shard costs, with 100 and 1,000 simulated workers in a cluster.

python -m benchmarks.routing

Each prompt is a system prompt of 1,500 words and 100 more. `fleet_size` measures the summaries
that a gateway reads twice a second, whatever the number of jobs.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import tempfile
import time
from pathlib import Path

import uvloop

from tailrace.cli.bench.workloads import words
from tailrace.protocol.jobs import Chat, Generate, Job, Message, new_job_id, to_stored
from tailrace.protocol.queue.consumer import Consumer
from tailrace.protocol.queue.routing import ShardRouter
from tailrace.protocol.queue.shard_client import ShardClient
from tailrace.protocol.queue.shards import Shards
from tests.support.cluster import RedisCluster

MODEL, SLOTS, LEASE = "bench", 16, 3600


def redis_costs(cluster: RedisCluster) -> tuple[int, float]:
    infos = [node.client.info() for node in cluster.nodes]
    seconds = sum(info["used_cpu_sys"] + info["used_cpu_user"] for info in infos)
    return sum(info["total_commands_processed"] for info in infos), seconds


async def measure(cluster: RedisCluster, workers: int, decisions: int) -> dict[str, float]:
    cell = f"fleet-{workers}"
    shards = Shards(cluster.url, cell).refresh()
    for number in range(workers):
        shard = shards[number % len(shards)]
        terms = {"names": [MODEL], "fingerprint": "", "max_model_len": 32768, "lease": LEASE}
        Consumer(cluster.url, cell, shard=shard, **terms).heartbeat(SLOTS)
    system = Message("system", words(1500))
    chats = (Chat((system, Message("user", words(100, n)))) for n in range(decisions))
    jobs = [Job(new_job_id(), Generate((chat,))) for chat in chats]

    clients = [ShardClient(shard, "gateway", LEASE, LEASE) for shard in shards]
    router = ShardRouter(clients)
    for client in clients:
        client.open()
        await router.survey(client, [MODEL], client.for_upkeep)
    stored = [to_stored(job, {}) for job in jobs]
    (commands, redis_time), own_time = redis_costs(cluster), time.thread_time()
    for job, body in zip(jobs, stored, strict=True):
        router.count(await router.choose(job, body, MODEL), MODEL, 1, len(body.body))
    own_time, after = time.thread_time() - own_time, redis_costs(cluster)
    await asyncio.gather(*(client.close() for client in clients))
    return {
        "workers": workers,
        "gateway_cpu_us": round(1e6 * own_time / decisions),
        "redis_cpu_us": round(1e6 * (after[1] - redis_time) / decisions),
        "redis_commands": round((after[0] - commands) / decisions, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--masters", type=int, default=3)
    parser.add_argument("--decisions", type=int, default=1000)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisCluster(Path(folder), masters=options.masters) as cluster,
    ):
        for workers in options.workers:
            print(json.dumps(uvloop.run(measure(cluster, workers, options.decisions))), flush=True)


if __name__ == "__main__":
    main()
