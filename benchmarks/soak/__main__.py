"""Runs a gateway, a worker and Redis under steady mixed traffic, and judges their growth.

    python -m benchmarks.soak [--minutes 20] [--rate 20] [--model FOLDER --rate 0.5]

With no model it uses a tiny checkpoint, since a leak shows by the number of requests.
The exit status is 1 if anything grew or an answer was wrong.
"""

import argparse
import asyncio
import signal
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.soak.gauges import Meter, Sample, leftovers
from benchmarks.soak.traffic import Traffic
from benchmarks.soak.verdict import heading, judge, limits, row
from tailrace import AsyncBatchClient
from tests.support.checkpoints import tiny_checkpoint
from tests.support.deployment import Deployment
from tests.support.models import download
from tests.support.processes import RedisServer, wait_until

CELL = "main"
SAMPLES_A_MINUTE = 20
# By default these keep data for up to a month, and would not level off within a run.
RETENTION = 30
RETENTIONS = ["--job-retention", "--stream-retention", "--store-expiry"]
RETENTIONS += ["--file-expiry", "--result-expiry"]


async def watch(meter: Meter, traffic: Traffic, minutes: int) -> list[Sample]:
    start, samples = time.monotonic(), []
    print(heading(), flush=True)
    for number in range(1, minutes * SAMPLES_A_MINUTE + 1):
        minute = number / SAMPLES_A_MINUTE
        await asyncio.sleep(start + 60 * minute - time.monotonic())
        samples.append(await asyncio.to_thread(meter.read, minute, traffic.requests))
        if number % SAMPLES_A_MINUTE == 0:
            print(row(samples[-SAMPLES_A_MINUTE:]), flush=True)
    return samples


async def load(
    url: str, redis_url: str, meter: Meter, options: argparse.Namespace
) -> tuple[Traffic, list[Sample]]:
    async with aiohttp.ClientSession(url) as http, AsyncBatchClient(redis_url, CELL) as inbox:
        traffic = Traffic(http, inbox, options.seed)
        await traffic.fill_caches()
        _, samples = await asyncio.gather(
            traffic.run(60 * options.minutes, options.rate), watch(meter, traffic, options.minutes)
        )
    return traffic, samples


def soak(folder: Path, options: argparse.Namespace) -> bool:
    model = options.model or tiny_checkpoint(folder / "model", tokenizer=download())
    front = [word for flag in RETENTIONS for word in (flag, RETENTION)]
    back = ["--max-model-len", 2048, "--kv-cache-size", "128MiB" if options.model else "8MiB"]
    print("Gateway:", *front, "\nWorker:", *back, f"\n{limits()}\n", flush=True)
    with (
        RedisServer(folder, "--appendonly", "yes") as redis,
        Deployment(folder, redis.url, CELL) as deployment,
    ):
        gateway, worker = deployment.gateway(*front), deployment.worker(model, *back)
        meter = Meter(gateway.wait_ready().pid, worker.wait_ready().pid, redis, deployment.keys)
        traffic, samples = uvloop.run(load(gateway.url, redis.url, meter, options))
        wait_until(deployment.is_idle)
        time.sleep(RETENTION + 10)
        left = leftovers(redis.client, deployment.keys)
        errors = [p.output.count('"level": "error"') for p in (gateway, worker)]

    print("\nDone:", ", ".join(f"{count} {kind}" for kind, count in traffic.done.most_common()))
    if (rate := traffic.done.total() / 60 / options.minutes) < 0.95 * options.rate:
        print(f"The rate was only {rate:.1f} a second, so levels moved with it; lower --rate.")
    findings = judge(samples, left)
    findings.append((not traffic.wrong, f"wrong answers: {len(traffic.wrong)}"))
    findings.append((not any(errors), f"errors in the logs: {sum(errors)}"))
    for passed, finding in findings:
        print({True: "ok  ", False: "FAIL", None: "-   "}[passed], finding)
    print(*traffic.wrong[:5], sep="\n")
    failed = any(passed is False for passed, _ in findings)
    unjudged = sum(passed is None for passed, _ in findings)
    caveat = f", but too short to judge {unjudged} of the gauges" if unjudged else ""
    print("Verdict:", "FAILED" if failed else f"flat{caveat}")
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=int, default=20)
    parser.add_argument("--rate", type=float, default=20, help="exchanges that start each second")
    parser.add_argument("--model", help="a folder or a name on the hub; lower --rate to suit it")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.minutes < 3 or not options.rate > 0:
        parser.error("a verdict needs --minutes of 3 or more, and a --rate above 0")
    # What it starts is in other process groups, and is ended only by unwinding.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="tailrace-soak-"))
    print(f"The processes log to {folder}", flush=True)
    sys.exit(0 if soak(folder, options) else 1)


if __name__ == "__main__":
    main()
