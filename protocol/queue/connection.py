"""Connections to Redis or Valkey, directly, through Sentinel or in a cluster."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator
from typing import Any, NamedTuple, cast
from urllib.parse import parse_qsl, unquote, urlsplit

import redis
import redis.asyncio
import structlog

from tailrace.protocol.errors import SetupError
from tailrace.protocol.queue import cluster
from tailrace.protocol.queue.cell import Keys
from tailrace.protocol.queue.cluster import Endpoint, SlotRange, Topology

TIMEOUT = 3.0
"""Seconds after which a silent Redis counts as away."""

FULL_COVERAGE = "cluster-require-full-coverage"
"""A setting that `check_server` adds to a node's INFO, if the user may read it."""

_STEPS = 16  # Of `patience`.
_STARTUP_WAIT = 5.0
_LOADING_WAIT = 600.0
_NODE_TIMEOUT = 1.0  # For the map of a cluster, which other nodes also have.
_SENTINEL_TIMEOUTS = {"socket_timeout": 0.5, "socket_connect_timeout": 0.5}  # There are others.
_WRITE_REFUSALS = {
    "MISCONF": "Redis cannot write to its disk, which may be full; make room, and read its log",
    "NOREPLICAS": "Redis has fewer replicas than its min-replicas-to-write; bring them back",
}
_INVALID_URL = (  # The library's message may quote the password.
    "--redis-url is not valid; write redis://HOST:PORT, rediss://HOST:PORT, unix://PATH "
    "or redis+sentinel://HOST:PORT,HOST:PORT/SERVICE"
)
_OUTAGES = {*_WRITE_REFUSALS, "BUSY", "CLUSTERDOWN", "MASTERDOWN", "UNBLOCKED"}

log = structlog.get_logger()


class Servers:
    """What a URL leads to. It makes clients that follow a slot, and itself connects to nothing.

    A `redis://` or `rediss://` URL may name one Redis, or nodes of a cluster with commas between.
    """

    def __init__(self, url: str) -> None:
        self._url, self.seeds = _split_seeds(url)
        self._topology = Topology(self.seeds, self.connect_node) if self.seeds else None

    @property
    def is_cluster(self) -> bool:
        return bool(self._topology and self._topology.is_cluster)

    def refresh(self) -> list[SlotRange]:
        """Who has which slots, or nothing for one Redis."""
        if not self._topology:
            return []
        self._topology.refresh().result()
        return self._topology.ranges

    def master(self, slot: int) -> str:
        if not self._topology:
            return address(self._url).partition("://")[2]
        return str(self._topology.masters[slot] or "")

    def connect(self, slot: int) -> redis.Redis:
        client = connect(self._url)
        return (
            cluster.SlotClient.from_pool(self._follow(client, slot)) if self._topology else client
        )

    def connect_async(self, slot: int, connect_timeout: float) -> redis.asyncio.Redis:
        client = _client(redis.asyncio, self._url, socket_connect_timeout=connect_timeout)
        if self._topology:
            client = cluster.AsyncSlotClient.from_pool(self._follow(client, slot))
        return _reporting_resets(client)

    def connect_node(self, node: Endpoint) -> redis.Redis:
        """For questions about the node itself."""
        timeout = _NODE_TIMEOUT if self.is_cluster else TIMEOUT
        client = _client(redis, self._url, socket_timeout=timeout, socket_connect_timeout=timeout)
        client.connection_pool.connection_kwargs |= node._asdict() | {"protocol": 2}
        return cast(redis.Redis, client)

    def _follow(self, client: Any, slot: int) -> Any:
        client.auto_close_connection_pool = False  # Another client takes the pool over.
        pool = client.connection_pool
        pool.connection_class = cluster.FOLLOWERS[pool.connection_class]
        pool.connection_kwargs |= {"topology": self._topology, "slot": slot}
        return pool


class Server(NamedTuple):
    """One Redis, or one node of a cluster."""

    address: str
    info: dict[str, Any]


def connect(url: str) -> redis.Redis:
    return cast(
        redis.Redis, _client(redis, url, socket_timeout=TIMEOUT, socket_connect_timeout=TIMEOUT)
    )


class _ReportsResets(redis.asyncio.connection.AbstractConnection):
    """uvloop raises `RuntimeError` for a write just after a reset, which the library lets pass."""

    async def send_packed_command(self, *arguments: Any, **options: Any) -> None:
        try:
            await super().send_packed_command(*arguments, **options)
        except RuntimeError as error:
            raise redis.ConnectionError("Connection reset by peer") from error


def _reporting_resets(client: redis.asyncio.Redis) -> redis.asyncio.Redis:
    pool = client.connection_pool
    pool.connection_class = type("Connection", (pool.connection_class, _ReportsResets), {})
    return client


@contextlib.asynccontextmanager
async def patience(seconds: float) -> AsyncIterator[None]:
    """A timeout that hardly counts the stalls of its own event loop, which are no fault of Redis.

    It passes in steps, and a stall of any length uses up one of them.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def step(left: int) -> None:
        nonlocal timer
        if left:
            timer = loop.call_later(seconds / _STEPS, step, left - 1)
        else:
            timeout.reschedule(loop.time())

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(seconds / _STEPS, step, _STEPS - 1)
        try:
            yield
        finally:
            timer.cancel()


def check_server(url: str) -> list[Server]:
    """Raise `SetupError` unless Redis answers and is fit to hold the queue.

    Returns the servers that gave their INFO. A cluster's replicas are checked too, since any may
    become a master, but a node that is away stops nobody from starting.
    """
    servers = Servers(url)
    try:
        found = _reach(servers, url)
    except redis.exceptions.NoPermissionError:
        log.warning(
            "this Redis user may not run INFO, so the server goes unchecked; grant it +info"
        )
        return []
    if not servers.is_cluster and found[0].info.get("cluster_enabled"):
        raise SetupError("This Redis is a node of a cluster; give its redis:// or rediss:// URL")
    if not servers.is_cluster and len(servers.seeds) > 1:
        raise SetupError(
            "--redis-url has several hosts, but they are no cluster; "
            "name one Redis, or use redis+sentinel://"
        )
    for where, info in found:
        name = f"Redis at {where}" if servers.is_cluster else "Redis"
        version = str(info.get("redis_version", "7"))
        if int(version.split(".")[0]) < 7:
            raise SetupError(f"Redis {version} is too old; Tailrace needs 7.0 or later")
        if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
            raise SetupError(
                f"The maxmemory-policy of {name} is {policy}, which would drop live streams; "
                "set it to noeviction"
            )
        if info.get("aof_enabled") == 0:
            log.warning(
                f"{name} has no append-only file, so its restart would end every open request; "
                "set appendonly to yes"
            )
    if any(server.info.get(FULL_COVERAGE) == "yes" for server in found):
        log.warning(
            f"with {FULL_COVERAGE}, every shard stops while any master is lost and not "
            "yet replaced; set it to no on every node"
        )
    return found


async def why_read_only(client: redis.asyncio.Redis) -> str | None:
    """Why Redis refuses writes, with the remedy, if it does. Running out of memory is no such case.

    Redis refuses a script that may write before it runs it, so an empty one is enough to ask.
    """
    try:
        await client.register_script("#!lua flags=allow-oom\nreturn")()
    except redis.ReadOnlyError:
        return "Redis is a read-only replica; point --redis-url at its primary"
    except redis.ResponseError as error:
        if cause := _WRITE_REFUSALS.get(str(error).partition(" ")[0]):
            return cause
        raise
    return None


def is_outage(error: Exception) -> bool:
    """Whether Redis is away or serves nobody for now. If not, the command itself has failed."""
    if isinstance(
        error, OSError | redis.ConnectionError | redis.TimeoutError | redis.ReadOnlyError
    ):
        return True
    if isinstance(error, redis.exceptions.NoScriptError):  # Its master changed since it was loaded.
        return True
    # A pipeline puts words of its own before the server's.
    return str(error).rpartition("caused error: ")[2].partition(" ")[0] in _OUTAGES


def forget_models(url: str, cell: str) -> None:
    """Withdraw every model's card. Workers that are still up announce theirs again."""
    with connect(url) as client:
        client.delete(Keys(cell).models)


def address(url: str) -> str:
    """The URL without its secrets."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"


def _reach(servers: Servers, url: str) -> list[Server]:
    started = time.monotonic()
    while True:
        try:
            return _survey(servers, url)
        except redis.AuthenticationError:
            raise SetupError(
                f"Redis at {address(url)} refused the user or password; check --redis-url"
            ) from None
        except redis.exceptions.NoPermissionError:
            raise
        except redis.RedisError as error:
            loading = isinstance(error, redis.BusyLoadingError)
            if time.monotonic() - started > (_LOADING_WAIT if loading else _STARTUP_WAIT):
                raise SetupError(
                    f"Cannot reach Redis at {address(url)} ({str(error).rstrip('.')}); "
                    "start it, or check --redis-url"
                ) from None
            time.sleep(0.2)


def _survey(servers: Servers, url: str) -> list[Server]:
    try:
        ranges = servers.refresh()
    except redis.exceptions.NoPermissionError:
        raise SetupError(
            "This Redis user may not read the cluster's map; grant it +cluster|slots +cluster|info"
        ) from None
    if not servers.is_cluster:
        with servers.connect(0) as client:
            client.ping()
            return [Server(address(url), cast(dict[str, Any], client.info()))]
    if not ranges:
        raise redis.ConnectionError("its cluster has not been created: no master has a slot")
    found, away = [], {}
    for node in sorted({node for x in ranges for node in (x.master, *x.replicas)}):
        try:
            with servers.connect_node(node) as client:
                info: Any = client.info()
                with contextlib.suppress(redis.ResponseError):  # CONFIG is often withheld.
                    info |= client.config_get(FULL_COVERAGE)
            found.append(Server(str(node), info))
        except (redis.ConnectionError, redis.TimeoutError) as error:
            away[node] = error
    if not found:
        node, cause = away.popitem()
        raise type(cause)(f"its cluster announces {node}: {cause}")
    for node, cause in away.items():
        log.warning(f"the cluster's node {node} is away; bring it back", cause=str(cause))
    return found


def _split_seeds(url: str) -> tuple[str, list[Endpoint]]:
    """The URL with only its first host, and all of its hosts. Sockets and Sentinels have none."""
    if not (parts := re.fullmatch(r"(rediss?://(?:[^/?#]*@)?)([^/?#]*)(.*)", url, re.S)):
        return url, []
    start, hosts, end = parts.groups()
    urls = [start + host + end for host in hosts.split(",")]
    try:
        found = [redis.connection.parse_url(each) for each in urls]  # type: ignore[no-untyped-call]
        seeds = [Endpoint(x.get("host", "localhost"), int(x.get("port", 6379))) for x in found]
    except ValueError:
        raise SetupError(_INVALID_URL) from None
    if len(found) > 1 and not all("host" in x for x in found):
        raise SetupError(_INVALID_URL)
    return urls[0], seeds


def _client(library: Any, url: str, **options: Any) -> Any:
    if url.startswith("rediss"):
        options["ssl_check_hostname"] = True  # The library leaves this off.
    try:
        if url.startswith(("redis+sentinel://", "rediss+sentinel://")):
            return _through_sentinel(library, url, options)
        client = library.Redis.from_url(url, **options)
        pool = client.connection_pool
        pool.connection_class(**pool.connection_kwargs)  # Or only the first call checks them.
        return client
    except TypeError:
        raise SetupError(
            "--redis-url has an option that its scheme does not take; check what follows the `?`"
        ) from None
    except ValueError:
        raise SetupError(_INVALID_URL) from None


def _through_sentinel(library: Any, url: str, options: dict[str, Any]) -> Any:
    """`redis[s]+sentinel://[USER:PASSWORD@]HOST:PORT,.../SERVICE[/DB][?OPTIONS]`."""
    scheme, _, rest = url.partition("://")
    location, _, path = rest.partition("/")
    credentials, _, hosts = location.rpartition("@")
    user, _, password = credentials.partition(":")
    path, _, query = path.partition("?")
    service, _, database = path.partition("/")
    sentinels = [urlsplit(f"//{host}") for host in hosts.split(",")]
    if not service or not all(sentinel.hostname for sentinel in sentinels):
        raise ValueError("no service or host")
    given = dict(parse_qsl(query))
    tls: dict[str, Any] = {name: value for name, value in given.items() if name.startswith("ssl_")}
    if scheme.startswith("rediss"):
        tls |= {"ssl": True, "ssl_check_hostname": given.get("ssl_check_hostname") != "false"}
    finder = library.sentinel.Sentinel(
        [(sentinel.hostname, sentinel.port or 26379) for sentinel in sentinels],
        sentinel_kwargs=_SENTINEL_TIMEOUTS
        | tls
        | {"username": given.get("sentinel_username"), "password": given.get("sentinel_password")},
    )
    return finder.master_for(
        unquote(service),
        db=int(database or 0),
        username=unquote(user) or None,
        password=unquote(password) or None,
        **options | tls,
    )
