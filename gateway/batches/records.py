"""The batches that were made of files, as OpenAI's API describes them."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator

from tailrace.gateway.batches.files import no_such_file, over_quota
from tailrace.gateway.batches.ledger import FORMAT, BatchStore, Fields, as_fields, new_id
from tailrace.gateway.bodies import Json, decode, dump, quote
from tailrace.protocol.errors import RequestError
from tailrace.protocol.fleet.batches import ENDS, batch_status
from tailrace.protocol.scripts import CANCELLED

_BATCH = "batch_"
_BATCH_ID = re.compile(rf"{_BATCH}[0-9a-f]{{32}}")
_TIMES = ("created_at", "in_progress_at", "expires_at", "cancelling_at", "finalizing_at")


class FileBatches:
    def __init__(self, ledger: BatchStore, quota: int) -> None:
        self._ledger = ledger
        self._quota = quota

    async def create(
        self, tenant: str, file_id: str, terms: Json, *, window: int, output_lifetime: int
    ) -> Json:
        """`terms` are the fields of the request that the batch repeats."""
        batch_id = new_id(_BATCH)
        arguments = (batch_id, tenant, FORMAT, self._quota, file_id, window, output_lifetime)
        outcome = await self._ledger.run("create", *arguments, dump(terms))
        if outcome == b"lost":
            raise no_such_file(file_id)
        if outcome == b"quota":
            raise over_quota(self._quota)
        return _describe_batch(batch_id, as_fields(outcome))

    async def describe(self, batch_id: str, tenant: str) -> Json:
        fields = (
            await self._ledger.record("batch", batch_id) if _BATCH_ID.fullmatch(batch_id) else {}
        )
        if fields.get("owner") != tenant:
            raise _not_found(batch_id)
        return _describe_batch(batch_id, fields)

    async def listing(self, tenant: str, after: str | None) -> AsyncIterator[Json]:
        records = self._ledger.listing("batch", f"batches:{tenant}", after, descending=True)
        async for batch_id, fields in records:
            yield _describe_batch(batch_id, fields)

    async def cancel(self, batch_id: str, tenant: str) -> Json:
        await self.describe(batch_id, tenant)
        if not (fields := as_fields(await self._ledger.run("cancel", batch_id, tenant, CANCELLED))):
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
