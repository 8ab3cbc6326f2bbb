"""The commands and their flags. What they run is imported only when they do."""

from __future__ import annotations

from typing import Any

import click

from tailrace.cli.common.options import CommandLineOnly, json_option, options_for
from tailrace.cli.common.settings import FleetSettings, RetrySettings

_ids = click.argument("ids", metavar="[ID]...", nargs=-1)
_every = click.option(
    "--all", "every", cls=CommandLineOnly, is_flag=True, help="Take every dead letter."
)


@click.command(params=options_for(FleetSettings))
@click.option("--watch", is_flag=True, help="Look again every second, until Ctrl-C.")
@json_option
def status(watch: bool, as_json: bool, **where: Any) -> None:
    """Show workers, queues and batches, and what is wrong.

    It looks at the deployment at --redis-url, or else at the `tailrace serve` in --data-dir.
    """
    from tailrace.cli.fleet import deployment, status

    deployment.run(where, status.watch if watch else status.show, as_json)


@click.command(params=options_for(FleetSettings))
@click.option(
    "--days",
    type=click.IntRange(min=1),
    metavar="N",
    default=30,
    show_default=True,
    help="How many days to show, today included.",
)
@json_option
def usage(days: int, as_json: bool, **where: Any) -> None:
    """Show requests and tokens by key, model and day."""
    from tailrace.cli.fleet import deployment, usage

    deployment.run(where, usage.show, days, as_json)


@click.command(params=options_for(FleetSettings))
@click.argument("worker")
@click.option("--wait", is_flag=True, help="Return only once the worker has gone.")
def drain(worker: str, wait: bool, **where: Any) -> None:
    """Let a worker finish or hand over its jobs, and exit.

    WORKER is an id from `tailrace status` or the start of one. A host, or the fingerprint of some
    weights, stands for all its workers. This acts as SIGTERM does, so whatever supervises the
    worker may start it again.
    """
    from tailrace.cli.fleet import deployment, drain

    deployment.run(where, drain.drain, worker, wait)


@click.command(params=options_for(FleetSettings))
@click.argument("model")
def retire(model: str, **where: Any) -> None:
    """Remove a model that has no worker, with its other names.

    Requests that wait for it end with 404. A worker that starts later brings it back.
    """
    from tailrace.cli.fleet import deployment, retire

    deployment.run(where, retire.retire, model)


@click.group()
def dead() -> None:
    """List, retry or delete requests that kept killing workers."""


@dead.command("list", params=options_for(FleetSettings))
@json_option
def list_letters(as_json: bool, **where: Any) -> None:
    """List the dead letters, without their prompts."""
    from tailrace.cli.fleet import dead, deployment

    deployment.run(where, dead.list_letters, as_json)


@dead.command(params=options_for(FleetSettings))
@click.argument("wanted", metavar="ID")
def show(wanted: str, **where: Any) -> None:
    """Print a dead letter as JSON, with its prompt. ID may be the start of one."""
    from tailrace.cli.fleet import dead, deployment

    deployment.run(where, dead.show, wanted)


@dead.command(params=options_for(RetrySettings))
@_ids
@_every
@json_option
def retry(
    ids: tuple[str, ...], every: bool, as_json: bool, queue_timeout: float | None, **where: Any
) -> None:
    """Run dead letters again, one by one, and print their answers.

    A letter is deleted once its answer is printed. One that fails stays, and may have killed one
    more worker. If interrupted, run it again: it picks up the same retry.

    The exit status is 3 if any letter stays.
    """
    from tailrace.cli.fleet import dead, deployment

    _require_choice(ids, every)
    deployment.run(where, dead.retry, ids, as_json, queue_timeout or RetrySettings.queue_timeout)


@dead.command(params=options_for(FleetSettings))
@_ids
@_every
def delete(ids: tuple[str, ...], every: bool, **where: Any) -> None:
    """Delete dead letters for good."""
    from tailrace.cli.fleet import dead, deployment

    _require_choice(ids, every)
    deployment.run(where, dead.delete, ids)


def _require_choice(ids: tuple[str, ...], every: bool) -> None:
    if bool(ids) == every:
        raise click.UsageError("Give either ids from `tailrace dead list`, or --all")
