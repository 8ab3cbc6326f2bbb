"""`tailrace serve`: a whole deployment on one machine, as separate processes."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import click

from tailrace.cli.common.options import Values, build_settings, command_line, typed
from tailrace.cli.common.settings import ServeSettings
from tailrace.cli.serve.private_redis import private_redis
from tailrace.cli.serve.supervisor import (
    ChildProcess,
    Service,
    ServiceRole,
    Supervisor,
    describe_exit,
)
from tailrace.gateway.http.access import check_settings
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import SetupError
from tailrace.protocol.queue.connection import forget_models
from tailrace.worker.settings import WorkerSettings

EXIT_MARGIN = 10.0  # Seconds past its grace period before a process is killed.


def run(given: Values) -> None:
    own = build_settings(ServeSettings, given)
    values = {"model": own.model, **given}
    names = build_settings(WorkerSettings, values).names
    values["expect_models"] = tuple(dict.fromkeys(names + given.get("expect_models", ())))
    gateway = build_settings(GatewaySettings, values)
    if own.redis_url and "redis_memory" in typed(given):
        raise click.UsageError("--redis-memory is for the private Redis; set maxmemory on yours")
    check_settings(gateway)
    check_port(gateway)

    with contextlib.ExitStack() as resources, Supervisor() as supervisor:
        if own.redis_url is None:
            folder = own.data_dir.expanduser()
            redis = resources.enter_context(private_redis(folder, own.redis_memory))
            supervisor.start(redis.service)
            # Requests for the model of an earlier run would wait for a worker that never comes.
            forget_models(redis.url, gateway.cell)
            values["redis_url"] = redis.url
        if "health_file" not in values:
            scratch = resources.enter_context(tempfile.TemporaryDirectory(prefix="tailrace-"))
            values["health_file"] = Path(scratch, "worker-ready")
        supervisor.start(gateway_service(values))
        supervisor.start(worker_service(values))
        click.echo(ready_message(gateway, names[0]))
        supervisor.watch()


def ready_message(gateway: GatewaySettings, model: str) -> str:
    host = local_host(gateway)
    url = f"{gateway.scheme}://{f'[{host}]' if ':' in host else host}:{gateway.port}"
    question = {"role": "user", "content": "In one sentence, what is a river?"}
    body = {"model": model, "messages": [question], "max_tokens": 50}
    curl = ["curl", f"{url}/v1/chat/completions", "-H", "Content-Type: application/json"]
    key = ' -H "Authorization: Bearer $API_KEY"' if gateway.has_keys else ""
    line = f"{shlex.join(curl)}{key} -d {shlex.quote(json.dumps(body))}"
    return f"\nServing {model} at {url}/v1\nThe console is at {url}/\nTry:\n\n{line}\n"


def gateway_service(values: Values) -> Service:
    settings = build_settings(GatewaySettings, values)

    def listens() -> bool:
        try:
            with socket.create_connection((local_host(settings), settings.port), timeout=1):
                return True
        except OSError:
            return False

    return _service(ServiceRole.GATEWAY, settings, values, listens)


def worker_service(values: Values) -> Service:
    health_file: Path = values["health_file"]

    def remove_health_file() -> None:
        try:
            health_file.unlink(missing_ok=True)  # A killed worker leaves it behind.
        except OSError as error:
            raise SetupError(f"Cannot use {health_file} as a health file: {error}") from error

    settings = build_settings(WorkerSettings, values)
    return _service(ServiceRole.WORKER, settings, values, health_file.exists, remove_health_file)


def _service(
    role: ServiceRole,
    settings: GatewaySettings | WorkerSettings,
    values: Values,
    is_ready: Callable[[], bool],
    before_spawn: Callable[[], None] = lambda: None,
) -> Service:
    name = role.name.lower()

    def spawn() -> ChildProcess:
        before_spawn()
        arguments, variables = command_line(type(settings), values)
        # -P keeps the working folder's modules from hiding installed ones.
        command = [sys.executable, "-P", "-m", "tailrace", name, *arguments]
        return ChildProcess(command, env=os.environ | variables)

    def failure(status: int) -> Exception:
        if status > 0:  # It has already said why, on the standard error that we share.
            return click.exceptions.Exit(status)
        hint = "; the system may have run out of memory" if status == -signal.SIGKILL else ""
        return SetupError(f"The {name} {describe_exit(status)} before it was ready{hint}")

    return Service(role, spawn, is_ready, failure, settings.grace_period + EXIT_MARGIN)


def local_host(gateway: GatewaySettings) -> str:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(gateway.host, gateway.host)


def check_port(gateway: GatewaySettings) -> None:
    """Fail now, or another program on this port would pass for our gateway."""
    try:
        addresses = socket.getaddrinfo(gateway.host, gateway.port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses)  # IPv4 first: a name's IPv6 address may be unusable.
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None)
        cause = os.strerror(number) if number and number > 0 else "unknown host"
        raise SetupError(
            f"Cannot listen on {gateway.host}:{gateway.port}: {cause}; "
            "choose another --port or --host"
        ) from error
