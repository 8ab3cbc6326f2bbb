"""What the disk tier saves after a restart and in a takeover, what it costs, and how large it gets.

    python -m benchmarks.cache_tiers --model MODEL [--only restart] [FLAGS OF `tailrace worker`]

It starts a Redis, a gateway and workers of its own, on Linux. Its folder lies in TMPDIR.
"""

from __future__ import annotations

import argparse
import asyncio
import fcntl
import itertools
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import uvloop

from tailrace.cli.bench.measure import BenchClient, BenchTarget, TimedReply, measure, prepare
from tailrace.cli.bench.workloads import WORKLOADS, words
from tailrace.kernels.cpu.host import usable_cores
from tests.support.deployment import MODEL, Deployment, Worker
from tests.support.models import download
from tests.support.processes import RedisServer

LEASE = 3.0  # Seconds.
SMALL_FOLDER = 128 << 20  # Bytes. A round of `batch` writes more, so it pays for evictions too.


@dataclass
class Fleet:
    """A gateway, and workers that share one folder."""

    deployment: Deployment
    server: BenchTarget
    folder: Path
    options: argparse.Namespace
    flags: list[str]

    def start(self, *flags: object, name: str = MODEL, disk: bool = True) -> Worker:
        common = ["--threads", usable_cores(), "--lease", LEASE, "--kv-cache-size", "1GiB"]
        common += ["--disk-cache", self.folder] if disk else []
        worker = self.deployment.worker(self.options.model, *common, *flags, *self.flags, name=name)
        worker.wait_until(lambda: worker.starts, timeout=600)
        return worker

    def prompt(self, seed: int) -> str:
        return words(self.options.tokens, "tiers", seed)

    async def complete(self, prompt: str, tokens: int, arrivals: list[float]) -> TimedReply:
        async with BenchClient(self.server) as client:
            (reply,) = await client.watch(client.complete(prompt, tokens, arrivals))
        return reply

    def holder(self, workers: list[Worker]) -> Worker:
        """The one that runs the only job."""
        deployment = self.deployment
        ((_, job),) = deployment.redis.xrange(deployment.keys.queue(MODEL))
        return deployment.holder(job[b"id"].decode(), workers)

    def size(self) -> int:
        """As `du` counts it, or more. No file appears or is evicted while the ledger is locked."""
        with next(self.folder.glob("*/ledger")).open("r+b") as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            found = [path.stat() for path in self.folder.rglob("*")]
        return sum(max(each.st_size, 512 * each.st_blocks) for each in found)


def first_token(reply: TimedReply) -> float:
    return reply.arrivals[0] - reply.sent


async def restart(fleet: Fleet) -> None:
    worker, gains = fleet.start(), []
    for seed in range(fleet.options.rounds):
        cold = await fleet.complete(fleet.prompt(seed), 16, [])
        worker.popen.terminate()
        worker.popen.wait()
        worker = fleet.start()
        warm = await fleet.complete(fleet.prompt(seed), 16, [])
        gains.append(first_token(cold) / first_token(warm))
        print(
            f"  cold {first_token(cold):.2f} s, restarted {first_token(warm):.3f} s, "
            f"{warm.usage.cached_tokens} of {warm.usage.prompt_tokens} tokens cached",
            flush=True,
        )
    print(f"restart: {statistics.median(gains):.1f} times sooner, and {min(gains):.1f} at worst")


async def takeover(fleet: Fleet) -> None:
    workers, shares = [fleet.start()], []
    for seed in range(fleet.options.rounds):
        workers.append(fleet.start())
        arrivals: list[float] = []
        stream = asyncio.create_task(fleet.complete(fleet.prompt(seed), 64, arrivals))
        while len(arrivals) < 8 and not stream.done():
            await asyncio.sleep(0.01)
        holder = fleet.holder(workers)
        holder.kill()
        workers.remove(holder)
        prefill = first_token(await stream)
        pause = max(after - before for before, after in itertools.pairwise(arrivals))
        shares.append((pause - LEASE) / prefill)
        print(f"  prefill {prefill:.2f} s, pause {pause:.2f} s, lease {LEASE:g} s", flush=True)
    print(
        f"takeover: the lease and {statistics.median(shares):+.1%} of the prefill, "
        f"and {max(shares):+.1%} at worst"
    )


async def writing(fleet: Fleet) -> None:
    """Two workers take turns, so that a machine whose speed drifts favours neither."""
    fleet.start(name="plain", disk=False)
    writer = psutil.Process(fleet.start("--disk-cache-size", SMALL_FOLDER, name="disk").pid)
    names, ratios = ["plain", "disk"], []
    for name in names:
        await measure(replace(fleet.server, model=name), WORKLOADS["batch"], -1)
    for seed in range(fleet.options.rounds):
        speeds, before = {}, writer.io_counters().write_bytes
        for name in names[:: -1 if seed % 2 else 1]:
            run = await measure(replace(fleet.server, model=name), WORKLOADS["batch"], seed)
            speeds[name] = run.tokens_per_second
        ratios.append(speeds["disk"] / speeds["plain"])
        print(
            f"  plain {speeds['plain']:.1f}, disk {speeds['disk']:.1f} tokens/s, "
            f"{(writer.io_counters().write_bytes - before) / 1e6:.0f} MB written",
            flush=True,
        )
    print(f"writing: costs {1 - statistics.median(ratios):.1%} of batch throughput")


async def sharing(fleet: Fleet) -> None:
    """One of the three workers is killed in the last round."""
    workers = [fleet.start("--disk-cache-size", SMALL_FOLDER, "--threads", 1) for _ in range(3)]
    await prepare(fleet.server, 0)
    load, peak = replace(WORKLOADS["batch"], new_words=256, output_tokens=8, requests=1), 0
    processes = [psutil.Process(worker.pid) for worker in workers]
    for seed in range(fleet.options.rounds):
        run = asyncio.create_task(measure(fleet.server, load, seed))
        started = time.monotonic()
        while not run.done():
            peak = max(peak, fleet.size())
            if workers[0].popen.poll() is None:
                written = [round(each.io_counters().write_bytes / 1e6) for each in processes]
                if seed == fleet.options.rounds - 1 and time.monotonic() > started + 3:
                    workers[0].kill()
            await asyncio.sleep(0.05)
        await run
    print(
        f"sharing: at most {peak / SMALL_FOLDER:.1%} of its size; each wrote {written} MB or more"
    )


PARTS = {part.__name__: part for part in (restart, takeover, writing, sharing)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", required=True, help="a folder, or a name on the hub")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=6000, help="in the long prompt")
    options, flags = parser.parse_known_args()
    options.model = options.model if Path(options.model).exists() else download(options.model)

    for name in options.only:
        with (
            tempfile.TemporaryDirectory() as scratch,
            RedisServer(folder := Path(scratch)) as redis,
            Deployment(folder, redis.url, name) as deployment,
        ):
            gateway = deployment.gateway().wait_ready()
            server = BenchTarget("tailrace", f"{gateway.url}/v1", MODEL, timeout=600)
            uvloop.run(PARTS[name](Fleet(deployment, server, folder / "cache", options, flags)))


if __name__ == "__main__":
    main()
