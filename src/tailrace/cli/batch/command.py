"""One run, from its flags to its exit status."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import socket
import sqlite3
import tempfile
from pathlib import Path

import click

from tailrace.cli.batch.files import OutputFiles, open_input
from tailrace.cli.batch.transfer import ProgressDisplay, Transfer
from tailrace.cli.common.exits import INTERRUPTED, PARTLY_FAILED
from tailrace.cli.common.flags import FLAGS
from tailrace.cli.common.options import Values, build_settings
from tailrace.cli.common.settings import BatchSettings
from tailrace.cli.serve.command import gateway_service, worker_service
from tailrace.cli.serve.private_redis import private_redis, running_redis
from tailrace.cli.serve.supervisor import Supervisor
from tailrace.client.errors import TailraceError
from tailrace.protocol.errors import SetupError
from tailrace.protocol.queue.connection import check_server
from tailrace.worker.settings import WorkerSettings


def run(
    given: Values, source: Path, output: Path, *, gateway: click.Command, worker: click.Command
) -> int:
    try:
        with open_input(source) as lines, OutputFiles(lines, output) as ledger:
            ledger.load()
            if ledger.missing:
                _say(f"{ledger.missing:,} of {ledger.total:,} lines to run.")
                _complete(ledger, given, gateway, worker)
            return _conclude(ledger)
    except TailraceError as error:
        raise SetupError(str(error)) from None
    except sqlite3.OperationalError as error:
        raise SetupError(f"Cannot index {source}: {error}; point TMPDIR at more room") from None
    except OSError as error:
        raise SetupError(f"Cannot use {error.filename or output}: {error.strerror}") from None


def _complete(
    ledger: OutputFiles, given: Values, gateway: click.Command, worker: click.Command
) -> None:
    settings = build_settings(BatchSettings, given)
    with contextlib.ExitStack() as resources:
        url = None if settings.model else find(settings, resources)
        with Supervisor() as supervisor:
            if url is None:
                _say(f"Loading {settings.model}.")
                url = start(given, resources, supervisor, gateway=gateway, worker=worker)
            with ProgressDisplay(ledger) as display:
                asyncio.run(Transfer(ledger, display, url, settings.cell).run(supervisor))


def _conclude(ledger: OutputFiles) -> int:
    _say(f"{ledger.succeeded:,} of {ledger.total:,} lines are answered in {ledger.output}")
    if ledger.failed:
        _say(f"{ledger.failed:,} failed: see {ledger.errors}")
    if ledger.missing:
        _say(f"Interrupted. The same command runs the {ledger.missing:,} that are missing.")
        return INTERRUPTED
    ledger.finish()
    return PARTLY_FAILED if ledger.failed else 0


def _say(message: str) -> None:
    click.echo(message, err=True)


_RUNNING = {"redis_url", "data_dir"}
_EITHER = {"cell", "log_level"}


def choose_deployment(values: Values, typed: set[str]) -> Values:
    """Drop the variables that the typed flags overrule. A shell may have set them for `serve`."""
    running, own = typed & _RUNNING, typed - _RUNNING - _EITHER
    if running and own:
        raise click.UsageError(
            f"{_name(running)} names a running deployment, and {_name(own)} is for one that this "
            "command starts; give only one of them"
        )
    if own and "model" not in values:
        raise click.UsageError(f"{_name(own)} needs --model")
    if own or ("model" in values and not running and "redis_url" not in values):
        return {name: value for name, value in values.items() if name not in _RUNNING}
    kept = _EITHER | (running or _RUNNING)
    return {name: value for name, value in values.items() if name in kept}


def _name(fields: set[str]) -> str:
    return next(f"--{flag.name}" for flag in FLAGS if flag.field in fields)


def find(settings: BatchSettings, resources: contextlib.ExitStack) -> str:
    """The URL of a running deployment's Redis."""
    url = settings.redis_url or resources.enter_context(
        running_redis(settings.data_dir.expanduser(), "--model, --redis-url")
    )
    check_server(url)
    return url


def start(
    given: Values,
    resources: contextlib.ExitStack,
    supervisor: Supervisor,
    *,
    gateway: click.Command,
    worker: click.Command,
) -> str:
    """Start a Redis, a gateway and a worker that serve nobody else, and give the Redis's URL."""
    scratch = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="tailrace-")))
    redis = resources.enter_context(private_redis(scratch))
    values = {
        "log_level": "warning",
        "health_file": scratch / "worker-ready",
        **given,
        "redis_url": redis.url,
        "expect_models": build_settings(WorkerSettings, given).names,
        "host": "127.0.0.1",
        "port": _free_port(),
        "api_keys": (secrets.token_hex(16),),
        "grace_period": 0,  # Nobody is left to read what would finish.
    }
    supervisor.start(redis.service)
    supervisor.start(worker_service(worker, values), gateway_service(gateway, values))
    return redis.url


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
