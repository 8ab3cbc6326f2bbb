"""Tokens a second that one Redis logs and publishes, for 1 to 16 workers of 16 sequences each.

python -m benchmarks.redis_throughput
"""

from __future__ import annotations

import argparse
import asyncio
import json
import multiprocessing
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.scripted_worker import CELL, MODEL, produce
from tailrace.protocol.jobs import Generate, Job, RawTokens, new_job_id
from tailrace.protocol.queue.producer import DetachOptions, Producer
from tailrace.protocol.reports import ModelCard
from tests.support.processes import RedisServer

SEQUENCES = 16
TOKENS = 256_000


async def measure(server: RedisServer, workers: int) -> dict[str, int]:
    context = multiprocessing.get_context("spawn")
    go, full = context.Event(), [context.Event() for _ in range(workers)]
    steps = TOKENS // (workers * SEQUENCES)
    processes = [
        context.Process(target=produce, args=(server.url, SEQUENCES, steps, event, go), daemon=True)
        for event in full
    ]
    # The producer stays subscribed, so Redis sends it every frame.
    async with Producer(server.url, CELL) as producer:
        for _ in range(workers * SEQUENCES):
            job = Job(new_job_id(), Generate((RawTokens((1,)),)))
            terms = DetachOptions(view=b"", retention=1)
            async with producer.submit(job, ModelCard(MODEL, MODEL, 0), detached=terms):
                pass
        for process in processes:
            process.start()
        for event in full:
            await asyncio.to_thread(event.wait)
        redis = psutil.Process(server.popen.pid)
        started, busy = time.perf_counter(), sum(redis.cpu_times()[:2])
        go.set()
        while server.client.xlen(producer.keys.queue(MODEL)):
            await asyncio.sleep(0.02)
        seconds, busy = time.perf_counter() - started, sum(redis.cpu_times()[:2]) - busy
    return {
        "workers": workers,
        "tokens_per_second": round(TOKENS / seconds),
        "tokens_per_second_of_redis_cpu": round(TOKENS / busy),
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(Path(folder), "--appendonly", "yes") as server,
    ):
        for workers in (1, 2, 4, 8, 16):
            print(json.dumps(asyncio.run(measure(server, workers))), flush=True)


if __name__ == "__main__":
    main()
