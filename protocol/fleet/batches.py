"""How far batches have come. `gateway/batches/lua/` writes what is read here."""

from __future__ import annotations

from collections.abc import Mapping

from tailrace.protocol.fleet.link import Link, text
from tailrace.protocol.fleet.snapshot import Batch

ENDS = ("completed", "failed", "expired", "cancelled")

_MOST = 50  # Of each source.
_STATUSES = {
    "validate": "validating",
    "feed": "in_progress",
    "run": "in_progress",
    "finalise": "finalizing",
}


def batch_status(fields: Mapping[str, str]) -> str:
    """Of a file's batch, in the words of the Batch API."""
    if fields["stage"] == "done":
        return "failed" if "failure" in fields else fields.get("halt", "completed")
    if fields.get("halt") == "cancelled":
        return "cancelling"
    return _STATUSES.get(fields["stage"], "in_progress")


async def read_batches(link: Link, owner: str | None) -> tuple[int, tuple[Batch, ...]]:
    """The inbox's length, and the batches."""
    inbox, named, filed = await link.run("batches", _MOST, *([] if owner is None else [owner]))
    batches = [_of_inbox(*row) for row in named] + [_of_file(*row) for row in filed]
    return inbox, tuple(sorted(batches, key=lambda each: (each.status in ENDS, -each.created)))


def _of_inbox(name: bytes, batch_id: bytes, added: bytes, left: bytes) -> Batch:
    return Batch(
        id=text(name),
        source="inbox",
        status="in_progress",
        model=None,
        total=int(added),
        done=int(added) - int(left),
        failed=None,
        created=int(batch_id.split(b"-")[1]) / 1000,  # It is named after its first entry.
    )


def _of_file(batch_id: bytes, stored: list[bytes]) -> Batch:
    fields = dict(zip(map(text, stored[::2]), map(text, stored[1::2]), strict=True))
    failed = int(fields.get("errors_lines", 0))
    return Batch(
        id=text(batch_id),
        source="file",
        status=batch_status(fields),
        model=fields.get("model") or None,
        total=int(fields.get("total", 0)),
        done=int(fields.get("output_lines", 0)) + failed,
        failed=failed,
        created=float(fields["created_at"]),
    )
