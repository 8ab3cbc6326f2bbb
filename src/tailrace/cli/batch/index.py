"""The input's requests by id. They are kept on disk, so that memory does not grow with the file."""

from __future__ import annotations

import hashlib
import sqlite3
from typing import NamedTuple

import msgspec

from tailrace.protocol.batchfile import InputLine

ID_PREFIX = "batch_req_"


class IndexedRequest(NamedTuple):
    place: int  # Among the file's lines. Their numbers repeat in an array on one line.
    number: int
    result_id: str  # A hash of the request, which ties a result to it.
    is_done: bool


class RequestIndex:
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
        row = (place, line.number, ID_PREFIX + digest[:32], custom_id)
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
