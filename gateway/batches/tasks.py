"""The tasks in the life of a file's batch: validate, feed, finalise and expire."""

from __future__ import annotations

import contextlib
import time
from collections.abc import AsyncIterator

import structlog

from tailrace.gateway.batches.agenda import BatchTask
from tailrace.gateway.batches.files import CHUNK, FILE, FileStore
from tailrace.gateway.batches.ledger import TASK_LEASE, Argument, BatchStore, new_id
from tailrace.gateway.batches.lines import ParsedLine, broken, read_line
from tailrace.gateway.batches.pacing import paced
from tailrace.gateway.bodies import decode, dump
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.batchfile import BatchFileReader, InputLine
from tailrace.protocol.errors import RequestError
from tailrace.protocol.scripts import CANCELLED, milliseconds
from tailrace.protocol.submitter import REDIS_UNAVAILABLE

_LINES, _BYTES = 256, 2**20  # In one call to Redis, which serves nobody else meanwhile.
_PIECE = CHUNK // 4  # Bytes that are split into lines without a pause.

log = structlog.get_logger()


class _Superseded(Exception):
    """Another attempt has the task, or has done it."""


class _Attempt:
    def __init__(self, ledger: BatchStore, batch_id: str, stage: str, number: int) -> None:
        self._ledger = ledger
        self._terms = (batch_id, stage, number, milliseconds(TASK_LEASE))
        self._renew_at = 0.0

    async def step(self, name: str, *arguments: Argument) -> None:
        """One of the steps in lua/advance.lua."""
        if not await self._ledger.run("advance", *self._terms, name, *arguments):
            raise _Superseded
        self._renew_at = time.monotonic() + TASK_LEASE / 5

    async def add(self, first: int, arrivals: list[ParsedLine]) -> None:
        parts: list[Argument] = []
        for arrival in arrivals:
            parts += arrival
        await self.step("add", first, *parts)

    async def keep_alive(self) -> None:
        if time.monotonic() > self._renew_at:
            await self.step("renew")


class BatchTasks:
    def __init__(self, ledger: BatchStore, files: FileStore, settings: GatewaySettings) -> None:
        self._ledger = ledger
        self._files = files
        self._settings = settings
        self._record_lifetime = milliseconds(settings.file_expiry)
        self.tasks: dict[str, BatchTask] = {
            "validate": self.validate,
            "feed": self.feed,
            "finalise": self.finalise,
            "expire": self.expire,
        }

    async def validate(self, batch_id: str, number: int) -> None:
        """Only a fault of the whole file fails the batch, and it does so before any line runs."""
        attempt = _Attempt(self._ledger, batch_id, "validate", number)
        with contextlib.suppress(_Superseded):
            await attempt.keep_alive()
            batch = await self._ledger.record("batch", batch_id)
            try:
                total, model = await self._count(batch["file"], _endpoint(batch["terms"]), attempt)
            except RequestError as error:
                if (failure := error.event) == REDIS_UNAVAILABLE:
                    raise
                about = {"code": failure.code, "message": failure.message}
                reason = dump(about | {"param": "input_file_id", "line": None})
                await attempt.step("reject", reason, self._record_lifetime)
                log.info("batch failed", batch=batch_id, error=failure.code)
                return
            await attempt.step("accept", total, model)
            log.info("batch started", batch=batch_id, lines=total)
            await self.feed(batch_id, number)

    async def feed(self, batch_id: str, number: int) -> None:
        """Put the file's lines where the inbox's go, from the first that is not yet there."""
        attempt = _Attempt(self._ledger, batch_id, "feed", number)
        with contextlib.suppress(_Superseded):
            await attempt.keep_alive()
            batch = await self._ledger.record("batch", batch_id)
            added, endpoint = int(batch.get("added", 0)), _endpoint(batch["terms"])
            arrivals: list[ParsedLine] = []
            read = size = 0
            async for line in self._lines(batch["file"], attempt):
                if (read := read + 1) <= added:
                    continue
                arrivals.append(self._read(line, endpoint))
                size += len(line.data)
                if len(arrivals) == _LINES or size > _BYTES:
                    await attempt.add(added, arrivals)
                    added, arrivals, size = read, [], 0
            await attempt.add(added, arrivals)
            await attempt.step("run", read)

    async def finalise(self, batch_id: str, number: int) -> None:
        """The results are already in the form of files, so this only names them."""
        attempt = _Attempt(self._ledger, batch_id, "finalise", number)
        with contextlib.suppress(_Superseded):
            await attempt.step("finalise", new_id(FILE), new_id(FILE), self._record_lifetime)
            log.info("batch ended", batch=batch_id)

    async def expire(self, subject: str, number: int) -> None:
        await self._ledger.run("expire", subject, number, CANCELLED)

    async def _count(self, file_id: str, endpoint: str, attempt: _Attempt) -> tuple[int, str]:
        """Returns the number of lines, and the first model that one names."""
        total, model, limit = 0, "", self._settings.max_batch_lines
        async for line in self._lines(file_id, attempt):
            if (total := total + 1) > limit:
                message = f"The file has more than the limit of {limit} lines; split it up"
                raise RequestError(message, code="too_many_lines")
            model = model or self._read(line, endpoint).model
        if not total:
            raise RequestError("The file holds no request", code="empty_file")
        return total, model

    async def _lines(self, file_id: str, attempt: _Attempt) -> AsyncIterator[InputLine]:
        reader = BatchFileReader()
        async for data in self._files.content(file_id):
            await attempt.keep_alive()
            pieces = (data[start : start + _PIECE] for start in range(0, len(data), _PIECE))
            async for line in paced(line for piece in pieces for line in reader.feed(piece)):
                yield line
        async for line in paced(reader.close()):
            yield line

    def _read(self, line: InputLine, endpoint: str) -> ParsedLine:
        if line.error:
            return broken(line.data, line.number, "invalid_line", line.error)
        return read_line(line.data, self._settings.max_body_size, line.number, endpoint)


def _endpoint(terms: str) -> str:
    return str(decode(terms)["endpoint"])
