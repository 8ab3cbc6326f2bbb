"""The batch scripts, and the reads that need none."""

from __future__ import annotations

import functools
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from importlib import resources
from typing import Any

from tailrace.protocol import scripts
from tailrace.protocol.errors import RequestError
from tailrace.protocol.submitter import Producer

FORMAT = 1
"""The version of stored files, batches and lines. A new format of tickets needs a new one too."""

TASK_LEASE = 5.0
"""Seconds without progress after which a task is given out again."""

Argument = str | bytes | int
Fields = dict[str, str]

_PAGE = 100


@functools.cache
def _source(name: str) -> str:
    # A full Redis refuses new files and batches. All else must run, or it could never empty.
    shebang = "#!lua" if name in ("upload", "create") else "#!lua flags=allow-oom"
    folder = resources.files(__package__) / "lua"
    own = ((folder / f"{part}.lua").read_text() for part in ("batch", "lines", "files", name))
    return "\n".join([shebang, scripts.text("common"), scripts.text("enqueue"), *own])


def new_id(prefix: str) -> str:
    """Ids sort by age, so a page can follow one that has since been deleted."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"


def as_fields(stored: dict[bytes, bytes] | list[bytes]) -> Fields:
    """A record, as a command or a script returns it. Empty if there is none."""
    if isinstance(stored, list):
        stored = dict(zip(stored[::2], stored[1::2], strict=True))
    fields = {name.decode(): value.decode() for name, value in stored.items()}
    if int(fields.get("format", FORMAT)) > FORMAT:
        message = "A gateway of a newer version stored this; upgrade this one"
        raise RequestError(message, code="unknown_format", status=503)
    return fields


class BatchStore:
    """Its coroutines raise `RequestError` if Redis is away or full."""

    def __init__(self, producer: Producer) -> None:
        self.client = producer.client
        self.call = producer.call
        self.prefix = producer.keys.prefix
        self._script = functools.cache(lambda name: self.client.register_script(_source(name)))

    async def run(self, name: str, *arguments: Argument) -> Any:
        return await self.call(lambda: self._script(name)([self.prefix], arguments))

    async def record(self, kind: str, record_id: str) -> Fields:
        return (await self._records(kind, [record_id]))[0]

    async def listing(
        self, kind: str, index: str, after: str | None, *, descending: bool
    ) -> AsyncIterator[tuple[str, Fields]]:
        """The records of `kind` whose ids are in `index`, by age."""
        first, last = ("+", "-") if descending else ("-", "+")
        while True:
            start = first if after is None else f"({after}"
            command = ["ZRANGE", self.prefix + index, start, last, "BYLEX", *["REV"] * descending]
            page = functools.partial(self.client.execute_command, *command, "LIMIT", 0, _PAGE)
            ids = [found.decode() for found in await self.call(page)]
            for record_id, fields in zip(ids, await self._records(kind, ids), strict=True):
                if fields:
                    yield record_id, fields
            if len(ids) < _PAGE:
                return
            after = ids[-1]

    async def _records(self, kind: str, ids: Sequence[str]) -> list[Fields]:
        pipeline = self.client.pipeline(transaction=False)
        for record_id in ids:
            pipeline.hgetall(f"{self.prefix}{kind}:{record_id}")
        return [as_fields(stored) for stored in await self.call(pipeline.execute)]
