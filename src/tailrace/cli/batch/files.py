"""The files of a run. What it has written is also its record of what is done."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import msgspec

from tailrace.client.inbox import BatchResult, decode_result
from tailrace.protocol.batchfile import BatchFileReader, InputLine, custom_id, error_line
from tailrace.protocol.errors import RequestError, SetupError
from tailrace.protocol.json_text import escape_line_breaks

_CHUNK = 2**18
_ID_PREFIX = "batch_req_"
_LINE_START = b'{"id":"%s' % _ID_PREFIX.encode()


class InputFile:
    """The file of requests, which is read once to index it and once to send what is missing."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path = path
        self.digest = ""  # Known once the file was read to its end.
        self._file = file
        self._first_seen = self._size_and_time()

    def lines(self) -> Iterator[InputLine]:
        reader, digest = BatchFileReader(), hashlib.sha256()
        self._file.seek(0)
        try:
            while True:
                chunk = self._file.read(_CHUNK)
                if self._size_and_time() != self._first_seen:
                    raise SetupError(f"{self.path} changed while it was read; run this again")
                if not chunk:
                    break
                digest.update(chunk)
                yield from reader.feed(chunk)
            yield from reader.close()
        except RequestError as error:
            raise SetupError(f"Cannot run {self.path}. {error}") from None
        self.digest = digest.hexdigest()

    def _size_and_time(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def open_input(path: Path) -> Iterator[InputFile]:
    with path.open("rb") as file:
        if file.seekable():
            yield InputFile(path, file)
            return
        with tempfile.TemporaryFile() as copy:  # A pipe can be read only once.
            shutil.copyfileobj(file, copy)
            copy.flush()
            yield InputFile(path, copy)


class IndexedRequest(NamedTuple):
    """What the index knows of one request."""

    place: int  # Among the file's lines. Their numbers repeat in an array on one line.
    number: int
    result_id: str  # A hash of the request, which ties a result to it.
    is_done: bool


class RequestIndex:
    """The input's requests by id. It is on disk, so that memory does not grow with the file."""

    def __init__(self) -> None:
        self._table = sqlite3.connect("")  # A temporary file that no crash leaves behind.
        self._table.execute(
            "CREATE TABLE requests (place INTEGER PRIMARY KEY, number, result_id, is_done,"
            " custom_id TEXT UNIQUE)"
        )

    def close(self) -> None:
        self._table.close()

    def add(self, custom_id: str, place: int, line: InputLine) -> None:
        digest = hashlib.sha256(msgspec.json.format(line.data, indent=-1)).hexdigest()
        row = (place, line.number, _ID_PREFIX + digest[:32], custom_id)
        self._table.execute("INSERT INTO requests VALUES (?, ?, ?, 0, ?)", row)

    def find(self, custom_id: str | None) -> IndexedRequest | None:
        query = "SELECT place, number, result_id, is_done FROM requests WHERE custom_id = ?"
        row = self._table.execute(query, (custom_id,)).fetchone()
        return IndexedRequest(*row) if row else None

    def finish(self, request: IndexedRequest) -> None:
        self._table.execute("UPDATE requests SET is_done = 1 WHERE place = ?", (request.place,))

    def is_missing(self, place: int) -> bool:
        query = "SELECT 1 FROM requests WHERE place = ? AND NOT is_done"
        return self._table.execute(query, (place,)).fetchone() is not None


class UnfinishedRun(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The content of a `.unfinished` file, which an interrupted run leaves for the next."""

    version: int
    batch: str
    source: str  # The input's digest.


class OutputFiles(contextlib.ExitStack):
    """The answers, the errors and the `.unfinished` file. None changes until all are checked."""

    def __init__(self, source: InputFile, output: Path) -> None:
        super().__init__()
        if output.is_dir():
            raise SetupError(f"{output} is a folder; give -o the name of a file")
        self.source = source
        self.output = output
        self.errors = output.with_name(f"{output.stem}.errors{output.suffix}")
        self.total = self.succeeded = self.failed = 0
        self.earlier: UnfinishedRun | None = None
        self.resumes = False  # The earlier run had the same input, and its output is still there.
        self._marker = output.with_name(f"{output.name}.unfinished")
        for path in filter(Path.exists, (output, self.errors, self._marker)):
            if path.samefile(source.path):
                cause = f"{path} is the input, and would be overwritten"
                raise SetupError(f"{cause}; choose another -o")
            if not path.is_file():
                raise SetupError(f"{path} is not a regular file; choose another -o")

    @property
    def done(self) -> int:
        return self.succeeded + self.failed

    @property
    def missing(self) -> int:
        return self.total - self.done

    def load(self) -> None:
        """Index the input, and find out what earlier runs have done."""
        self._index = self.enter_context(contextlib.closing(RequestIndex()))
        with tempfile.TemporaryFile() as failures:
            for place, line in enumerate(self.source.lines()):
                self.total += 1
                if error := self._admit(place, line):
                    self._write_failure(failures, error)
            had_output = self.output.exists()
            self._output = self.enter_context(self.output.open("a+b"))
            self._lock()
            self.earlier = self._read_marker()
            if self.earlier and had_output:
                self.resumes = self.earlier.source == self.source.digest
            end = self._load_answers()
            self._load_failures(failures)
            self._output.truncate(end)
            self._errors = self.enter_context(self.errors.open("wb"))
            failures.seek(0)
            shutil.copyfileobj(failures, self._errors)
            self._errors.flush()

    def missing_lines(self) -> Iterator[bytes | None]:
        """`None` stands for a line that is done, so that the caller can yield to other tasks."""
        for place, line in enumerate(self.source.lines()):
            yield line.data if self._index.is_missing(place) else None

    def begin(self, batch: str) -> None:
        self._marker.write_bytes(msgspec.json.encode(UnfinishedRun(1, batch, self.source.digest)))

    def record(self, results: list[BatchResult]) -> None:
        for result in results:
            request = self._index.find(result.custom_id)
            if request is None or request.is_done:
                continue
            self._index.finish(request)
            error = result.error
            if error:
                error = error | {"message": f"Line {request.number}: {error.get('message')}"}
            line = BatchResult(request.result_id, result.custom_id, result.response, error)
            if result.ok:
                self._output.write(_as_line(msgspec.json.encode(line)))
                self.succeeded += 1
            else:
                self._write_failure(self._errors, msgspec.json.encode(line))
        self._output.flush()
        self._errors.flush()

    def finish(self) -> None:
        if not self.failed:
            self.errors.unlink(missing_ok=True)
        self._marker.unlink(missing_ok=True)

    def _admit(self, place: int, line: InputLine) -> bytes | None:
        """Index a request, or else give the result of a line that cannot run."""
        name = custom_id(line.data)
        if line.error:
            code, cause = "invalid_line", line.error
        elif name is None:
            code, cause = "missing_custom_id", "it needs a custom_id, which is a string or a number"
        elif first := self._index.find(name):
            code, cause = "duplicate_custom_id", f"it repeats the custom_id of line {first.number}"
        else:
            self._index.add(name, place, line)
            return None
        return error_line(name, code, f"Line {line.number}: {cause}")

    def _write_failure(self, file: IO[bytes], line: bytes) -> None:
        file.write(_as_line(line))
        self.failed += 1

    def _lock(self) -> None:
        try:
            fcntl.flock(self._output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"Another run is writing {self.output}; wait for it") from None
        except OSError:  # Some network file systems have no locks.
            pass

    def _read_marker(self) -> UnfinishedRun | None:
        if not self._marker.exists() or not self._marker.stat().st_size:
            return None
        try:
            return msgspec.json.decode(self._marker.read_bytes(), type=UnfinishedRun)
        except ValueError:
            raise _conflict(self._marker, "is not the mark of an interrupted run") from None

    def _load_answers(self) -> int:
        """Mark the answered lines as done. Returns the size of the output, less a torn line."""
        end = 0
        for number, line, result in self._read(self.output):
            request = self._index.find(result.custom_id)
            if not result.ok or request is None or request.result_id != result.id:
                finding = f"line {number} answers no request that is now in {self.source.path}"
                raise _conflict(self.output, f"is another run's output: {finding}")
            if request.is_done:
                raise _conflict(self.output, f"repeats an answer on line {number}")
            self._index.finish(request)
            self.succeeded += 1
            end += len(line)
        return end

    def _load_failures(self, kept: IO[bytes]) -> None:
        """Keep the lines that the API refused in an interrupted run. Other failures run again."""
        for number, line, result in self._read(self.errors) if self.errors.exists() else ():
            if result.ok:
                raise _conflict(self.errors, f"is not an error file: line {number} is an answer")
            request = self._index.find(result.custom_id)
            if self.resumes and result.response and request and not request.is_done:
                self._index.finish(request)
                self._write_failure(kept, line.rstrip())

    def _read(self, path: Path) -> Iterator[tuple[int, bytes, BatchResult]]:
        """Leaves out a last line that was cut short."""
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                start = line[: len(_LINE_START)].rstrip(b"\0")  # A power cut may leave zeros.
                is_ours = _LINE_START.startswith(start) and bool(start or self.earlier)
                if is_ours and not line.endswith(b"\n"):
                    return
                try:
                    result = decode_result(line) if is_ours else None
                except ValueError:
                    result = None
                if result is None:
                    raise _conflict(path, f"is not this command's output (see line {number})")
                yield number, line, result


def _as_line(data: bytes) -> bytes:
    return escape_line_breaks(data) + b"\n"


def _conflict(path: Path, finding: str) -> SetupError:
    return SetupError(f"{path} {finding}; remove it, or choose another -o")
