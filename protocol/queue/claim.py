"""A worker's hold on one job, and its copy of that job's log."""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections.abc import Iterator, Sequence

from tailrace.protocol.events import Event, Tokens
from tailrace.protocol.metrics.recording import JobUsage
from tailrace.protocol.queue.cell import PROBATION
from tailrace.protocol.records import Record, iter_records, pack, record_ends
from tailrace.protocol.tracing.spans import ClaimTrace


class Claim:
    """A worker's right to write one job's log, with a copy in case Redis loses the log's end."""

    def __init__(
        self,
        job_id: str,
        token: str,
        log: bytes = b"",
        isolated: bool = False,
        image_data: bytes = b"",
        batch: str = "",
        trace: bytes = b"",
        owner: str = "",
    ) -> None:
        self.job_id = job_id
        self.token = token
        self.image_data = image_data  # The job's images, for `decode_image_data`.
        self.batch = batch  # The id of the batch that the job is a line of, if any.
        self.trace = ClaimTrace(trace)
        self.owner = owner  # Whose share of the worker the job uses.
        self.shard = ""  # The name of the one that has the job.
        self.largest_context = 0  # Among the workers that could have prepared the job.
        self.usage = JobUsage()
        self.log = bytearray(log)
        self.committed = len(log)
        self.complete = False  # The terminal event has been added.
        self.lost = False  # Cancelled, or given to another worker.
        self._checksum = 0
        self._entries: list[str] = []  # What each record counts.
        self._ends: list[int] = []  # And where it ends.
        self._alone_until = len(log) + PROBATION if isolated else 0
        self._first_output = sys.maxsize  # Where the first added record that shows anything ends.

    @property
    def must_run_alone(self) -> bool:
        """Workers have died under this job, and it has yet to show that it was not the cause."""
        return self.committed < self._alone_until

    @property
    def is_awaited(self) -> bool:
        """The client lacks the first output under this claim, or the job is done with here."""
        return self.complete or self.lost or self.committed < self._first_output

    @property
    def is_over(self) -> bool:
        """Redis holds the job's last record, or the job is no longer this worker's."""
        return self.lost or (self.complete and self.committed == len(self.log))

    @property
    def log_fields(self) -> dict[str, str]:
        """What names the job in a diagnostic line."""
        batch = {"batch": self.batch} if self.batch else {}
        return {"request_id": self.job_id, **batch, **self.trace.origin.log_fields}

    @property
    def uncounted(self) -> str:
        """What the records that Redis lacks will add to the totals."""
        return "".join(self._entries[bisect_right(self._ends, self.committed) :])

    def replay(self) -> None:
        """Read the records so far. Do this before adding to a log that has any."""
        for _ in self.replayed():
            pass

    def replayed(self) -> Iterator[Record]:
        """`replay`, a record at a time."""
        self.usage = JobUsage()
        self._ends, self._entries = list(record_ends(self.log)), []
        for record in iter_records(self.log):
            self._checksum = record.checksum
            self._entries.append(self.usage.add(record.events))
            self.trace.replayed_tokens = self.usage.generated_tokens
            yield record

    def add(self, events: Sequence[Event]) -> None:
        """Add one record, for the next commit."""
        record, self._checksum = pack(events, self._checksum)
        self.log += record
        self._entries.append(self.usage.add(events))
        self._ends.append(end := len(self.log))
        self.complete = self.usage.outcome != ""
        if end < self._first_output and any(type(e) is not Tokens for e in events):
            self._first_output = end
