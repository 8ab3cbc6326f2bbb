"""One workload on one server."""

from __future__ import annotations

import dataclasses
import itertools
import math
import statistics
import time

from tailrace.cli.bench.client import BenchClient, BenchTarget, TimedReply
from tailrace.cli.bench.results import BenchRun
from tailrace.cli.bench.workloads import WARM_UP, Workload, words


async def prepare(server: BenchTarget, seed: int) -> BenchTarget:
    """Warm a server up, which also shows that it can be measured. Returns it with its model."""
    if not server.model:
        async with BenchClient(server) as client:
            (model,) = await client.watch(client.first_model())
        server = dataclasses.replace(server, model=model)
    await measure(server, WARM_UP, seed)
    return server


async def measure(server: BenchTarget, workload: Workload, seed: int) -> BenchRun:
    async with BenchClient(server) as client:
        started = time.perf_counter()
        by_client = await client.watch(
            *(_run_client(client, workload, seed, index) for index in range(workload.clients))
        )
        seconds = time.perf_counter() - started

    replies = list(itertools.chain.from_iterable(by_client))
    waits = [reply.arrivals[0] - reply.sent for reply in replies]
    gaps = [gap for reply in replies for gap in token_gaps(reply)]
    output_tokens = sum(reply.usage.completion_tokens for reply in replies)
    return BenchRun(
        server=server.label,
        workload=workload.name,
        seed=seed,
        clients=workload.clients,
        requests=len(replies),
        seconds=seconds,
        prompt_tokens=sum(reply.usage.prompt_tokens for reply in replies),
        cached_tokens=sum(reply.usage.cached_tokens for reply in replies),
        output_tokens=output_tokens,
        chunks=sum(len(reply.arrivals) for reply in replies),
        tokens_per_second=output_tokens / seconds,
        first_token_p50_ms=percentile_ms(waits, 50),
        first_token_p99_ms=percentile_ms(waits, 99),
        inter_token_mean_ms=1000 * statistics.fmean(gaps or [0]),
        inter_token_p50_ms=percentile_ms(gaps, 50),
        inter_token_p99_ms=percentile_ms(gaps, 99),
        request_p50_ms=percentile_ms([reply.arrivals[-1] - reply.sent for reply in replies], 50),
    )


async def _run_client(
    client: BenchClient, workload: Workload, seed: int, index: int
) -> list[TimedReply]:
    history = words(workload.shared_words, workload.name, seed)
    replies = []
    for turn in range(workload.requests):
        prompt = history + words(workload.new_words, workload.name, seed, index, turn)
        replies.append(await client.complete(prompt, workload.output_tokens))
        if workload.multi_turn:
            history = prompt + replies[-1].text
    return replies


def token_gaps(reply: TimedReply) -> list[float]:
    """A chunk does not say how many tokens it holds, so each is taken to hold the reply's mean."""
    tokens_per_chunk = max(1.0, reply.usage.completion_tokens / len(reply.arrivals))
    return [(end - start) / tokens_per_chunk for start, end in itertools.pairwise(reply.arrivals)]


def percentile_ms(seconds: list[float], percent: int) -> float:
    """By nearest rank, and 0 if there are no samples."""
    return 1000 * sorted(seconds)[math.ceil(percent * len(seconds) / 100) - 1] if seconds else 0.0
