"""Dead letters: listing them, and running one again."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from urllib.parse import unquote

import msgspec

from tailrace.protocol.admin.client import AdminClient
from tailrace.protocol.admin.snapshot import DeadLetter
from tailrace.protocol.events import Event, Failed, Terminal
from tailrace.protocol.jobs import FORMAT, Job, decode_job, encode_job, images_in, new_job_id
from tailrace.protocol.queue.cell import CANCELLED, SWEEP_ARGUMENTS, Scripts, escape, milliseconds
from tailrace.protocol.records import BrokenLog, unpack

NEWEST = 10
_PAGE = 100
_POLL = 0.1
_RESULT_LIFETIME = milliseconds(7 * 86_400)  # As long as any letter lasts.
_OVER = (b"ended", None)  # The states of a job that has ended, and of one that Redis has lost.
_GONE = "it has just been deleted, or has expired"
_LOST = Failed(503, "job_lost", "Redis has lost the retry, or a part of its log.")


class UnusableDeadLetter(Exception):
    """The reason why a dead letter cannot be read or run, as the end of a sentence."""


@dataclass(frozen=True)
class DeadLetterEntry:
    """A dead letter, with its place in the stream."""

    admin: AdminClient  # Of the shard where it died, which also runs its retry.
    entry: str  # In the stream. An idempotency key can give two letters one request id.
    summary: DeadLetter


class DeadLetters:
    """One shard's jobs that kept killing workers, which an operator can list, retry and delete."""

    def __init__(self, admin: AdminClient) -> None:
        self._admin = admin
        self._queue_scripts = Scripts(admin.client, admin.keys)

    async def newest(self) -> tuple[int, list[DeadLetterEntry]]:
        """How many letters there are, and a few of them, newest first."""
        known, kept = self._admin.newest_letters
        total, stamp, rows = await self._admin.run("letters", "+", NEWEST, known)
        rows = kept if stamp == known else rows
        self._admin.newest_letters = stamp, rows
        return total, [_letter(self._admin, *row) for row in rows]

    async def every(self) -> list[DeadLetterEntry]:
        """Oldest first."""
        letters: list[DeadLetterEntry] = []
        before = "+"
        while rows := (await self._admin.run("letters", before, _PAGE))[2]:
            letters += (_letter(self._admin, *row) for row in rows)
            before = f"({letters[-1].entry}"
        return letters[::-1]

    async def job(self, letter: DeadLetterEntry) -> Job:
        return (await self._open(letter))[1]

    async def start_retry(self, letter: DeadLetterEntry, queue_timeout: float) -> str:
        """Queue the letter's job, or find the retry that nobody has settled. Returns its id.

        The retry is tied to no process, so it goes on whatever becomes of this one.
        """
        admin = self._admin
        version, job = await self._open(letter)
        image_data = admin.keys.dead_images(letter.entry)
        if images_in(job.task) and not await admin.reply(admin.client.exists(image_data)):
            raise UnusableDeadLetter(
                "its images have expired, or an older version of Tailrace did not store them; "
                "its client must send it again"
            )
        job = msgspec.structs.replace(job, id=new_job_id())
        stored = job.id, escape(letter.summary.model), version, encode_job(job)
        terms = milliseconds(queue_timeout), _RESULT_LIFETIME
        if (retry := await admin.run("retry", letter.entry, *stored, *terms)) is None:
            raise UnusableDeadLetter(_GONE)
        return str(retry.decode())

    async def outcome(self, retry: str) -> list[Event]:
        """Wait for a retry's end, and give all its events."""
        admin, keys = self._admin, self._admin.keys
        while await admin.reply(admin.client.hget(keys.job(retry), "state")) not in _OVER:
            # The retry may have killed the last process that would notice.
            await admin.reply(self._queue_scripts.run("sweep", *SWEEP_ARGUMENTS))
            await asyncio.sleep(_POLL)
        try:
            records = unpack(await admin.reply(admin.client.get(keys.log(retry))) or b"")
        except BrokenLog:
            return [_LOST]
        events = [event for record in records for event in record.events]
        return events if events and isinstance(events[-1], Terminal) else [_LOST]

    async def keep(self, letter: DeadLetterEntry, retry: str) -> None:
        """Forget a retry that has failed, so that the next one starts afresh."""
        await self._admin.run("settle", letter.entry, retry, 0, CANCELLED)

    async def delete(self, letter: DeadLetterEntry) -> None:
        """With its images, and any retry of it."""
        await self._admin.run("settle", letter.entry, "", 1, CANCELLED)

    async def _open(self, letter: DeadLetterEntry) -> tuple[int, Job]:
        admin = self._admin
        stream, entry = admin.keys.dead_letters, letter.entry
        if not (found := await admin.reply(admin.client.xrange(stream, entry, entry))):
            raise UnusableDeadLetter(_GONE)
        fields = found[0][1]
        if (version := int(fields[b"format"])) > FORMAT:
            raise UnusableDeadLetter("a newer version of Tailrace stored it; upgrade this one")
        try:
            return version, decode_job(fields[b"job"])
        except msgspec.DecodeError as error:
            raise UnusableDeadLetter(f"its job is damaged ({error}); delete it") from None


def _letter(
    admin: AdminClient, entry: bytes, job_id: bytes, queue: bytes, state: bytes, deaths: bytes
) -> DeadLetterEntry:
    cause = "workers kept dying with it"  # The stored format does not require the details.
    if state:
        cause = f"{int(deaths)} workers died while {state.decode()} it"
    time = int(entry.split(b"-")[0]) / 1000
    summary = DeadLetter(id=job_id.decode(), model=unquote(queue), time=time, cause=cause)
    return DeadLetterEntry(admin, entry.decode(), summary)
