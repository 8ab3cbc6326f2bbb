"""The models' totals, of which each shard holds the part that arose there."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from tailrace.protocol.admin.client import AdminClient, ask_each

Fields = dict[str, int]


async def read_totals(admin: AdminClient, models: Sequence[str]) -> dict[str, Fields]:
    async with admin.client.pipeline(transaction=False) as pipeline:
        for model in models:
            pipeline.hgetall(admin.keys.totals(model))
        stored = await admin.reply(pipeline.execute())
    return {
        model: {name.decode(): int(value) for name, value in fields.items()}
        for model, fields in zip(models, stored, strict=True)
    }


def add_totals(parts: Iterable[Mapping[str, Fields]]) -> dict[str, Fields]:
    sums: dict[str, Counter[str]] = {}
    for part in parts:
        for model, fields in part.items():
            sums.setdefault(model, Counter()).update(fields)
    return {model: dict(fields) for model, fields in sums.items()}


async def align_expiry(admins: Sequence[AdminClient], model: str) -> None:
    """Let a model's totals last on every shard as long as on any.

    Or its part on a shard that it has not used for a day would expire, and the sum would fall.
    """
    left = await ask_each(admins, lambda x: x.reply(x.client.pttl(x.keys.totals(model))))
    if (longest := max(left.values())) > 0:
        await ask_each(
            list(left), lambda x: x.reply(x.client.pexpire(x.keys.totals(model), longest, gt=True))
        )
