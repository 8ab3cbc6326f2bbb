"""How far batches have come. `gateway/batches/lua/` and the runs write what is read here."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import msgspec

from tailrace.protocol.fleet.link import AdminClient, text
from tailrace.protocol.fleet.runs import RUN_FORMAT, RunReport
from tailrace.protocol.fleet.snapshot import Batch

ENDS = ("completed", "failed", "expired", "cancelled")

_MOST = 50  # Of each source.
_LONGEST_SILENCE = 30.0  # Seconds. A run reports once a second.
_SILENT = "It has stopped reporting: it was killed, suspended or cut off from Redis"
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


async def read_batches(link: AdminClient, owner: str | None) -> tuple[int, tuple[Batch, ...]]:
    """The inbox's length, and the batches."""
    owners = [] if owner is None else [owner]
    inbox, micros, runs, named, filed = await link.run("batches", _MOST, *owners)
    by_name = {row[0]: _of_inbox(*row) for row in named}
    for name, millis, stored in runs:
        with contextlib.suppress(msgspec.DecodeError):
            if (report := msgspec.json.decode(stored, type=RunReport)).format <= RUN_FORMAT:
                by_name[name] = _of_run(name, report, float(millis) / 1000, micros / 1e6)
    batches = [*by_name.values(), *(_of_file(*row) for row in filed)]
    return inbox, tuple(sorted(batches, key=lambda each: (each.status in ENDS, -each.created)))


def _of_run(name: bytes, report: RunReport, reported: float, now: float) -> Batch:
    is_lost = report.status == "in_progress" and now - reported > _LONGEST_SILENCE
    return Batch(
        id=text(name),
        source="inbox",
        status="failed" if is_lost else report.status,
        reason=_SILENT if is_lost else report.reason,
        model=None,
        created=reported - report.age,
        **msgspec.structs.asdict(report.progress),
    )


def _of_inbox(
    name: bytes, batch_id: bytes, added: bytes, left: bytes, failed: bytes | None
) -> Batch:
    return Batch(
        id=text(name),
        source="inbox",
        status="in_progress",
        model=None,
        total=int(added),
        may_grow=True,
        done=int(added) - int(left),
        failed=None if failed is None else int(failed),
        created=int(batch_id.split(b"-")[1]) / 1000,  # It is named after its first entry.
    )


def _of_file(batch_id: bytes, stored: list[bytes]) -> Batch:
    fields = dict(zip(map(text, stored[::2]), map(text, stored[1::2]), strict=True))
    failed = int(fields.get("errors_lines", 0))
    return Batch(
        id=text(batch_id),
        source="file",
        status=batch_status(fields),
        reason=msgspec.json.decode(fields["failure"])["message"] if "failure" in fields else None,
        model=fields.get("model") or None,
        total=int(fields.get("total", 0)),
        may_grow=fields["stage"] == "validate",
        done=int(fields.get("output_lines", 0)) + failed,
        failed=failed,
        created=float(fields["created_at"]),
    )
