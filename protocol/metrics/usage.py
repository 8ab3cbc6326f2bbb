"""Usage by key, model and day, which the queue's lua/base.lua adds to.

`usage:1:DAY` is a hash of integers for each day, counted from 1970 in UTC, and `usage:1:total` is
their running sum. The 1 is the version. A field is `COUNTER:MODEL:KEY`, with the model escaped.
"""

from __future__ import annotations

import collections
import datetime
import itertools
from collections.abc import Iterable, Mapping
from urllib.parse import unquote

import redis.asyncio
from msgspec import Struct, structs

RETENTION = 400
"""Days for which a day's usage is kept. base.lua has the same number."""

_EPOCH = datetime.date(1970, 1, 1)
_DAY = 86_400
_COUNTERS = "requests", "prompt_tokens", "cached_tokens", "completion_tokens"


class Usage(Struct, frozen=True, kw_only=True):
    """What one key used of one model. A request that was cut short counts the tokens it got."""

    day: datetime.date | None  # `None` in a running sum.
    key: str  # The tenant's name.
    model: str
    requests: int = 0  # Those that completed.
    prompt_tokens: int = 0
    cached_tokens: int = 0  # Part of `prompt_tokens`.
    completion_tokens: int = 0


async def read_usage(
    client: redis.asyncio.Redis, prefix: str, days: int = RETENTION
) -> list[Usage]:
    """The last `days` days, today included, in order of day, key and model."""
    today = (await client.time())[0] // _DAY
    numbers = range(today - min(days, RETENTION) + 1, today + 1)
    pipeline = client.pipeline(transaction=False)
    for number in numbers:
        pipeline.hgetall(f"{prefix}usage:1:{number}")
    return [
        row
        for number, fields in zip(numbers, await pipeline.execute(), strict=True)
        for row in _rows(_EPOCH + datetime.timedelta(number), fields)
    ]


async def read_total_usage(client: redis.asyncio.Redis, prefix: str) -> list[Usage]:
    """Sums that only grow, as Prometheus's counters must."""
    return _rows(None, await client.hgetall(f"{prefix}usage:1:total"))  # type: ignore[misc]


def add_usage(parts: Iterable[Iterable[Usage]]) -> list[Usage]:
    """The sum of the shards' rows, in order of day, key and model."""
    sums: dict[tuple[datetime.date | None, str, str], Usage] = {}
    for row in itertools.chain.from_iterable(parts):
        if earlier := sums.get(names := (row.day, row.key, row.model)):
            added = {name: getattr(earlier, name) + getattr(row, name) for name in _COUNTERS}
            sums[names] = structs.replace(row, **added)
        else:
            sums[names] = row
    return [sums[names] for names in sorted(sums)]


def _rows(day: datetime.date | None, fields: Mapping[bytes, bytes]) -> list[Usage]:
    counts: dict[tuple[str, str], dict[str, int]] = collections.defaultdict(dict)
    for field, amount in fields.items():
        counter, model, key = field.decode().split(":", 2)
        counts[key, unquote(model)][counter] = int(amount)
    return [
        Usage(day=day, key=key, model=model, **counts[key, model]) for key, model in sorted(counts)
    ]
