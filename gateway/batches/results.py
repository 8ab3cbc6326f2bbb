"""Lines of batch output, and the settlement that stores one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from tailrace.gateway.apis.table import APIS
from tailrace.gateway.batches.ledger import BatchStore
from tailrace.gateway.bodies import Json, dump
from tailrace.protocol import batchfile
from tailrace.protocol.events import Failed
from tailrace.protocol.json_text import escape_line_breaks

_HALTS = {
    b"cancelled": ("batch_cancelled", "The batch was cancelled before this request finished."),
    b"expired": ("batch_expired", "The batch expired before this request finished."),
}


class LineResult(NamedTuple):
    """One line's arguments to lua/settle.lua."""

    batch: bytes
    key: bytes
    job_id: bytes  # Empty if the line is waiting.
    side: Literal["output", "errors", "again"]
    result: bytes = b""
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0


async def settle(ledger: BatchStore, settlements: Sequence[LineResult], expiry_ms: int) -> None:
    if settlements:
        await ledger.run("settle", expiry_ms, *(part for one in settlements for part in one))


def answered(line_id: str, custom_id: str, request_id: str, status: int, body: Json) -> bytes:
    response = {"status_code": status, "request_id": request_id, "body": body}
    line = {"id": f"batch_req_{line_id}", "custom_id": custom_id, "response": response}
    return escape_line_breaks(dump(line | {"error": None}))


def refused(line_id: str, custom_id: str, request_id: str, path: str, failure: Failed) -> bytes:
    return answered(line_id, custom_id, request_id, failure.status, APIS[path].error(failure))


def never_ran(custom_id: str | None, code: str, message: str) -> bytes:
    return escape_line_breaks(batchfile.error_line(custom_id, code, message))


def halted(custom_id: str, halt: bytes) -> bytes:
    return never_ran(custom_id, *_HALTS[halt])
