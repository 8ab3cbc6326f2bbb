"""What sampling costs, how long a prefill stalls a stream, and how throughput and memory scale.

    python -m benchmarks.serving --model MODEL [--only stall] [FLAGS OF `tailrace serve`]

It starts a server of its own, on Linux. The model needs a context of 4,200 tokens.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import dataclasses
import itertools
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil
import uvloop

from benchmarks.memory import peak_memory
from tailrace.cli.bench.measure import BenchClient, BenchTarget, measure, prepare
from tailrace.cli.bench.workloads import WORKLOADS, sweep_point, words
from tailrace.cli.common.flags import SIZE
from tests.support.models import download
from tests.support.processes import TAILRACE, Process, free_port

LONG_PROMPT = 4096
STREAMS = [1, 2, 4, 8, 16, 32, 64, 96, 128, 160]
PARTS = ["sampling", "stall", "scaling"]


@contextlib.contextmanager
def serve(model: Path, flags: list[str]) -> Iterator[tuple[BenchTarget, psutil.Process]]:
    port = free_port()
    with tempfile.TemporaryDirectory() as scratch:
        command = [*TAILRACE, "serve", "--model", model, "--served-name", "m", "--port", port]
        with Process([*command, "--data-dir", scratch, *flags], Path(scratch, "log")) as process:
            process.wait_until(lambda: "\ncurl " in process.output, timeout=600)
            children = psutil.Process(process.popen.pid).children()
            (worker,) = (child for child in children if "worker" in child.cmdline())
            try:
                yield BenchTarget("tailrace", f"http://127.0.0.1:{port}/v1", timeout=600), worker
            finally:
                process.popen.terminate()
                process.popen.wait()


async def sampling(greedy: BenchTarget, rounds: int) -> None:
    sampled = dataclasses.replace(greedy, temperature=0.8, top_p=0.95)
    ratios = []
    for seed in range(0, 2 * rounds, 2):
        plain = (await measure(greedy, WORKLOADS["batch"], seed)).tokens_per_second
        drawn = (await measure(sampled, WORKLOADS["batch"], seed + 1)).tokens_per_second
        ratios.append(drawn / plain)
        print(f"  greedy {plain:.1f}, sampled {drawn:.1f} tokens/s", flush=True)
    print(f"sampling: {statistics.median(ratios):.1%} of greedy")


async def stall(server: BenchTarget, rounds: int) -> None:
    shares = []
    async with BenchClient(server) as client:
        for seed in range(rounds):
            ((pause, prefill),) = await client.watch(prefill_beside_a_stream(client, seed))
            (idle,) = await client.watch(client.complete(words(LONG_PROMPT, "alone", seed), 1))
            alone = idle.arrivals[0] - idle.sent
            shares.append(pause / prefill)
            print(f"  stall {pause:.3f} s, prefill {prefill:.3f} s ({alone:.3f} alone)", flush=True)
    print(f"stall: {statistics.median(shares):.1%} of the prefill, and {max(shares):.1%} at worst")


async def prefill_beside_a_stream(client: BenchClient, seed: int) -> tuple[float, float]:
    """The stream's longest pause, and the long prompt's time to its first token."""
    arrivals: list[float] = []
    stream = asyncio.create_task(client.complete(words(32, "stream", seed), LONG_PROMPT, arrivals))

    async def chunks(count: int) -> None:
        while len(arrivals) < count:
            if stream.done():
                raise SystemExit(f"The stream ended too soon: {stream.exception() or 'no error'}")
            await asyncio.sleep(0.01)

    await chunks(8)
    long = await client.complete(words(LONG_PROMPT, "beside", seed), 1)
    await chunks(len(arrivals) + 1)  # Ends the pause that the prefill's last step began.
    stream.cancel()
    await asyncio.wait([stream])
    first = long.arrivals[0]
    pauses = (b - a for a, b in itertools.pairwise(arrivals) if b > long.sent and a < first)
    return max(pauses), first - long.sent


async def scaling(server: BenchTarget, rounds: int, streams: list[int]) -> None:
    speeds: dict[int, list[float]] = {count: [] for count in sorted(streams)}
    for seed, count in itertools.product(range(rounds), speeds):
        speeds[count].append((await measure(server, sweep_point(count), seed)).tokens_per_second)
        print(f"  {count} streams: {speeds[count][-1]:.1f} tokens/s", flush=True)
    medians = {count: round(statistics.median(found), 1) for count, found in speeds.items()}
    peaks = dict(zip(medians, itertools.accumulate(medians.values(), max), strict=True))
    fall, where = max((1 - medians[count] / peaks[count], count) for count in medians)
    print(f"scaling: {medians}\n  the worst fall below the peak so far is {fall:.1%}, at {where}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", required=True, help="a folder, or a name on the hub")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--streams", nargs="+", type=int, default=STREAMS)
    parser.add_argument("--kv-cache-size", type=SIZE.parse, default="1GiB", dest="pool")
    options, flags = parser.parse_known_args()
    model = Path(options.model) if Path(options.model).is_dir() else download(options.model)

    with serve(model, [f"--kv-cache-size={options.pool}", *flags]) as (server, worker):
        server = uvloop.run(prepare(server, 0))
        at_rest = worker.memory_info().rss
        if "sampling" in options.only:
            uvloop.run(sampling(server, options.rounds))
        if "stall" in options.only:
            uvloop.run(stall(server, options.rounds))
        if "scaling" in options.only:
            uvloop.run(scaling(server, options.rounds, options.streams))
        peak = peak_memory(worker.pid)
    weights = sum(file.stat().st_size for file in model.glob("*.safetensors"))
    print(
        f"memory: the worker held {at_rest / 1e6:.0f} MB when ready, and {peak / 1e6:.0f} at its "
        f"peak: {(peak - weights - options.pool) / 1e6:+.0f} beyond the checkpoint's "
        f"{weights / 1e6:.0f} and the pool's {options.pool / 1e6:.0f}"
    )


if __name__ == "__main__":
    main()
