"""`tailrace batch run`, from its flags to its exit status."""

from __future__ import annotations

import asyncio
import secrets
import socket
import sqlite3
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

from tailrace.cli.batch.files import OutputFiles, open_input
from tailrace.cli.batch.transfer import InboxTransfer, ProgressDisplay
from tailrace.cli.common.exits import INTERRUPTED, PARTLY_FAILED
from tailrace.cli.common.flags import FLAGS
from tailrace.cli.common.options import Values, build_settings, typed
from tailrace.cli.common.settings import BatchSettings
from tailrace.cli.serve.command import gateway_service, worker_service
from tailrace.cli.serve.private_redis import private_redis, running_redis
from tailrace.cli.serve.supervisor import Supervisor
from tailrace.client.errors import TailraceError
from tailrace.protocol.errors import SetupError
from tailrace.protocol.queue.connection import check_server
from tailrace.worker.settings import WorkerSettings

_RUNNING = {"redis_url", "data_dir"}
_EITHER = {"cell", "log_level"}


def run(values: Values, source: Path, output: Path) -> int:
    given = choose_deployment(values, typed(values))
    try:
        with open_input(source) as lines, OutputFiles(lines, output) as files:
            files.load()
            if files.missing:
                _say(f"{files.missing:,} of {files.total:,} lines to run.")
                _complete(files, given)
            return _conclude(files)
    except TailraceError as error:
        raise SetupError(str(error)) from None
    except sqlite3.OperationalError as error:
        raise SetupError(f"Cannot index {source}: {error}; point TMPDIR at more room") from None
    except OSError as error:
        raise SetupError(f"Cannot use {error.filename or output}: {error.strerror}") from None


def _complete(files: OutputFiles, given: Values) -> None:
    settings = build_settings(BatchSettings, given)
    with ExitStack() as resources:
        if not settings.model:
            url = resources.enter_context(running_redis(settings, "--model, --redis-url"))
            check_server(url)
        with Supervisor() as supervisor:
            if settings.model:
                _say(f"Loading {settings.model}.")
                url = _start_deployment(given, resources, supervisor)
            with ProgressDisplay(files) as display:
                asyncio.run(InboxTransfer(files, display, url, settings.cell).run(supervisor))


def _start_deployment(given: Values, resources: ExitStack, supervisor: Supervisor) -> str:
    """Start a Redis, a gateway and a worker that serve nobody else, and give the Redis's URL."""
    scratch = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="tailrace-")))
    redis = resources.enter_context(private_redis(scratch))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    values = {
        "log_level": "warning",
        "health_file": scratch / "worker-ready",
        **given,
        "redis_url": redis.url,
        "expect_models": build_settings(WorkerSettings, given).names,
        "host": "127.0.0.1",
        "port": port,
        "api_keys": (secrets.token_hex(16),),
        "grace_period": 0,  # Nobody is left to read what would finish.
    }
    supervisor.start(redis.service)
    supervisor.start(worker_service(values), gateway_service(values))
    return redis.url


def _conclude(files: OutputFiles) -> int:
    _say(f"{files.succeeded:,} of {files.total:,} lines are answered in {files.output}")
    if files.failed:
        _say(f"{files.failed:,} failed: see {files.errors}")
    if files.missing:
        _say(f"Interrupted. The same command runs the {files.missing:,} that are missing.")
        return INTERRUPTED
    files.finish()
    return PARTLY_FAILED if files.failed else 0


def _say(message: str) -> None:
    click.echo(message, err=True)


def choose_deployment(values: Values, names: set[str]) -> Values:
    """Drop the variables that the typed flags, `names`, overrule. They may be set for `serve`."""
    running, own = names & _RUNNING, names - _RUNNING - _EITHER
    if running and own:
        raise click.UsageError(
            f"{_name(running)} names a running deployment, and {_name(own)} is for one that this "
            "command starts; give only one of them"
        )
    if own and "model" not in values:
        raise click.UsageError(f"{_name(own)} needs --model")
    if own or ("model" in values and not running and "redis_url" not in values):
        if values.get("node_rank"):
            raise click.UsageError("Only node 0 takes a batch; run `tailrace worker` on the others")
        return {name: value for name, value in values.items() if name not in _RUNNING}
    kept = _EITHER | (running or _RUNNING)
    return {name: value for name, value in values.items() if name in kept}


def _name(fields: set[str]) -> str:
    return next(f"--{flag.name}" for flag in FLAGS if flag.field in fields)
