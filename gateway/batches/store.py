"""Files and batches in Redis. Each API key sees only its own, and all share one quota."""

from __future__ import annotations

import contextlib
import functools
import re
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from tailrace.gateway.http.bodies import Json, decode, dump, quote
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.admin.reader import ENDS, batch_status
from tailrace.protocol.errors import RequestError
from tailrace.protocol.queue.admission import REFUSALS, refusal
from tailrace.protocol.queue.cell import CANCELLED, Scripts, milliseconds
from tailrace.protocol.queue.producer import REDIS_UNAVAILABLE, Producer
from tailrace.protocol.queue.replicas import Replicas
from tailrace.protocol.tenants import Tenant

FORMAT = 1
"""The version of stored files, batches and lines. A new version of specs needs a new one too."""

TASK_LEASE = 5.0
"""Seconds without progress after which a task is given out again."""

Argument = str | bytes | int
Fields = dict[str, str]

_PAGE = 100

FILE = "file-"
CHUNK = 2**16 - 256  # With its header, it still fits one of the allocator's sizes.
UPLOAD_TIMEOUT = 120.0  # Seconds after which an upload that has stopped growing is dropped.
_FILE_ID = re.compile(rf"{FILE}[0-9a-f]{{32}}")
_READ = 2**18  # Bytes that one read aims at.
_BATCH = "batch_"
_BATCH_ID = re.compile(rf"{_BATCH}[0-9a-f]{{32}}")
_TIMES = ("created_at", "in_progress_at", "expires_at", "cancelling_at", "finalizing_at")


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
    """The batch scripts, and the reads that need none.

    Its coroutines raise `RequestError` if Redis is away or full.
    """

    def __init__(self, producer: Producer) -> None:
        self.client = producer.client
        self.call = producer.call
        self.prefix = producer.keys.prefix
        self._replicas = Replicas(self.client, producer.keys)
        libraries = "batch", "lines", "files"
        self._scripts = Scripts(self.client, producer.keys, __package__, libraries)

    async def run(self, name: str, *arguments: Argument) -> Any:
        return await self.call(lambda: self._scripts.run(name, *arguments))

    async def read_log(self, job_id: str) -> bytes:
        """An ended job's log, a piece at a time. Empty if another gateway has removed it."""
        key, pieces = f"{self.prefix}log:{job_id}", []
        length = await self.call(lambda: self.client.strlen(key))
        for start in range(0, length, _READ):
            read = functools.partial(self.client.getrange, key, start, start + _READ - 1)
            pieces.append(await self.call(read))
        return b"".join(pieces) if sum(map(len, pieces)) == length else b""

    async def record(self, kind: str, record_id: str) -> Fields:
        return (await self._records(kind, [record_id]))[0]

    async def lasting_record(self, kind: str, record_id: str) -> Fields:
        """A record as Redis's replicas have it too, so that a client can rely on it."""
        key = f"{self.prefix}{kind}:{record_id}"
        return as_fields(await self._replicas.confirm(self.call, "HGETALL", key))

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


class Upload:
    """A file that is being written to Redis, a chunk at a time."""

    def __init__(self, store: BatchStore, settings: GatewaySettings, tenant: Tenant) -> None:
        self.id = new_id(FILE)
        self._store = store
        self._settings = settings
        self._tenant = tenant
        self._stored = 0
        self._pending = bytearray()

    async def expect(self, size: int) -> None:
        """Refuse the file before it arrives if `size` bytes exceed the limit or the quota."""
        self._check(size)
        await self._append(b"", size)

    async def write(self, data: bytes) -> None:
        self._pending += data
        self._check(self._stored + len(self._pending))
        while len(self._pending) >= CHUNK:
            await self._append(bytes(self._pending[:CHUNK]), 0)
            del self._pending[:CHUNK]

    async def complete(self, name: str, purpose: str, lifetime: int) -> Json:
        stored = await self._append(bytes(self._pending), 0, name, purpose, lifetime)
        if await self._store.lasting_record("file", self.id) != stored:
            raise _lost_upload()
        return _describe_file(self.id, stored)

    async def abandon(self) -> None:
        with contextlib.suppress(RequestError):  # Then it expires.
            await self._store.run("delete", self.id, self._tenant.owner)

    def _check(self, size: int) -> None:
        if size > (limit := self._settings.max_file_size):
            message = f"The file is larger than the limit of {limit} bytes; split it up"
            raise RequestError(message, param="file", code="file_too_large", status=413)

    async def _append(self, chunk: bytes, expected: int, *listing: Argument) -> Fields:
        quota = self._settings.file_quota
        terms = (self.id, *account(self._tenant), FORMAT, quota, milliseconds(UPLOAD_TIMEOUT))
        outcome = await self._store.run("upload", *terms, self._stored, expected, chunk, *listing)
        if outcome == b"lost":
            raise _lost_upload()
        if isinstance(outcome, bytes) and outcome != b"added":
            raise no_room(outcome, quota)
        self._stored += len(chunk)
        return as_fields(outcome) if listing else {}


class FileStore:
    """Uploaded files and batches' outputs, as OpenAI's API describes them."""

    def __init__(self, store: BatchStore) -> None:
        self._store = store

    async def describe(self, file_id: str, tenant: str) -> Json:
        fields = await self._store.record("file", file_id) if _FILE_ID.fullmatch(file_id) else {}
        if fields.get("owner") != tenant or not _is_listed(fields):
            raise no_such_file(file_id)
        return _describe_file(file_id, fields)

    async def listing(
        self, tenant: str, after: str | None, *, descending: bool
    ) -> AsyncIterator[Json]:
        records = self._store.listing("file", f"files:{tenant}", after, descending=descending)
        async for file_id, fields in records:
            if _is_listed(fields):
                yield _describe_file(file_id, fields)

    async def delete(self, file_id: str, tenant: str) -> None:
        await self.describe(file_id, tenant)
        if not await self._store.run("delete", file_id, tenant):
            raise no_such_file(file_id)

    async def content(self, file_id: str) -> AsyncIterator[bytes]:
        """An upload is stored in chunks, and a batch's output in lines without their ends."""
        store = self._store
        key, start, count = f"{store.prefix}content:{file_id}", b"-", 1

        async def read() -> list[tuple[bytes, dict[bytes, bytes]]]:
            return list(await store.client.xrange(key, start, count=count))

        while entries := await store.call(read):
            pieces = [entry.get(b"data") or entry[b"line"] + b"\n" for _, entry in entries]
            yield b"".join(pieces)
            start = b"(" + entries[-1][0]
            count = max(1, min(2 * count, _READ // max(map(len, pieces))))


def no_such_file(file_id: str) -> RequestError:
    message = f"The file {quote(file_id)} was not found: it has expired, or was deleted"
    return RequestError(message, code="not_found", status=404)


def _lost_upload() -> RequestError:
    message = "The upload stalled, or Redis lost part of it; send it again"
    return RequestError(message, code="upload_lost", status=503)


def no_room(shortage: bytes, quota: int) -> RequestError:
    """The error for what `refusal` in lua/files.lua returns."""
    if shortage == b"quota":
        message = f"Files and running batches may take {quota} bytes in all; delete some files"
        return RequestError(message, code="file_quota_exceeded", status=413)
    if shortage == b"storage":
        return RequestError(REFUSALS["storage"], code="storage", status=413)
    return refusal(shortage.decode())


def account(tenant: Tenant) -> tuple[str, str, int]:
    """The arguments of `accounts.open` in the scripts."""
    return tenant.owner, tenant.name, tenant.limits.storage


def _is_listed(fields: Fields) -> bool:
    return "deleted" not in fields and int(fields.get("expires_at", 0)) > time.time()


def _describe_file(file_id: str, fields: Fields) -> Json:
    return {
        "id": file_id,
        "object": "file",
        "bytes": int(fields["bytes"]),
        "created_at": int(fields["created_at"]),
        "expires_at": int(fields["expires_at"]),
        "filename": fields["name"],
        "purpose": fields["purpose"],
        "status": "processed",
        "status_details": None,
    }


class FileBatches:
    """The batches that were made of files, as OpenAI's API describes them."""

    def __init__(self, store: BatchStore, quota: int) -> None:
        self._store = store
        self._quota = quota

    async def create(
        self, tenant: Tenant, file_id: str, terms: Json, *, window: int, output_lifetime: int
    ) -> Json:
        """`terms` are the fields of the request that the batch repeats."""
        batch_id = new_id(_BATCH)
        arguments = (*account(tenant), FORMAT, self._quota, file_id, window, output_lifetime)
        outcome = await self._store.run("create", batch_id, *arguments, dump(terms))
        if outcome == b"lost":
            raise no_such_file(file_id)
        if isinstance(outcome, bytes):
            raise no_room(outcome, self._quota)
        if not await self._store.lasting_record("batch", batch_id):
            raise RequestError.from_event(REDIS_UNAVAILABLE)
        return _describe_batch(batch_id, as_fields(outcome))

    async def describe(self, batch_id: str, tenant: str) -> Json:
        fields = (
            await self._store.record("batch", batch_id) if _BATCH_ID.fullmatch(batch_id) else {}
        )
        if "ended_at" in fields:  # Its client is about to ask for the files that it names.
            fields = await self._store.lasting_record("batch", batch_id)
        if fields.get("owner") != tenant:
            raise _not_found(batch_id)
        return _describe_batch(batch_id, fields)

    async def listing(self, tenant: str, after: str | None) -> AsyncIterator[Json]:
        records = self._store.listing("batch", f"batches:{tenant}", after, descending=True)
        async for batch_id, fields in records:
            yield _describe_batch(batch_id, fields)

    async def cancel(self, batch_id: str, tenant: str) -> Json:
        await self.describe(batch_id, tenant)
        if not (fields := as_fields(await self._store.run("cancel", batch_id, tenant, CANCELLED))):
            raise _not_found(batch_id)
        if fields.get("halt") != "cancelled":
            message = "The batch has ended, so it cannot be cancelled"
            raise RequestError(message, code="batch_not_cancellable")
        return _describe_batch(batch_id, fields)


def _not_found(batch_id: str) -> RequestError:
    return RequestError(f"The batch {quote(batch_id)} was not found", code="not_found", status=404)


def _describe_batch(batch_id: str, fields: Fields) -> Json:
    def count(name: str) -> int:
        return int(fields.get(name, 0))

    status, failure = batch_status(fields), fields.get("failure")
    return {
        "id": batch_id,
        "object": "batch",
        "status": status,
        **decode(fields["terms"]),
        "model": fields.get("model") or None,
        "input_file_id": fields["file"],
        "output_file_id": fields.get("output_file"),
        "error_file_id": fields.get("errors_file"),
        "errors": {"object": "list", "data": [decode(failure)]} if failure else None,
        **{name: count(name) or None for name in _TIMES},
        **{f"{end}_at": count("ended_at") if status == end else None for end in ENDS},
        "request_counts": {
            "total": count("total"),
            "completed": count("output_lines"),
            "failed": count("errors_lines"),
        },
        "usage": {
            "input_tokens": count("input_tokens"),
            "input_tokens_details": {"cached_tokens": count("cached_tokens")},
            "output_tokens": count("output_tokens"),
            "output_tokens_details": {"reasoning_tokens": count("reasoning_tokens")},
            "total_tokens": count("input_tokens") + count("output_tokens"),
        },
    }
