"""A private folder of files that processes share with no coordinator, within a size.

The files lie in shards, and a ledger holds the bytes in each. A file is charged before it exists
and credited after it has gone, so a process that dies can only leave the ledger too high, which
the next count of that shard corrects. Files appear and are counted under the ledger's lock, which
ends with its holder. They are filled, read and used without it.

A file's modification time is its stamp, and the lowest stamp is evicted first.
"""

from __future__ import annotations

import errno
import fcntl
import heapq
import os
import re
import secrets
import stat
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_digest

from tailrace.worker.models.offload.interface import DiskUsage

SECTOR = 4096  # Direct I/O takes addresses and sizes that are multiples of this.

_ROOT = "tailrace-blocks-1"  # With the version of this layout.
_SHARDS = 64
_OURS = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{16}\.part)?")
_LEDGER = struct.Struct(f"<16s{3 * _SHARDS}q")
_LISTED_SHARE, _FEWEST_LISTED = 8, 16  # A count lists the oldest eighth of a shard for eviction.
_STALE_NS = 600 * 10**9  # No write takes this long, and no clock is this far ahead.


class NewFile(NamedTuple):
    """A file to be added."""

    name: str  # 32 hexadecimal digits.
    size: int  # Whole sectors.
    stamp: int  # Nanoseconds since the epoch.
    content: Callable[[], memoryview]  # Aligned to a sector, and valid until the next is asked for.


class _Ledger:
    """What all processes know of each shard. Only the holder of the lock may save it."""

    def __init__(self, file: int) -> None:
        self._file = file
        data = os.pread(file, _LEDGER.size + 8, 0)
        self.is_new = xxh3_64_digest(data[: _LEDGER.size]) != data[_LEDGER.size :]
        if self.is_new:
            epoch = secrets.randbits(62)  # No list from an earlier ledger holds.
            data = _LEDGER.pack(secrets.token_bytes(16), *[0] * 2 * _SHARDS, *[epoch] * _SHARDS)
        self.id, *numbers = _LEDGER.unpack_from(data)
        self.sizes: list[int] = numbers[:_SHARDS]
        # A file that is stamped below its shard's horizon is missing from some process's list of
        # the oldest. It starts a new epoch, in which the lists of earlier ones do not hold.
        self.horizons: list[int] = numbers[_SHARDS : 2 * _SHARDS]
        self.epochs: list[int] = numbers[2 * _SHARDS :]

    def save(self) -> None:
        data = _LEDGER.pack(self.id, *self.sizes, *self.horizons, *self.epochs)
        os.pwrite(self._file, data + xxh3_64_digest(data), 0)


@dataclass
class _Oldest:
    """The files of a shard whose stamps were the lowest when it was counted."""

    files: list[tuple[int, str]] = field(default_factory=list)  # A heap of stamps and paths.
    horizon: int = 0  # No other file's stamp is below this.
    epoch: int = -1

    @property
    def stamp(self) -> int:
        return self.files[0][0] if self.files else self.horizon


class BlockFolder:
    """One process's access to the folder. Any call but `usage` may wait, or raise `OSError`."""

    def __init__(self, parent: Path, size: int) -> None:
        self.path = parent / _ROOT
        self.usage = DiskUsage("", 0, 0)
        self._size = size
        self._evictions = 0
        self._oldest = [_Oldest() for _ in range(_SHARDS)]
        # After a power cut the ledger may be too low, so every process checks it once.
        self._uncounted = set(range(_SHARDS))
        self._lock = threading.Lock()

    def create(self) -> None:
        """Unless it is there."""
        make_private(self.path)
        with self.open() as root:
            if not self.refresh_usage(root):
                with self._ledger(root):
                    pass

    def refresh_usage(self, root: int) -> bool:
        """Without the lock, which a frozen process may hold. Returns whether there is a ledger."""
        flags = os.O_RDONLY | os.O_NOFOLLOW
        with suppress(FileNotFoundError), _closing(os.open("ledger", flags, dir_fd=root)) as file:
            if not (ledger := _Ledger(file)).is_new:
                self._note_usage(ledger)
                return True
        return False

    @contextmanager
    def open(self) -> Iterator[int]:
        """Gives the `root` that other calls take. A folder that is another user's is refused."""
        with _closing(os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)) as root:
            status = os.fstat(root)
            if status.st_uid != os.geteuid() and status.st_uid != _owner_of_new_files(self.path):
                raise PermissionError(errno.EPERM, "It belongs to another user")
            if status.st_mode & 0o077:
                os.fchmod(root, 0o700)
            yield root

    def stamp(self, root: int, name: str) -> int | None:
        status = _status(root, _path(name))
        return None if status is None else status.st_mtime_ns

    def touch(self, root: int, name: str, stamp: int) -> bool:
        """Returns whether the file is there."""
        try:
            os.utime(_path(name), ns=(stamp, stamp), dir_fd=root, follow_symlinks=False)
        except FileNotFoundError:
            return False
        return True

    def read(self, root: int, name: str, buffer: memoryview) -> int:
        """Returns how many bytes it has read."""
        with _closing(os.open(_path(name), os.O_RDONLY | os.O_NOFOLLOW, dir_fd=root)) as file:
            _bypass_page_cache(file)
            return os.readv(file, [buffer])

    def remove(self, root: int, name: str) -> None:
        """Does not wait for the lock: the next write puts the ledger right."""
        with suppress(FileNotFoundError):
            os.unlink(_path(name), dir_fd=root)
            self._uncounted.add(_shard(name))

    def add(self, root: int, files: Iterable[NewFile]) -> set[str]:
        """Returns the names of those for which there was room among files with lower stamps."""
        while self._uncounted:
            with self._ledger(root) as ledger, suppress(KeyError):
                self._count(root, ledger, self._uncounted.pop())
        parts: dict[str, NewFile] = {}
        filled: list[str] = []
        try:
            with ExitStack() as stack:
                opened = {}
                with self._ledger(root) as ledger:
                    for new in files:
                        part = f"{_path(new.name)}.{secrets.token_hex(8)}.part"
                        if self._make_room(root, ledger, part, new):
                            parts[part] = new
                            reserved = _reserve(root, ledger, part, new.size)
                            opened[part] = stack.enter_context(reserved)
                for part, file in opened.items():
                    content = parts[part].content()
                    while content:
                        content = content[os.write(file, content) :]
                    filled.append(part)
        finally:
            self._finish(root, parts, filled)
        return {new.name for new in parts.values()}

    def _finish(self, root: int, parts: dict[str, NewFile], filled: list[str]) -> None:
        left = set(parts)
        with self._ledger(root) as ledger:
            try:
                for part in filled:
                    if _publish(root, ledger, part, parts[part]):
                        left.remove(part)
            finally:
                for part in left:
                    _delete(root, ledger, part)

    @contextmanager
    def _ledger(self, root: int) -> Iterator[_Ledger]:
        # Opened each time, since NFS shows others' writes only to a new open or lock.
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        with self._lock, _closing(os.open("ledger", flags, 0o600, dir_fd=root)) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            ledger = _Ledger(file)
            if ledger.is_new:
                os.fchmod(file, 0o600)
                for shard in range(_SHARDS):
                    self._count(root, ledger, shard)
            try:
                yield ledger
            finally:
                ledger.save()
                self._note_usage(ledger)

    def _note_usage(self, ledger: _Ledger) -> None:
        self.usage = DiskUsage(ledger.id.hex(), sum(ledger.sizes), self._evictions)

    def _make_room(self, root: int, ledger: _Ledger, part: str, new: NewFile) -> bool:
        """An evicted file of the right size becomes the part, which halves a write's cost."""
        if new.size > self._size:
            return False
        _make_shard(root, _shard(new.name))
        while (excess := sum(ledger.sizes) + new.size - self._size) > 0:
            stamps = [
                oldest.stamp if oldest.epoch == epoch else -1
                for oldest, epoch in zip(self._oldest, ledger.epochs, strict=True)
            ]
            if (lowest := min(stamps)) >= min(new.stamp, time.time_ns()):
                return False
            oldest = self._oldest[shard := stamps.index(lowest)]
            if lowest < 0 or not oldest.files:
                self._count(root, ledger, shard)
                continue
            _, path = heapq.heappop(oldest.files)
            if (status := _status(root, path)) is None:
                continue
            if (stamp := _stamp(status)) > lowest:  # It has been used since.
                if stamp < oldest.horizon:
                    heapq.heappush(oldest.files, (stamp, path))
                continue
            self._evictions += 1
            is_spare = status.st_nlink == 1 and not path.endswith(".part")
            if is_spare and excess <= new.size == status.st_size:
                with suppress(FileNotFoundError):  # A reader may have found it damaged.
                    _reuse(root, ledger, path, part, new.size)
                    break
            _delete(root, ledger, path)
        return True

    def _count(self, root: int, ledger: _Ledger, shard: int) -> None:
        """Also removes what dead writers have left, and lists the next files to be evicted."""
        now, size, files = time.time_ns(), 0, []
        for path, status in _files(root, shard):
            if path.endswith(".part") and _stamp(status) < now - _STALE_NS:
                os.unlink(path, dir_fd=root)
            else:
                size += status.st_size
                files.append((_stamp(status), path))
        listed = max(len(files) // _LISTED_SHARE, _FEWEST_LISTED)
        files = heapq.nsmallest(listed + 1, files)
        horizon = files.pop()[0] if len(files) > listed else now
        self._oldest[shard] = _Oldest(
            [each for each in files if each[0] <= horizon], horizon, ledger.epochs[shard]
        )
        ledger.sizes[shard], ledger.horizons[shard] = size, max(horizon, ledger.horizons[shard])


def make_private(folder: Path) -> None:
    """Makes a folder and its parents, for this user alone. Leaves those that exist as they are."""
    if not folder.parent.exists():
        make_private(folder.parent)
    with suppress(FileExistsError):
        folder.mkdir(0o700)
        folder.chmod(0o700)  # The umask may have taken the user's own rights.


def _owner_of_new_files(folder: Path) -> int:
    """An NFS server may map this user to another."""
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.fstat(file.fileno()).st_uid


def _shard(name: str) -> int:
    """Of a name, or of a path."""
    return int(name[:2], 16) % _SHARDS


def _path(name: str) -> str:
    return f"{_shard(name):02x}/{name}"


def _status(root: int, path: str) -> os.stat_result | None:
    try:
        return os.stat(path, dir_fd=root, follow_symlinks=False)
    except FileNotFoundError:
        return None


def _stamp(status: os.stat_result) -> int:
    """A file from the far future would never be evicted, so it counts as the oldest."""
    return status.st_mtime_ns if 0 < status.st_mtime_ns < time.time_ns() + _STALE_NS else 0


def _files(root: int, shard: int) -> Iterator[tuple[str, os.stat_result]]:
    """Only those that this module could have made."""
    folder, flags = f"{shard:02x}", os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    with suppress(FileNotFoundError), _closing(os.open(folder, flags, dir_fd=root)) as opened:
        for name in filter(_OURS.fullmatch, os.listdir(opened)):  # noqa: PTH208
            if (status := _status(opened, name)) and stat.S_ISREG(status.st_mode):
                yield f"{folder}/{name}", status


def _make_shard(root: int, shard: int) -> None:
    with suppress(FileExistsError):
        os.mkdir(f"{shard:02x}", 0o700, dir_fd=root)
        os.chmod(f"{shard:02x}", 0o700, dir_fd=root)


@contextmanager
def _charging(ledger: _Ledger, path: str, size: int) -> Iterator[None]:
    """Around whatever makes a file of that size."""
    ledger.sizes[_shard(path)] += size
    try:
        ledger.save()
        yield
    except OSError:
        ledger.sizes[_shard(path)] -= size
        raise


def _reuse(root: int, ledger: _Ledger, path: str, part: str, size: int) -> None:
    with _charging(ledger, part, size):
        os.utime(path, dir_fd=root)  # Or it would pass for the part of a dead writer.
        os.rename(path, part, src_dir_fd=root, dst_dir_fd=root)
    ledger.sizes[_shard(path)] -= size


@contextmanager
def _reserve(root: int, ledger: _Ledger, part: str, size: int) -> Iterator[int]:
    """A part has its size from the start, so that any count of its shard includes it."""
    with _closing(os.open(part, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=root)) as file:
        if not os.fstat(file).st_size:
            os.fchmod(file, 0o600)
            with _charging(ledger, part, size):
                os.ftruncate(file, size)
        _bypass_page_cache(file)
        yield file


def _publish(root: int, ledger: _Ledger, part: str, new: NewFile) -> bool:
    """Unless another process has written the same file meanwhile, or evicted the part."""
    shard, path = _shard(new.name), _path(new.name)
    if _status(root, path):
        return False
    if new.stamp < ledger.horizons[shard]:
        ledger.horizons[shard] = 0
        ledger.epochs[shard] += 1
    try:
        os.utime(part, ns=(new.stamp, new.stamp), dir_fd=root)
        os.rename(part, path, src_dir_fd=root, dst_dir_fd=root)
    except FileNotFoundError:
        return False
    return True


def _delete(root: int, ledger: _Ledger, path: str) -> None:
    with suppress(FileNotFoundError):
        size = os.stat(path, dir_fd=root, follow_symlinks=False).st_size
        os.unlink(path, dir_fd=root)
        ledger.sizes[_shard(path)] -= size


def _bypass_page_cache(file: int) -> None:
    """Where the system can. Fresh pages of that cache cost several times the write itself."""
    with suppress(OSError):
        fcntl.fcntl(file, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0))


@contextmanager
def _closing(file: int) -> Iterator[int]:
    try:
        yield file
    finally:
        os.close(file)
