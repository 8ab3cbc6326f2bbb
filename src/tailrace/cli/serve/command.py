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
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

import click
from redis import RedisError

from tailrace.cli.common.flags import FLAGS
from tailrace.cli.common.options import Values, build_settings, command_line, typed
from tailrace.cli.common.settings import ServeSettings
from tailrace.cli.serve.memory import memory_limits
from tailrace.cli.serve.private_redis import private_redis
from tailrace.cli.serve.supervisor import (
    ChildProcess,
    Service,
    ServiceRole,
    Supervisor,
    describe_exit,
)
from tailrace.gateway.http.access import check_settings
from tailrace.gateway.http.processes import GatewayProcess
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import SetupError
from tailrace.protocol.jobs import ModelTask
from tailrace.protocol.queue.connection import forget_models
from tailrace.protocol.queue.shards import Shards
from tailrace.protocol.reports import read_cards
from tailrace.worker.settings import WorkerSettings

EXIT_MARGIN = 10.0  # Seconds past its grace period before a process is killed.
_QUESTION = "In one sentence, what is a river?"
_EXAMPLES: dict[ModelTask, tuple[str, dict[str, object]]] = {
    "generate": (
        "chat/completions",
        {"messages": [{"role": "user", "content": _QUESTION}], "max_tokens": 50},
    ),
    "embed": ("embeddings", {"input": _QUESTION}),
    "rerank": ("rerank", {"query": _QUESTION, "documents": ["Flowing water.", "A high hill."]}),
}


def run(given: Values, models: Sequence[Values]) -> None:
    """`models` has all the values of each worker."""
    own = build_settings(ServeSettings, given)
    models = [{"model": own.model, **each} for each in models]
    workers = [build_settings(WorkerSettings, each) for each in models]
    if all(worker.node_rank for worker in workers):  # Node 0 has the gateway and the queue.
        models = _sharing_memory(models, given)
        with contextlib.ExitStack() as resources, Supervisor() as supervisor:
            supervisor.start(*_worker_services(models, resources))
            supervisor.watch()
        return
    names = tuple(name for worker in workers for name in worker.names)
    values = dict(given)
    values["expect_models"] = tuple(dict.fromkeys(names + given.get("expect_models", ())))
    gateway = build_settings(GatewaySettings, values)
    if own.redis_url and "redis_memory" in typed(given):
        raise click.UsageError("--redis-memory is for the private Redis; set maxmemory on yours")
    check_settings(gateway)
    check_port(gateway)
    models = _sharing_memory(models, given)

    with contextlib.ExitStack() as resources, Supervisor() as supervisor:
        if own.redis_url is None:
            folder = own.data_dir.expanduser()
            redis = resources.enter_context(private_redis(folder, own.redis_memory))
            supervisor.start(redis.service)
            # Requests for the model of an earlier run would wait for a worker that never comes.
            forget_models(redis.url, gateway.cell)
            values["redis_url"] = redis.url
        models = [{**each, "redis_url": values["redis_url"]} for each in models]
        supervisor.start(gateway_service(values))
        supervisor.start(*_worker_services(models, resources))
        served = [worker.names[0] for worker in workers]
        task = _task_of(served[0], values["redis_url"], gateway.cell)
        click.echo(ready_message(gateway, served, task))
        supervisor.watch()


def _sharing_memory(models: Sequence[Values], given: Values) -> Sequence[Values]:
    if len(models) == 1:
        return models
    workers = [build_settings(WorkerSettings, each) for each in models]
    limits = memory_limits(workers, given.get("device_memory"))
    # Or one worker's idle threads would spin on the cores that another needs.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    return [{**each, "device_memory": x} for each, x in zip(models, limits, strict=True)]


def _worker_services(models: Sequence[Values], resources: contextlib.ExitStack) -> list[Service]:
    scratch = resources.enter_context(tempfile.TemporaryDirectory(prefix="tailrace-"))
    return [
        worker_service({"health_file": Path(scratch, f"ready-{n}"), **each}, alone=len(models) == 1)
        for n, each in enumerate(models)
    ]


def _task_of(model: str, url: str, cell: str) -> ModelTask:
    home = Shards(url, cell).home
    with contextlib.suppress(RedisError), home.connect() as client:  # It only picks an example.
        if card := read_cards(cast(list[bytes], client.hvals(home.keys.models))).get(model):
            return card.task or "generate"
    return "generate"


def ready_message(
    gateway: GatewaySettings, models: Sequence[str], task: ModelTask = "generate"
) -> str:
    """`task` is that of the first model."""
    host = local_host(gateway)
    url = f"{gateway.scheme}://{f'[{host}]' if ':' in host else host}:{gateway.port}"
    route, fields = _EXAMPLES[task]
    body = {"model": models[0], **fields}
    curl = ["curl", f"{url}/v1/{route}", "-H", "Content-Type: application/json"]
    key = ' -H "Authorization: Bearer $API_KEY"' if gateway.has_keys else ""
    line = f"{shlex.join(curl)}{key} -d {shlex.quote(json.dumps(body))}"
    return f"\nServing {', '.join(models)} at {url}/v1\nThe console is at {url}/\nTry:\n\n{line}\n"


def gateway_service(values: Values) -> Service:
    settings = build_settings(GatewaySettings, values)

    def listens() -> bool:
        try:
            with socket.create_connection((local_host(settings), settings.port), timeout=1):
                return True
        except OSError:
            return False

    return service(ServiceRole.GATEWAY, settings, values, listens)


def worker_service(values: Values, *, alone: bool = True) -> Service:
    health_file: Path = values["health_file"]

    def remove_health_file() -> None:
        try:
            health_file.unlink(missing_ok=True)  # A killed worker leaves it behind.
        except OSError as error:
            raise SetupError(f"Cannot use {health_file} as a health file: {error}") from error

    settings = build_settings(WorkerSettings, values)
    model = None if alone else settings.model
    return service(
        ServiceRole.WORKER, settings, values, health_file.exists, remove_health_file, model
    )


def service(
    role: ServiceRole,
    settings: GatewaySettings | WorkerSettings,
    values: Values,
    is_ready: Callable[[], bool],
    before_spawn: Callable[[], None] = lambda: None,
    model: str | None = None,  # For one worker of several.
    process: GatewayProcess | None = None,  # For one of a gateway's several.
) -> Service:
    name = role.name.lower()
    # `values` has what a worker's variables said, unless something has overruled them.
    read = {flag.variable for flag in FLAGS if role is ServiceRole.WORKER}
    inherited = {key: text for key, text in os.environ.items() if key not in read}

    def spawn() -> ChildProcess:
        before_spawn()
        arguments, variables = command_line(type(settings), values)
        # -P keeps the working folder's modules from hiding installed ones.
        command = [sys.executable, "-P", "-m", "tailrace", name, *arguments]
        if process:
            variables |= process.variables
        descriptors = process.descriptors if process else ()
        return ChildProcess(command, env=inherited | variables, pass_fds=descriptors)

    def failure(status: int) -> Exception:
        if status > 0 and model is None:  # It has said why, on the standard error that we share.
            return click.exceptions.Exit(status)
        hint = "; the system may have run out of memory" if status == -signal.SIGKILL else ""
        which = f"{name} for {model}" if model else name
        return SetupError(f"The {which} {describe_exit(status)} before it was ready{hint}")

    return Service(role, spawn, is_ready, failure, settings.grace_period + EXIT_MARGIN, model)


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
