"""From a file's bytes to UTF-8 with plain newlines, and what to say of a file that is no batch."""

from __future__ import annotations

import codecs
import re

from tailrace.protocol.errors import RequestError

_SNIFFED = 16
_BINARY = {
    rb"\x1f\x8b": "a gzip archive",
    rb"\x28\xb5\x2f\xfd": "a Zstandard archive",
    rb"BZh[1-9]": "a bzip2 archive",
    rb"\xfd7zXZ": "an xz archive",
    rb"7z\xbc\xaf": "a 7-Zip archive",
    rb"PK[\x03\x05\x07]": "a zip archive, or an Excel or Word file",
    rb"\xd0\xcf\x11\xe0": "an Excel or Word file",
    rb"PAR1": "a Parquet file",
    rb"ARROW1": "an Arrow file",
    rb"SQLite format": "an SQLite database",
    rb"%PDF-": "a PDF",
    rb"\{\\rtf": "rich text (RTF)",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "a picture",
}
# With no BOM, the zero bytes of the first characters give the encoding away.
_WIDE = {
    rb"\xff\xfe\0\0|([^\0]\0\0\0){2}": "utf-32-le",
    rb"\0\0\xfe\xff|(\0\0\0[^\0]){2}": "utf-32-be",
    rb"\xff\xfe|([^\0]\0){2}": "utf-16-le",
    rb"\xfe\xff|(\0[^\0]){2}": "utf-16-be",
}

# A lone surrogate is not valid in UTF-8 either, so the line that holds the fault is refused.
_KEEP_FAULT = "tailrace-keep-fault"
codecs.register_error(_KEEP_FAULT, lambda error: ("\ud800", getattr(error, "end", 0)))


class _TextDecoder:
    def __init__(self) -> None:
        self._head: bytes | None = b""  # `None` once the encoding is known.
        self._wide: codecs.IncrementalDecoder | None = None
        self._after_return = False

    def decode(self, chunk: bytes, *, final: bool = False) -> bytes:
        if self._head is not None:
            self._head += chunk
            if len(self._head) < _SNIFFED and not final:
                return b""
            chunk, self._head = self._head, None
            if kind := _look_up(_BINARY, chunk):
                raise wrong_format(f"looks like {kind}")
            if encoding := _look_up(_WIDE, chunk):
                self._wide = codecs.getincrementaldecoder(encoding)(_KEEP_FAULT)
        if self._wide:
            chunk = self._wide.decode(chunk, final).encode(errors="surrogatepass")
        if not chunk:
            return b""
        text = chunk.removeprefix(b"\n") if self._after_return else chunk
        self._after_return = chunk.endswith(b"\r")
        return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def describe(lines: list[bytes]) -> str:
    """What a file is, given its first lines, none of which opens a JSON object."""
    if not lines:
        return "is empty"
    if any(re.search(rb"[\0-\x08]", line) for line in lines):
        return "looks like binary data"
    if lines[0].startswith(b"<"):
        return "looks like HTML or XML"
    if all(line.startswith((b"[", b'"{')) for line in lines):
        return "looks like JSON, but not like a list of objects"
    for separator in (b"\t", b",", b";"):
        if 2 * sum(separator in line for line in lines) > len(lines):
            return "looks like a table (CSV or TSV)"
    return "looks like plain text"


def wrong_format(finding: str) -> RequestError:
    return RequestError(
        f"The file {finding}; a batch needs JSON Lines, with one request on each line",
        code="invalid_file_format",
    )


def _look_up(table: dict[bytes, str], head: bytes) -> str | None:
    return next((name for start, name in table.items() if re.match(start, head)), None)
