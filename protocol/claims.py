"""A worker's hold on a job, and the terms in which it asks for more."""

from __future__ import annotations

import hashlib
import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from tailrace.protocol.events import Accepted, Event, Terminal, Tokens
from tailrace.protocol.records import Record, pack, unpack
from tailrace.protocol.scripts import PROBATION
from tailrace.protocol.totals.account import JobUsage

PREFIX_BLOCK = 64
"""Tokens per hash of a prompt, for finding the worker that has its prefix."""

_ANSWER_ALLOWANCE = 64  # Tokens. More would idle the pool; less would preempt at once.


class Claim:
    """The right to write one job's log. It keeps all of it, in case Redis loses the end."""

    def __init__(
        self,
        job_id: str,
        token: str,
        log: bytes = b"",
        suspect: bool = False,
        image_data: bytes = b"",
        batch: str = "",
    ) -> None:
        self.job_id = job_id
        self.token = token
        self.image_data = image_data  # The job's pictures, for `open_album`.
        self.batch = batch  # The id of the batch that the job is a line of, if any.
        self.account = JobUsage()
        self.log = bytearray(log)
        self.committed = len(log)
        self.complete = False  # The terminal event has been added.
        self.lost = False  # Cancelled, or given to another worker.
        self._checksum = 0
        self._entries: list[tuple[int, str]] = []  # Where a record ends, and its account's entry.
        self._alone_until = len(log) + PROBATION if suspect else 0
        self._first_words = math.inf  # Where the first added record that shows something ends.

    @property
    def must_run_alone(self) -> bool:
        """Workers have died under this job, and it has yet to show that it was not the cause."""
        return self.committed < self._alone_until

    @property
    def is_awaited(self) -> bool:
        """The client lacks the first output under this claim, or the job has ended."""
        return self.complete or self.committed < self._first_words

    @property
    def log_fields(self) -> dict[str, str]:
        """What names the job in a diagnostic line."""
        return {"request_id": self.job_id} | ({"batch": self.batch} if self.batch else {})

    @property
    def uncounted(self) -> str:
        """What the records that Redis lacks will add to the totals."""
        return "".join([entry for _, entry in self._entries])

    def confirm(self, length: int) -> None:
        """Redis holds this much of the log."""
        self.committed = length
        self._entries = [each for each in self._entries if each[0] > length]

    def replay(self) -> list[Record]:
        """The records so far. Call it before adding to a log that has any."""
        records = unpack(bytes(self.log))
        self._checksum = records[-1].checksum if records else 0
        self.account = JobUsage()
        for record in records:
            self.account.enter(record.events)
        return records

    def add(self, events: Sequence[Event]) -> None:
        """Add one record, for the next commit."""
        record, self._checksum = pack(events, self._checksum)
        self.log += record
        self._entries.append((len(self.log), self.account.enter(events)))
        self.complete = isinstance(events[-1], Terminal)
        if len(self.log) < self._first_words and any(type(e) is not Tokens for e in events):
            self._first_words = len(self.log)


class Capacity(NamedTuple):
    """What a worker can take of one priority class. Work that it could preempt counts as free."""

    slots: int
    tokens: int
    overdue: float | None = None  # Seconds after which a waiting job is taken, fit or not.


class Demand(NamedTuple):
    slots: int
    tokens: int  # Of cache, to get started.
    length: int  # The most that one sequence can reach.

    @classmethod
    def of(cls, job: Accepted) -> Demand:
        lengths = [len(prompt) for prompt in job.prompts]
        answer = job.max_model_len if job.stopping.max_tokens is None else job.stopping.max_tokens
        slots = job.n * len(lengths)
        tokens = sum(lengths) + slots * min(answer, _ANSWER_ALLOWANCE)
        return cls(slots, tokens, min(max(lengths) + answer, job.max_model_len))


def prefix_hashes(job: Accepted) -> str:
    """Sixteen hex digits for each whole block of the first prompt, and all that precedes it."""
    prompt = array("I", job.prompts[0])
    running = hashlib.blake2b(f"{len(job.cache_salt)}:{job.cache_salt}".encode(), digest_size=8)
    pictures: dict[int, str] = {}
    for picture in job.pictures:
        if picture.prompt == 0:
            block = picture.start // PREFIX_BLOCK
            pictures[block] = pictures.get(block, "") + picture.hash
    hashes: list[str] = []
    for end in range(PREFIX_BLOCK, len(prompt) + 1, PREFIX_BLOCK):
        running.update(prompt[end - PREFIX_BLOCK : end])
        running.update(pictures.get(len(hashes), "").encode())
        hashes.append(running.hexdigest())
    return "".join(hashes)
