"""The checks of Redis, the data folder, the port and the machine. They leave nothing behind."""

from __future__ import annotations

import contextlib
import errno
import http.client
import importlib
import json
import os
import platform
import shutil
import ssl
import tempfile

import psutil

from tailrace.cli.common.exits import require_torch
from tailrace.cli.common.options import Values, build_settings
from tailrace.cli.common.settings import ServeSettings
from tailrace.cli.doctor.runner import Finding, Findings
from tailrace.cli.serve.command import check_port, local_host
from tailrace.cli.serve.private_redis import find_server, is_locked, unusable_folder
from tailrace.gateway.http.access import check_settings
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import SetupError
from tailrace.protocol.queue.connection import FULL_COVERAGE, Server, check_server
from tailrace.worker.settings import WorkerSettings

_NEARLY_FULL = 0.8
_LITTLE_DISK = 2**30
_LITTLE_MEMORY = 2 * 2**30


def redis(values: Values) -> Findings:
    url = build_settings(ServeSettings, values).redis_url
    if url is None:
        program, version = find_server()
        yield Finding("ok", f"{program} {version}, to run with an append-only file and no eviction")
        return
    servers = check_server(url)
    for server in servers:
        yield from _judge(server)
    nodes = [server for server in servers if server.info.get("cluster_enabled")]
    masters = [node for node in nodes if node.info["role"] == "master"]
    if alone := [master.address for master in masters if not master.info["connected_slaves"]]:
        message = f"No replica can take over from {', '.join(alone)}"
        yield Finding("warning", message, "give each master one, on another machine")
    if not all(FULL_COVERAGE in node.info for node in nodes):
        yield Finding(
            "skipped",
            f"This user may not read {FULL_COVERAGE}. Unless it is no, every shard stops while any "
            "master is lost and not yet replaced",
        )


def _judge(server: Server) -> Findings:
    where, info = server
    is_node = info.get("cluster_enabled")
    name = f"Redis at {where}" if is_node else "Redis"
    kind = f"Valkey {info['valkey_version']}" if "valkey_version" in info else None
    kind = kind or f"Redis {info.get('redis_version', 'of an unknown version')}"
    if is_node:
        where += ", a master," if info["role"] == "master" else ", a replica,"
    used, limit = info.get("used_memory", 0), info.get("maxmemory", 0)
    memory = f"{used / 2**20:,.0f} MiB" + (f" of {limit / 2**20:,.0f}" if limit else ", no limit")
    yield Finding("ok", f"{kind} at {where} evicts nothing, and uses {memory}")
    if limit and used > _NEARLY_FULL * limit:
        remedy = "raise its maxmemory, or delete files and batches"
        yield Finding(
            "warning", f"{name} is nearly full, and new requests are refused when it is", remedy
        )
    if info.get("role") == "slave" and not is_node:
        yield Finding("warning", "This Redis is a replica", "point --redis-url at its primary")
    if "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")):
        yield Finding(
            "warning",
            f"{name} could not write to its disk, and may refuse new requests",
            "make room in its folder, and read its log",
        )


def data(values: Values) -> Findings:
    settings = build_settings(ServeSettings, values)
    if settings.redis_url is not None:
        yield Finding("skipped", "No folder is needed with --redis-url")
        return
    folder = settings.data_dir.expanduser()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
        in_use = (folder / "lock").exists() and is_locked(folder)
    except OSError as error:
        raise unusable_folder(folder, error) from error
    free = shutil.disk_usage(nearest).free
    yield Finding("ok", f"{folder} can be written, and has {free / 2**30:.1f} GiB free")
    if in_use:
        remedy = "to start a second, give it another --data-dir"
        yield Finding("warning", "A `tailrace serve` is already running in it", remedy)
    if free < _LITTLE_DISK:
        remedy = "make room, or choose another --data-dir"
        yield Finding("warning", "Redis refuses new requests once its disk is full", remedy)


def port(values: Values) -> Findings:
    gateway = build_settings(GatewaySettings, values)
    place = f"{gateway.host}:{gateway.port}"
    check_settings(gateway)
    try:
        check_port(gateway)
    except SetupError as error:
        # Whoever checks a machine that is serving has not found a fault.
        if getattr(error.__cause__, "errno", None) != errno.EADDRINUSE or not _is_ours(gateway):
            raise
        remedy = "to start a second, give it another --port"
        yield Finding("warning", f"Tailrace is already serving at {place}", remedy)
    else:
        yield Finding("ok", f"{place} is free")


def _is_ours(gateway: GatewaySettings) -> bool:
    host, port = local_host(gateway), gateway.port
    connection = http.client.HTTPConnection(host, port, timeout=2)
    if gateway.ssl_certfile:
        # The certificate is for a public name, and nothing secret is sent.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(host, port, timeout=2, context=context)
    with contextlib.closing(connection):
        try:
            connection.request("GET", "/health")
            reply = connection.getresponse()
            healthy = json.loads(reply.read(100)) == {"status": "ok"}
        except (OSError, ValueError, http.client.HTTPException):
            return False
    return healthy and "X-Request-Id" in reply.headers


def worker_settings(values: Values) -> WorkerSettings:
    return build_settings(WorkerSettings, {"model": ServeSettings.model, **values})


def pytorch(values: Values) -> Findings:
    require_torch()
    import torch

    flavour = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield Finding("ok", f"PyTorch {torch.__version__} {flavour}, on {system}")
    for module in ("tailrace.gateway.server", "tailrace.worker.main"):
        try:
            importlib.import_module(module)
        except ImportError as error:
            remedy = "reinstall Tailrace; `pip check` lists what is missing"
            yield Finding("failure", f"A library does not load ({error})", remedy)


def resources(values: Values) -> Findings:
    import torch

    from tailrace.kernels.cpu.host import usable_cores
    from tailrace.worker.utils.devices import free_memory, gib

    cores, threads = usable_cores(), worker_settings(values).threads
    free, memory = free_memory(torch.device("cpu")), psutil.virtual_memory()
    yield Finding(
        "ok",
        f"Within any container's limits, it may use {cores} of the physical cores "
        f"({os.cpu_count()} logical in all) and {gib(free)} of memory ({gib(memory.total)} in all)",
    )
    if threads and threads > cores:
        yield Finding(
            "warning",
            f"With --threads {threads}, threads would wait for a core",
            f"leave --threads out, or lower it to {cores}",
        )
    if free < _LITTLE_MEMORY:
        remedy = "free some, or raise the container's limit"
        yield Finding("warning", "Only the smallest models fit in this memory", remedy)
