"""Find the deployment that a command is about, and run the command against its Redis."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import click
import redis

from tailrace.cli.common.options import build_settings, given, typed
from tailrace.cli.common.settings import FleetSettings
from tailrace.cli.serve.private_redis import running_redis
from tailrace.protocol.admin.client import AdminClient, ShardAway
from tailrace.protocol.errors import SetupError
from tailrace.protocol.queue.connection import address, is_outage
from tailrace.protocol.queue.shards import Shard, Shards

REDIS_ERRORS = (redis.RedisError, TimeoutError)


class Deployment:
    """Connections to the shards of a running deployment."""

    def __init__(self, url: str, cell: str, *, is_serve: bool) -> None:
        self.address = address(url)
        self.is_serve = is_serve  # It was found as the private Redis of a `tailrace serve`.
        self._shards = Shards(url, cell)
        self._admins: dict[Shard, AdminClient] = {}

    async def admins(self) -> list[AdminClient]:
        """One for each shard that there is now, the home shard first."""
        shards = await asyncio.to_thread(self._find_shards)
        for shard in set(shards) - self._admins.keys():
            self._admins[shard] = AdminClient(shard.connect_async(), shard)
        return [self._admins[shard] for shard in shards]

    async def aclose(self) -> None:
        for admin in self._admins.values():
            await admin.client.aclose()

    def _find_shards(self) -> tuple[Shard, ...]:
        try:
            return self._shards.refresh(extend=False)
        except redis.RedisError as error:
            if not (self._shards.is_cluster and is_outage(error)):
                raise
        # The list is in the home shard, which is away.
        return self._shards.all if self._admins else self._shards.presume()

    def explain(self, error: Exception) -> str:
        """One of `REDIS_ERRORS`, with its remedy."""
        where, cause = f"Redis at {self.address}", str(error).rstrip(".") or "no answer"
        if isinstance(error, redis.AuthenticationError):
            return f"{where} refused the user or password; check --redis-url"
        if isinstance(error, redis.OutOfMemoryError):
            return f"{where} is full, and takes no new job; raise its maxmemory, or wait"
        if isinstance(error, redis.ResponseError):
            return f"{where} refused ({cause}); use the --redis-url that the workers have"
        return f"Cannot reach {where} ({cause}); start it, or check --redis-url"


def run(where: Mapping[str, Any], command: Callable[..., Awaitable[None]], *arguments: Any) -> None:
    """Call `command(deployment, *arguments)`."""
    values = dict(given(where))
    if {"data_dir", "redis_url"} <= typed(values):
        raise click.UsageError("--data-dir and --redis-url each name a deployment; give only one")
    if "data_dir" in typed(values):  # It overrules a variable.
        values.pop("redis_url", None)
    settings = build_settings(FleetSettings, values)

    async def connect_and_run(url: str) -> None:
        deployment = Deployment(url, settings.cell, is_serve=not settings.redis_url)
        async with contextlib.aclosing(deployment):
            try:
                await command(deployment, *arguments)
            except REDIS_ERRORS as error:
                raise SetupError(deployment.explain(error)) from None
            except ShardAway as error:
                raise SetupError(f"{error}; try again once it does") from None

    with running_redis(settings, "--redis-url") as url:
        asyncio.run(connect_and_run(url))
