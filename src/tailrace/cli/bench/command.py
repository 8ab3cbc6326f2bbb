"""`tailrace bench`: its servers and workloads, its rounds, and the files that it writes."""

from __future__ import annotations

import dataclasses
import os
import secrets
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import click
import uvloop
from yarl import URL

from tailrace.cli.bench.measure import BenchError, BenchTarget, measure, prepare
from tailrace.cli.bench.results import BenchFailure, BenchResults, table
from tailrace.cli.bench.workloads import SWEEP, WORKLOADS, Workload, sweep_point
from tailrace.cli.common.exits import FAILED
from tailrace.cli.common.flags import KEY
from tailrace.protocol.errors import SetupError

Renderer = Callable[[BenchResults], str | None]

CONCURRENCIES = (1, 2, 4, 8, 16, 32)


def run(
    urls: tuple[str, ...],
    models: tuple[str, ...],
    keys: tuple[str, ...],
    names: tuple[str, ...],
    concurrencies: tuple[int, ...],
    rounds: int,
    requests: int | None,
    seed: int | None,
    json_file: Path | None,
    plot_file: Path | None,
    **shared: Any,
) -> int:
    if not concurrencies and (plot_file or SWEEP in names):
        concurrencies = CONCURRENCIES
    workloads = _workloads(names, concurrencies, requests)
    servers = _servers(urls, models, keys, shared)
    reports = _reports(json_file, plot_file)
    first_seed = secrets.randbelow(2**32) if seed is None else seed
    servers = [_prepared(server, first_seed) for server in servers]
    results = BenchResults(
        models={server.label: server.model for server in servers},
        temperature=servers[0].temperature,
        top_p=servers[0].top_p,
    )
    try:
        for number, seed in enumerate(range(first_seed, first_seed + rounds)):
            click.echo(f"Round {number + 1} of {rounds}, seed {seed}", err=True)
            # A machine's speed drifts, so rivals run back to back, and each round has a new leader.
            leader = number % len(servers)
            for workload, server in product(workloads, servers[leader:] + servers[:leader]):
                _take_turn(results, server, workload, seed)
                for path, render in reports.items():
                    if text := render(results):
                        _replace(path, text)
    finally:  # Ctrl-C loses no finished run.
        if results.runs:
            click.echo(table(results))
        for failure in results.failures:
            click.echo(f"Error: {failure.server}, {failure.workload}: {failure.message}", err=True)
    return FAILED if results.failures else 0


def _workloads(
    names: tuple[str, ...], concurrencies: tuple[int, ...], requests: int | None
) -> list[Workload]:
    chosen = [WORKLOADS[name] for name in dict.fromkeys(names or WORKLOADS) if name != SWEEP]
    chosen += map(sweep_point, sorted(set(concurrencies)))
    return [
        dataclasses.replace(load, requests=min(load.requests, requests or load.requests))
        for load in chosen
    ]


def _servers(
    urls: tuple[str, ...], models: tuple[str, ...], keys: tuple[str, ...], shared: dict[str, Any]
) -> list[BenchTarget]:
    bases = dict(map(_labelled, urls))
    if len(bases) < len(urls):
        raise click.UsageError("Two servers have the same label; give each its own, as LABEL=URL")
    model_of = _by_label("--model", models, list(bases))
    key_of = _by_label("--api-key", keys, list(bases))
    try:
        for key in filter(None, key_of.values()):
            KEY.parse(key)
    except ValueError:
        raise click.BadParameter(f"expected {KEY.expected}", param_hint="--api-key") from None
    return [
        BenchTarget(label, base, model_of[label], key_of[label], **shared)
        for label, base in bases.items()
    ]


def _labelled(argument: str) -> tuple[str, str]:
    label, address = argument.split("=", 1) if "=" in argument.split("://")[0] else ("", argument)
    try:
        url = URL(address)
    except ValueError:
        url = URL()
    if url.user or url.password or url.query_string:
        raise click.UsageError("A URL may hold no password or query; give a key with --api-key")
    if url.scheme not in ("http", "https") or not url.host or not label.isprintable():
        raise click.UsageError(
            f"Expected a server such as a=http://127.0.0.1:8000, not {argument!r}"
        )
    base = str(url.with_fragment(None)).rstrip("/").removesuffix("/v1")
    return label or base.partition("://")[2], f"{base}/v1"


def _by_label(flag: str, values: tuple[str, ...], labels: list[str]) -> dict[str, str]:
    """Each server's own value, or else the one for all, or else ""."""
    own, general = {}, ""
    for value in values:
        label, _, rest = value.partition("=")
        if label in labels and rest:
            own[label] = rest
        elif rest.strip("="):
            # Taken for the value of all, a key under a mistyped label would go to every server.
            raise click.BadParameter(
                f"what comes before `=` must be a server's label: {', '.join(labels)}",
                param_hint=flag,
            )
        else:
            general = value
    return {label: own.get(label, general) for label in labels}


def _reports(json_file: Path | None, plot_file: Path | None) -> dict[Path, Renderer]:
    """The files to save after each run. Whatever would prevent that fails now."""
    if json_file and json_file == plot_file:
        raise click.UsageError("--json and --plot name the same file; give each its own")
    reports: dict[Path, Renderer] = {json_file: BenchResults.as_json} if json_file else {}
    if plot_file:
        try:
            from tailrace.cli.bench.plot import plot_sweep
        except ImportError as error:
            raise SetupError(
                f"--plot needs matplotlib ({error}); install Tailrace with its `plot` extra"
            ) from error
        reports[plot_file] = plot_sweep
    for path in reports:
        replaceable = path.is_file() or not path.exists()
        if not (replaceable and path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise SetupError(
                f"Cannot write {path}; name a plain file in a folder that you may write to"
            )
    return reports


def _take_turn(results: BenchResults, server: BenchTarget, workload: Workload, seed: int) -> None:
    """Add a run or a failure to `results`. What has failed once is not tried again."""
    label, name = server.label, workload.name
    if any((failure.server, failure.workload) == (label, name) for failure in results.failures):
        return
    try:
        done = uvloop.run(measure(server, workload, seed))
    except BenchError as error:
        results.failures.append(BenchFailure(label, name, seed, str(error)))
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
