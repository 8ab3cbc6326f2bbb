"""Files, in Redis. Each API key sees only its own, and all share one quota."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import AsyncIterator

from tailrace.gateway.batches.ledger import FORMAT, Argument, BatchStore, Fields, as_fields, new_id
from tailrace.gateway.bodies import Json, quote
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import RequestError
from tailrace.protocol.scripts import milliseconds

FILE = "file-"
CHUNK = 2**16 - 256  # With its header, it still fits one of the allocator's sizes.
UPLOAD_TIMEOUT = 120.0  # Seconds after which an upload that has stopped growing is dropped.

_FILE_ID = re.compile(rf"{FILE}[0-9a-f]{{32}}")
_READ = 2**18  # Bytes that one read aims at.


class Upload:
    def __init__(self, ledger: BatchStore, settings: GatewaySettings, tenant: str) -> None:
        self.id = new_id(FILE)
        self._ledger = ledger
        self._settings = settings
        self._tenant = tenant
        self._stored = 0
        self._pending = bytearray()

    async def expect(self, size: int) -> None:
        """Refuse at once a file that is known to have at least this many bytes too many."""
        self._check(size)
        await self._store(b"", size)

    async def write(self, data: bytes) -> None:
        self._pending += data
        self._check(self._stored + len(self._pending))
        while len(self._pending) >= CHUNK:
            await self._store(bytes(self._pending[:CHUNK]), 0)
            del self._pending[:CHUNK]

    async def complete(self, name: str, purpose: str, lifetime: int) -> Json:
        stored = await self._store(bytes(self._pending), 0, name, purpose, lifetime)
        return _describe_file(self.id, stored)

    async def abandon(self) -> None:
        with contextlib.suppress(RequestError):  # Then it expires.
            await self._ledger.run("delete", self.id, self._tenant)

    def _check(self, size: int) -> None:
        if size > (limit := self._settings.max_file_size):
            message = f"The file is larger than the limit of {limit} bytes; split it up"
            raise RequestError(message, param="file", code="file_too_large", status=413)

    async def _store(self, chunk: bytes, expected: int, *listing: Argument) -> Fields:
        quota = self._settings.file_quota
        terms = (self.id, self._tenant, FORMAT, quota, milliseconds(UPLOAD_TIMEOUT))
        outcome = await self._ledger.run("upload", *terms, self._stored, expected, chunk, *listing)
        if outcome == b"quota":
            raise over_quota(quota)
        if outcome == b"lost":
            message = "The upload stalled, or Redis lost part of it; send it again"
            raise RequestError(message, code="upload_lost", status=503)
        self._stored += len(chunk)
        return as_fields(outcome) if listing else {}


class FileStore:
    def __init__(self, ledger: BatchStore, settings: GatewaySettings) -> None:
        self._ledger = ledger
        self._settings = settings

    def upload(self, tenant: str) -> Upload:
        return Upload(self._ledger, self._settings, tenant)

    async def describe(self, file_id: str, tenant: str) -> Json:
        fields = await self._ledger.record("file", file_id) if _FILE_ID.fullmatch(file_id) else {}
        if fields.get("owner") != tenant or not _is_listed(fields):
            raise no_such_file(file_id)
        return _describe_file(file_id, fields)

    async def listing(
        self, tenant: str, after: str | None, *, descending: bool
    ) -> AsyncIterator[Json]:
        records = self._ledger.listing("file", f"files:{tenant}", after, descending=descending)
        async for file_id, fields in records:
            if _is_listed(fields):
                yield _describe_file(file_id, fields)

    async def delete(self, file_id: str, tenant: str) -> None:
        await self.describe(file_id, tenant)
        if not await self._ledger.run("delete", file_id, tenant):
            raise no_such_file(file_id)

    async def content(self, file_id: str) -> AsyncIterator[bytes]:
        """An upload is stored in chunks, and a batch's output in lines without their ends."""
        ledger = self._ledger
        key, start, count = f"{ledger.prefix}content:{file_id}", b"-", 1

        async def read() -> list[tuple[bytes, dict[bytes, bytes]]]:
            return list(await ledger.client.xrange(key, start, count=count))

        while entries := await ledger.call(read):
            pieces = [entry.get(b"data") or entry[b"line"] + b"\n" for _, entry in entries]
            yield b"".join(pieces)
            start = b"(" + entries[-1][0]
            count = max(1, min(2 * count, _READ // max(map(len, pieces))))


def no_such_file(file_id: str) -> RequestError:
    message = f"The file {quote(file_id)} was not found: it has expired, or was deleted"
    return RequestError(message, code="not_found", status=404)


def over_quota(quota: int) -> RequestError:
    message = f"Files and running batches may take {quota} bytes in all; delete some files"
    return RequestError(message, code="file_quota_exceeded", status=413)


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
