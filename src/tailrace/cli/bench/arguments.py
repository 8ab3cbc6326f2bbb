"""The command line of `tailrace bench`. Its flags are its own, and set nothing of a deployment."""

from __future__ import annotations

import dataclasses
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tailrace.cli.bench.workloads import SWEEP, WORKLOADS, Workload, sweep_point
from tailrace.cli.common.flags import KEY
from tailrace.cli.common.options import NumberRange

if TYPE_CHECKING:
    from tailrace.cli.bench.client import BenchTarget

CONCURRENCIES = (1, 2, 4, 8, 16, 32)
COUNT = click.IntRange(min=1)
FILE = click.Path(dir_okay=False, writable=True, resolve_path=True, path_type=Path)


@click.command(context_settings={"show_default": True})
@click.argument("urls", metavar="[LABEL=]URL...", nargs=-1, required=True)
@click.option(
    "--model",
    "models",
    metavar="[LABEL=]NAME",
    multiple=True,
    help="The model of one server, or of all. Unset, the first that each lists. Repeatable.",
)
@click.option(
    "--api-key",
    "keys",
    metavar="[LABEL=]KEY",
    multiple=True,
    help="The key of one server, or of all. Repeatable.",
)
@click.option(
    "--workload",
    "names",
    type=click.Choice([*WORKLOADS, SWEEP]),
    multiple=True,
    help="What to run. Unset, all but the sweep. Repeatable.",
)
@click.option(
    "--concurrency",
    "concurrencies",
    type=click.IntRange(1, 10_000),
    metavar="N",
    multiple=True,
    help="Run the sweep, with this many clients. Unset, 1, 2, 4, 8, 16 and 32. Repeatable.",
)
@click.option("--rounds", type=COUNT, metavar="N", default=3, help="Runs of each workload.")
@click.option("--requests", type=COUNT, metavar="N", help="Most requests from a client in a run.")
@click.option(
    "--temperature", type=NumberRange(0, 2), metavar="T", default=0.0, help="0 is greedy."
)
@click.option(
    "--top-p",
    type=NumberRange(0, 1, min_open=True),
    metavar="P",
    default=1.0,
    help="1 keeps every token.",
)
@click.option(
    "--seed",
    type=click.IntRange(0, 2**32),
    metavar="N",
    help="Picks the first round's prompts. Unset, random.",
)
@click.option(
    "--timeout",
    type=NumberRange(0, 10**6, min_open=True),
    metavar="SECONDS",
    default=120.0,
    help="How long a server may send nothing.",
)
@click.option("--json", "json_file", type=FILE, help="Save every run here.")
@click.option("--plot", "plot_file", type=FILE, help="Run the sweep, and draw it here as an SVG.")
def bench(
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
) -> None:
    """Compare OpenAI-compatible servers under the same load."""
    from tailrace.cli.bench.command import ReportFiles, run

    if json_file and json_file == plot_file:
        raise click.UsageError("--json and --plot name the same file; give each its own")
    if not concurrencies and (plot_file or SWEEP in names):
        concurrencies = CONCURRENCIES
    first = secrets.randbelow(2**32) if seed is None else seed
    status = run(
        _servers(urls, models, keys, shared),
        _workloads(names, concurrencies, requests),
        range(first, first + rounds),
        ReportFiles(json_file, plot_file),
    )
    click.get_current_context().exit(status)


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
    from tailrace.cli.bench.client import BenchTarget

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
    from yarl import URL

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
