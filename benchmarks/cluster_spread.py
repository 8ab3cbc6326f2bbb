"""How a cluster's masters share the commits, and how much of a prompt is reused beside one Redis.

    python -m benchmarks.cluster_spread [--model FOLDER] [--clients 4 12]

It runs the agent workload of `tailrace bench` and then a batch, with real workers, first on one
Redis and then on three masters. With no model it uses a tiny checkpoint. A commit here is one
job's addition to its log, as each server's INFO counts them. Last, it kills all the workers of a
stream's shard, and times the stream's pause.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import redis
import uvloop

from benchmarks.batches import through_http
from tailrace.cli.bench.measure import BenchTarget, measure, prepare
from tailrace.cli.bench.workloads import WORKLOADS
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cluster import RedisCluster
from tests.support.deployment import MODEL, Deployment, Gateway, Worker
from tests.support.models import download
from tests.support.processes import RedisServer

SETTLING = 3.0  # Seconds, in which workers that started together even out.


@contextlib.contextmanager
def counting(masters: Sequence[redis.Redis]) -> Iterator[list[int]]:
    """The list gets each master's commits once the block has ended."""
    commits: list[int] = []
    for master in masters:
        master.config_resetstat()
    yield commits
    for master in masters:
        commits.append(master.info("commandstats").get("cmdstat_append", {}).get("calls", 0))


def shares(parts: Sequence[int]) -> str:
    return " ".join(f"{part / sum(parts):.1%}" for part in parts)


def pause_of_an_orphan(gateway: Gateway, workers: Sequence[Worker]) -> float:
    """Seconds for which a stream stands still when its shard loses every worker."""
    shards = [worker.logged("worker belongs to a shard")[-1]["shard"] for worker in workers]
    before = [len(worker.logged("job started")) for worker in workers]
    options = {"max_tokens": 2000, "stream": True, "extra_body": {"ignore_eos": True}}
    arrivals = []
    for _ in gateway.client.completions.create(model=MODEL, prompt="a river", **options):
        arrivals.append(time.monotonic())
        if len(arrivals) == 1:
            places = zip(workers, shards, before, strict=True)
            (lost,) = (shard for w, shard, n in places if len(w.logged("job started")) > n)
            for worker in itertools.compress(workers, (shard == lost for shard in shards)):
                worker.kill()
    return max(after - earlier for earlier, after in itertools.pairwise(arrivals))


def run(
    folder: Path, url: str, masters: Sequence[redis.Redis], options: argparse.Namespace
) -> None:
    with Deployment(folder, url, f"on-{len(masters)}") as site:
        flags = "--kv-cache-size=256MiB", "--max-sequences=16"
        workers = [site.worker(options.model, *flags) for _ in range(options.workers)]
        for worker in workers:
            worker.wait_until(lambda w=worker: w.starts, timeout=600)
        gateway = site.gateway().wait_ready()
        time.sleep(SETTLING)
        server = uvloop.run(prepare(BenchTarget("tailrace", f"{gateway.url}/v1", timeout=600), 0))
        print(f"{len(masters)} master(s), {len(workers)} workers", flush=True)
        for clients in options.clients:
            workload = dataclasses.replace(WORKLOADS["agent"], clients=clients)
            seeds = range(1000 * clients, 1000 * clients + options.rounds)
            with counting(masters) as commits:
                runs = [uvloop.run(measure(server, workload, seed)) for seed in seeds]
            reused = sum(r.cached_tokens for r in runs) / sum(r.prompt_tokens for r in runs)
            line = f"{reused:.1%} reused; {sum(commits)} commits: {shares(commits)}"
            print(f"  agent, {clients} clients: {line}", flush=True)
        before = [len(worker.logged("job ended")) for worker in workers]
        with counting(masters) as commits:
            through_http(gateway, options.lines, options.tokens)
        lines = [len(w.logged("job ended")) - n for w, n in zip(workers, before, strict=True)]
        print(f"  batch: {sum(commits) / options.lines:.1f} commits a line: {shares(commits)}")
        print(f"  batch: the workers' shares of its lines: {shares(lines)}", flush=True)
        if len(masters) > 1:
            for worker in workers:
                worker.wait_until(
                    lambda w=worker: len(w.logged("visit began")) <= len(w.logged("visit ended"))
                )
            print(f"  an orphaned stream paused for {pause_of_an_orphan(gateway, workers):.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder")
    parser.add_argument("--workers", type=int, default=6)
    parser.add_argument("--clients", nargs="+", type=int, default=[4, 12])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--lines", type=int, default=600)
    parser.add_argument("--tokens", type=int, default=64, help="of a line's answer")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        options.model = options.model or tiny_checkpoint(
            folder / "model", "llama", tokenizer=download(), max_position_embeddings=4096
        )
        with RedisServer(folder) as server:
            run(folder, server.url, [server.client], options)
        with RedisCluster(folder) as cluster:
            run(folder, cluster.url, [node.client for node in cluster.masters], options)


if __name__ == "__main__":
    main()
