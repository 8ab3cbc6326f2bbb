"""Find the deployment that a command is about, and run the command against its Redis."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import click
import redis

from tailrace.cli.common.options import build_settings, given, typed
from tailrace.cli.common.settings import FleetSettings
from tailrace.cli.serve.private_redis import running_redis
from tailrace.protocol.admin.client import AdminClient
from tailrace.protocol.errors import SetupError
from tailrace.protocol.queue.cell import Keys
from tailrace.protocol.queue.connection import address, connect_async

REDIS_ERRORS = (redis.RedisError, TimeoutError)


@dataclass(frozen=True)
class Deployment:
    """A connection to the Redis of a running deployment."""

    admin: AdminClient
    address: str
    is_serve: bool  # It was found as the private Redis of a `tailrace serve`.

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
        async with contextlib.aclosing(connect_async(url)) as client:
            admin = AdminClient(client, Keys(settings.cell))
            deployment = Deployment(admin, address(url), is_serve=not settings.redis_url)
            try:
                await command(deployment, *arguments)
            except REDIS_ERRORS as error:
                raise SetupError(deployment.explain(error)) from None

    with running_redis(settings, "--redis-url") as url:
        asyncio.run(connect_and_run(url))
