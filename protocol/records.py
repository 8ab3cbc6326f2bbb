"""A job's log: records, end to end in one Redis string.

A record is its payload's length and a checksum, four bytes each, then the payload: a MessagePack
array of events. The checksum runs over all payloads so far, so a reader notices a log that was cut
short and went on differently.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import get_args

import msgspec

from tailrace.protocol.events import Event, Failed, Terminal

LARGEST_LOG = 128 * 2**20
"""Redis refuses a string of four times this, and with it a whole commit."""

_HEADER = struct.Struct(">II")
_DELIVERY = struct.Struct(">BII")
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[Event, ...]).decode


class _Tagged(msgspec.Struct, array_like=True):
    """Any event, of which only the tag is decoded."""

    tag: int


_decode_tags = msgspec.msgpack.Decoder(list[_Tagged]).decode
_TERMINAL_TAGS = {kind.__struct_config__.tag for kind in get_args(Terminal)}


class Record(msgspec.Struct, frozen=True, gc=False):
    """The events of one step of a job, as its log holds them."""

    events: tuple[Event, ...]
    checksum: int


class BrokenLog(Exception):
    """The error for bytes that do not continue the records before them."""


def pack(events: Sequence[Event], previous: int) -> tuple[bytes, int]:
    """The record that follows one with checksum `previous`, and its own checksum."""
    payload = _encode(events)
    checksum = zlib.crc32(payload, previous)
    return _HEADER.pack(len(payload), checksum) + payload, checksum


def final_record(failure: Failed) -> bytes:
    """A last record that can follow any log, for scripts, which cannot compute a checksum."""
    return pack([failure], 0)[0]


def unpack(data: bytes | bytearray, previous: int = 0) -> list[Record]:
    """Read whole records that follow one with checksum `previous`."""
    records, position = [], 0
    while position < len(data):
        record, position = _read_record(data, position, previous)
        records.append(record)
        previous = record.checksum
    return records


def iter_records(data: bytes | bytearray, previous: int = 0) -> Iterator[Record]:
    """`unpack`, a record at a time: a long log is millions of objects."""
    position = 0
    while position < len(data):
        record, position = _read_record(data, position, previous)
        yield record
        previous = record.checksum


def _read_record(data: bytes | bytearray, start: int, previous: int) -> tuple[Record, int]:
    """The record at `start`, and where it ends."""
    try:
        length, checksum = _HEADER.unpack_from(data, start)
        end = start + _HEADER.size + length
        payload = data[end - length : end]
        events = _decode(payload)
    except (struct.error, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BrokenLog(str(error)) from error
    if checksum != zlib.crc32(payload, previous) and not _is_final_record(events):
        raise BrokenLog("a record's checksum does not follow from the one before")
    return Record(events, checksum), end


def record_ends(data: bytes | bytearray) -> Iterator[int]:
    """Where each whole record ends."""
    end = 0
    while end + _HEADER.size <= len(data):
        if (end := end + _HEADER.size + _HEADER.unpack_from(data, end)[0]) <= len(data):
            yield end


def whole_length(data: bytes | bytearray) -> int:
    """How many of these bytes are whole records."""
    return max(record_ends(data), default=0)


def ends_job(records: bytes) -> bool:
    """Whether the last of these records is terminal, or is so broken that nothing can follow."""
    start = whole_length(records[:-1]) + _HEADER.size
    try:
        return _decode_tags(memoryview(records)[start:])[-1].tag in _TERMINAL_TAGS
    except (msgspec.DecodeError, IndexError):
        return True


def delivery(job_id: bytes, offset: int, records: bytes) -> bytes:
    """A job's part of a frame."""
    return _DELIVERY.pack(len(job_id), offset, len(records)) + job_id + records


def deliveries(frame: bytes) -> Iterator[tuple[bytes, int, bytes]]:
    """Split a published frame into job ids, offsets in their logs, and the records put there."""
    position = 0
    while position < len(frame):
        id_length, offset, length = _DELIVERY.unpack_from(frame, position)
        start = position + _DELIVERY.size + id_length
        position = start + length
        yield frame[start - id_length : start], offset, frame[start:position]


def _is_final_record(events: tuple[Event, ...]) -> bool:
    return len(events) == 1 and isinstance(events[0], Failed)
