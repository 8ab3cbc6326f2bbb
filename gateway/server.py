"""The gateway as a process: listen, serve until a signal, then drain."""

from __future__ import annotations

import asyncio
import contextlib
import os
import resource
import signal
import warnings

import structlog
import uvloop
from aiohttp import web

from tailrace.gateway.app import RELAY, create_app
from tailrace.gateway.http.access import check_settings
from tailrace.gateway.http.connection import HttpRunner
from tailrace.gateway.http.processes import GatewayProcess, cannot_listen, gateway_processes
from tailrace.gateway.http.sharing import tune_interpreter
from tailrace.gateway.http.tls import tls_context
from tailrace.gateway.serving.relay import LAST_WRITE_TIMEOUT
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.queue.admission import AdmissionLimits
from tailrace.protocol.queue.producer import Producer

log = structlog.get_logger()

_BACKLOG = 4096  # With the default of 128, a burst of clients waits out TCP's retries.
_OPEN_FILES = 65_536


def run(settings: GatewaySettings, process: GatewayProcess | None = None) -> None:
    """Serve until SIGTERM or SIGINT. A second signal cuts the grace period short.

    `process` is its place in a gateway of several. Without one it binds the port itself.
    """
    check_settings(settings)
    _raise_file_limit()
    warnings.filterwarnings("ignore", module="aiohttp.multipart")  # They quote a client's headers.
    tune_interpreter()
    with contextlib.ExitStack() as stack:
        process = process or stack.enter_context(gateway_processes(settings))[0]
        uvloop.run(_serve(settings, process))


def _raise_file_limit() -> None:
    """Each stream holds a socket, and the usual soft limit is 1,024 or less."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


async def _serve(settings: GatewaySettings, process: GatewayProcess) -> None:
    async with create_producer(settings) as producer:
        runner = create_runner(settings, producer, process)
        stopping = asyncio.Event()

        def stop() -> None:
            if stopping.is_set() and settings.processes > 1:
                return  # systemd signals every process, and then so does their supervisor.
            grace_period = 0 if stopping.is_set() else settings.grace_period
            log.info("gateway draining", grace_period=grace_period)
            runner.app[RELAY].drain(grace_period)
            stopping.set()

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        await runner.setup()
        try:
            await _listen(runner, settings, process)
            await stopping.wait()
        finally:
            await runner.cleanup()


def create_producer(settings: GatewaySettings) -> Producer:
    return Producer(
        settings.redis_url,
        settings.cell,
        queue_timeout=settings.queue_timeout,
        expect_models=settings.expect_models,
        limits=AdmissionLimits(
            queue_jobs=settings.max_queued_jobs,
            queue_bytes=settings.max_queued_size,
            key_concurrency=settings.key_concurrency or 0,
            key_rate=settings.key_rate or 0,
        ),
        lease=settings.gateway_lease,
        retention=settings.job_retention,
    )


def create_runner(
    settings: GatewaySettings, producer: Producer, process: GatewayProcess | None = None
) -> web.AppRunner:
    timeout = settings.grace_period + 2 * LAST_WRITE_TIMEOUT
    return HttpRunner(create_app(settings, producer, process), shutdown_timeout=timeout)


async def _listen(
    runner: web.AppRunner, settings: GatewaySettings, process: GatewayProcess
) -> None:
    tls = tls_context(settings)
    try:
        for listener in process.sockets:
            listener.listen(_BACKLOG)  # Another program may have begun to since it was bound.
            await web.SockSite(runner, listener, ssl_context=tls, backlog=_BACKLOG).start()
    except OSError as error:
        raise cannot_listen(settings, error) from None
    process.table.set_pid(process.number, os.getpid())
    where = {"scheme": settings.scheme, "host": settings.host, "port": runner.addresses[0][1]}
    log.info("gateway listening", **where, pid=os.getpid())
