"""Blocks as files: their names, their format, and the order in which they are evicted.

A file is a header, the block, and zeros up to a whole sector. The header holds the format's
version, the file's own name, the block's size and its checksum. Nothing is synced, since a file
that a power cut has spoiled fails that check like any other.
"""

from __future__ import annotations

import errno
import hashlib
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import structlog
from xxhash import xxh3_128_digest

from tailrace.worker.models.offload.folder import SECTOR, BlockFolder, NewFile
from tailrace.worker.models.offload.interface import DiskCache, DiskUsage, Group

_MAGIC, _VERSION = b"tailrace", 1
_HEADER = struct.Struct("<8sI16sQ16s12x")
_HUGE_PAGE = 1 << 21
_PAGE_AGE_NS = 1000  # How much older a page counts than the one before it.
_OPEN_FILES = 64
_LONGEST_GAP = 16  # Missing pages in a row, after which no later one is looked for.
_READERS = 4  # A disk reaches its speed only with several requests at once.

log = structlog.get_logger()


class DiskStore:
    """The `BlockStore` of one rank, whose `identity` must differ from the other ranks'."""

    def __init__(self, cache: DiskCache) -> None:
        self._folder = BlockFolder(Path(cache.folder), cache.size)
        self._owner = hashlib.blake2b(cache.identity.encode()).digest()
        self._buffers: list[memoryview] = []  # That no thread is using.
        self._logged: set[int | None] = set()
        with self._tolerating():
            self._folder.create()

    def usage(self) -> DiskUsage:
        return self._folder.usage

    def find(self, group: Group, keys: list[bytes]) -> list[bool]:
        found, now, last = [False] * len(keys), time.time_ns(), -1
        with self._tolerating(), self._folder.open() as root:
            for index, key in enumerate(keys):
                if group is Group.PAGES and index - last > _LONGEST_GAP:
                    break
                # A later window or snapshot saves more than an earlier one, and needs none of them.
                age = index if group is Group.PAGES else len(keys) - index
                if self._touch(root, self._name(group, key), now - age * _PAGE_AGE_NS):
                    found[index], last = True, index
            self._folder.refresh_usage(root)
        return found

    def write(
        self,
        group: Group,
        keys: list[bytes],
        blocks: list[memoryview],
        parents: Sequence[bytes] = (),
    ) -> list[bool]:
        names, there = [self._name(group, key) for key in keys], set[str]()
        with self._tolerating(), self._open_to_write() as root, self._buffer(blocks) as buffer:
            missing = {}
            stamps: dict[str, int | None] = {self._name(group, b""): time.time_ns()}
            for name, block, key in zip(names, blocks, parents or [b""] * len(keys), strict=True):
                if (parent := self._name(group, key)) not in stamps:
                    stamps[parent] = self._folder.stamp(root, parent)
                stamps[name] = self._folder.stamp(root, name)
                if stamps[name] is not None:
                    there.add(name)
                elif (before := stamps[parent]) is not None:
                    stamps[name] = stamp = before - _PAGE_AGE_NS
                    content = partial(_encode, name, block, buffer)
                    missing[name] = NewFile(name, _file_size(block), stamp, content)
            files = list(missing.values())
            for start in range(0, len(files), _OPEN_FILES):
                there |= self._folder.add(root, files[start : start + _OPEN_FILES])
        return [name in there for name in names]

    def read(self, group: Group, keys: list[bytes], blocks: list[memoryview]) -> list[bool]:
        whole, waiting = [False] * len(keys), iter(range(len(keys)))

        def work() -> None:
            with self._tolerating(), self._folder.open() as root, self._buffer(blocks) as buffer:
                for index in waiting:
                    name = self._name(group, keys[index])
                    whole[index] = self._read(root, name, blocks[index], buffer)

        # Not a pool's threads, for which the process would wait at its exit if the disk hung.
        others = [threading.Thread(target=work, daemon=True) for _ in keys[1:_READERS]]
        for thread in others:
            thread.start()
        work()
        for thread in others:
            thread.join()
        return whole

    def discard(self, group: Group, keys: list[bytes]) -> None:
        with self._tolerating(), self._folder.open() as root:
            for key in keys:
                self._folder.remove(root, self._name(group, key))

    def _name(self, group: Group, key: bytes) -> str:
        place = f"{group}:".encode() + key
        return hashlib.blake2b(place, key=self._owner, digest_size=16).hexdigest()

    def _touch(self, root: int, name: str, stamp: int) -> bool:
        with self._tolerating():
            return self._folder.touch(root, name, stamp)
        return self._folder.stamp(root, name) is not None  # A read-only disk can still be read.

    def _read(self, root: int, name: str, block: memoryview, buffer: memoryview) -> bool:
        try:
            size = self._folder.read(root, name, buffer)
        except FileNotFoundError:
            return False
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EACCES, errno.EBADMSG):
                raise
            size = 0
        if size == _file_size(block) and _decode(name, block, buffer[:size]):
            return True
        if self._folder.stamp(root, name) is not None:  # Or it was evicted during the read.
            self._log_once(errno.EBADMSG, "A block was damaged")
            with self._tolerating():
                self._folder.remove(root, name)
        return False

    @contextmanager
    def _open_to_write(self) -> Iterator[int]:
        if not self._folder.path.exists():
            self._log_once(errno.ENOENT, "The folder has vanished")
            self._folder.create()
        with self._folder.open() as root:
            yield root

    @contextmanager
    def _buffer(self, blocks: list[memoryview]) -> Iterator[memoryview]:
        """With room for any of their files, and for a sector more to show one that has grown."""
        size = max(map(_file_size, blocks), default=0) + SECTOR
        try:
            buffer = self._buffers.pop()
        except IndexError:
            buffer = memoryview(b"")
        if len(buffer) < size:
            # numpy asks for huge pages from this size on, and direct I/O pins those faster.
            memory = np.empty(size + 2 * _HUGE_PAGE, np.uint8)
            buffer = memory[-memory.ctypes.data % _HUGE_PAGE :][:size].data
        try:
            yield buffer
        finally:
            self._buffers.append(buffer)

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._log_once(error.errno, error.strerror or str(error))

    def _log_once(self, kind: int | None, cause: str) -> None:
        if kind not in self._logged:
            self._logged.add(kind)
            log.warning(
                "The disk cache has a fault, so some prefixes will be computed again",
                folder=str(self._folder.path),
                cause=cause,
            )


def _file_size(block: memoryview) -> int:
    return -(-(_HEADER.size + block.nbytes) // SECTOR) * SECTOR


def _header(name: str, payload: memoryview) -> bytes:
    checksum = xxh3_128_digest(payload)
    return _HEADER.pack(_MAGIC, _VERSION, bytes.fromhex(name), len(payload), checksum)


def _encode(name: str, block: memoryview, buffer: memoryview) -> memoryview:
    end, size = _HEADER.size + block.nbytes, _file_size(block)
    _copy(buffer[_HEADER.size : end], block)
    buffer[: _HEADER.size] = _header(name, buffer[_HEADER.size : end])
    buffer[end:size] = bytes(size - end)
    return buffer[:size]


def _decode(name: str, block: memoryview, content: memoryview) -> bool:
    payload = content[_HEADER.size :][: block.nbytes]
    if is_whole := content[: _HEADER.size] == _header(name, payload):
        _copy(block, payload)
    return is_whole


def _copy(target: memoryview, source: memoryview) -> None:
    """Through numpy, which lets go of the interpreter's lock."""
    np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))
