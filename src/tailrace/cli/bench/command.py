"""The rounds of `tailrace bench`, and what it writes."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import uvloop

from tailrace.cli.bench.client import BenchError, BenchTarget
from tailrace.cli.bench.measure import measure, prepare
from tailrace.cli.bench.plot import plot
from tailrace.cli.bench.results import BenchFailure, BenchResults, table
from tailrace.cli.bench.workloads import Workload
from tailrace.cli.common.exits import FAILED


@dataclass(frozen=True)
class ReportFiles:
    json_file: Path | None = None
    plot_file: Path | None = None

    def check(self) -> None:
        for path in filter(None, (self.json_file, self.plot_file)):
            replaceable = path.is_file() or not path.exists()
            if not (replaceable and path.parent.is_dir() and os.access(path.parent, os.W_OK)):
                raise click.ClickException(
                    f"Cannot write {path}; name a plain file in a folder that you may write to"
                )

    def save(self, results: BenchResults) -> None:
        if self.json_file:
            _replace(self.json_file, results.as_json())
        if self.plot_file and (image := plot(results)):
            _replace(self.plot_file, image)


def run(
    servers: list[BenchTarget],
    workloads: list[Workload],
    seeds: Sequence[int],
    outputs: ReportFiles,
) -> int:
    outputs.check()
    servers = [_prepared(server, seeds[0]) for server in servers]
    results = BenchResults(
        models={server.label: server.model for server in servers},
        temperature=servers[0].temperature,
        top_p=servers[0].top_p,
    )
    try:
        for number, seed in enumerate(seeds):
            click.echo(f"Round {number + 1} of {len(seeds)}, seed {seed}", err=True)
            for server, workload in turns(servers, workloads, number):
                take_turn(results, server, workload, seed)
                outputs.save(results)
    finally:  # Ctrl-C loses no finished run.
        if results.runs:
            click.echo(table(results))
        for failure in results.failures:
            click.echo(f"Error: {failure.server}, {failure.workload}: {failure.message}", err=True)
    return FAILED if results.failures else 0


def turns(
    servers: list[BenchTarget], workloads: list[Workload], number: int
) -> Iterator[tuple[BenchTarget, Workload]]:
    """A machine's speed drifts, so rivals run back to back, and each round has a new leader."""
    leader = number % len(servers)
    for workload in workloads:
        for server in servers[leader:] + servers[:leader]:
            yield server, workload


def take_turn(results: BenchResults, server: BenchTarget, workload: Workload, seed: int) -> None:
    """Add a run or a failure to `results`. What has failed once is not tried again."""
    label, name = server.label, workload.name
    if any((failure.server, failure.workload) == (label, name) for failure in results.failures):
        return
    try:
        done = uvloop.run(measure(server, workload, seed))
    except BenchError as error:
        results.failures.append(
            BenchFailure(server=label, workload=name, seed=seed, message=str(error))
        )
        outcome = f"failed: {error}"
    else:
        results.runs.append(done)
        speed, wait = done.tokens_per_second, done.first_token_p50_ms
        outcome = f"{speed:,.1f} tokens/s, the first after {wait:,.0f} ms"
    click.echo(f"  {name}, {label}: {outcome}", err=True)


def _prepared(server: BenchTarget, seed: int) -> BenchTarget:
    try:
        return uvloop.run(prepare(server, seed))
    except BenchError as error:
        raise click.ClickException(f"{server.label}: {error}") from None


def _replace(path: Path, text: str) -> None:
    """The last save stays whole if this one is cut short."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        raise click.ClickException(f"Cannot write {path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)
