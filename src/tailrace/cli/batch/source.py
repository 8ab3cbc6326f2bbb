"""The input file, which is read once to take stock and once to send what is missing."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tailrace.protocol.batchfile import BatchFileReader, InputLine
from tailrace.protocol.errors import RequestError, SetupError

_CHUNK = 2**18


class InputFile:
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path = path
        self.digest = ""  # Known once the file was read to its end.
        self._file = file
        self._stamp = self._take_stamp()

    def lines(self) -> Iterator[InputLine]:
        reader, digest = BatchFileReader(), hashlib.sha256()
        self._file.seek(0)
        try:
            while True:
                chunk = self._file.read(_CHUNK)
                if self._take_stamp() != self._stamp:
                    raise SetupError(f"{self.path} changed while it was read; run this again")
                if not chunk:
                    break
                digest.update(chunk)
                yield from reader.feed(chunk)
            yield from reader.close()
        except RequestError as error:
            raise SetupError(f"Cannot run {self.path}. {error}") from None
        self.digest = digest.hexdigest()

    def _take_stamp(self) -> tuple[int, int]:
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
