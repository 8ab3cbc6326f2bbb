"""The deployment that a run uses: one that is running, or one of its own."""

from __future__ import annotations

import contextlib
import secrets
import socket
import tempfile
from pathlib import Path

import click

from tailrace.cli.common.options import Values, build_settings
from tailrace.cli.common.settings import BatchSettings
from tailrace.cli.serve.command import gateway_service, worker_service
from tailrace.cli.serve.private_redis import private_redis, running_redis
from tailrace.cli.serve.supervisor import Supervisor
from tailrace.protocol.queue.connection import check_server
from tailrace.worker.settings import WorkerSettings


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
