"""Who used what: `GET /v1/usage` and `tailrace usage --json`."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from tailrace.protocol.admin.client import AdminClient, ask_all
from tailrace.protocol.metrics.usage import RETENTION, Usage, add_usage, read_usage

FORMAT = 1


class UsageReport(Struct, frozen=True, kw_only=True):
    """A cell's usage in its last days, which begin at midnight UTC."""

    format: int = FORMAT
    cell: str
    days: int  # Today included.
    usage: tuple[Usage, ...]  # In order of day, key and model.


async def read_usage_report(admins: Sequence[AdminClient], days: int) -> UsageReport:
    """Raises `ShardAway`, since somebody may bill from it."""
    days = min(days, RETENTION)
    parts = await ask_all(admins, lambda x: x.reply(read_usage(x.client, x.keys.prefix, days)))
    return UsageReport(cell=admins[0].keys.cell, days=days, usage=tuple(add_usage(parts)))
