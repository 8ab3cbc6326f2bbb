"""Who used what: `GET /v1/usage` and `tailrace usage --json`."""

from __future__ import annotations

from msgspec import Struct

from tailrace.protocol.admin.client import AdminClient
from tailrace.protocol.metrics.usage import RETENTION, Usage, read_usage

FORMAT = 1


class UsageReport(Struct, frozen=True, kw_only=True):
    """A cell's usage in its last days, which begin at midnight UTC."""

    format: int = FORMAT
    cell: str
    days: int  # Today included.
    usage: tuple[Usage, ...]  # In order of day, key and model.


async def read_usage_report(admin: AdminClient, days: int) -> UsageReport:
    days = min(days, RETENTION)
    rows = await admin.reply(read_usage(admin.client, admin.keys.prefix, days))
    return UsageReport(cell=admin.keys.cell, days=days, usage=tuple(rows))
