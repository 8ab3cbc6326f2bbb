"""A digest of every byte of a checkpoint's weights, noted so that they are read only once."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import structlog

from tailrace.protocol.errors import SetupError
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.offload.folder import BlockFolder, make_private
from tailrace.worker.settings import WorkerSettings
from tailrace.worker.utils.devices import gib
from tailrace.worker.utils.tensor_files import TensorFiles

# Faults of a disk, which may pass. Any other is one of the path that was given.
_PASSING = errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.ESTALE
_CHUNK, _READ_AT_ONCE = 1 << 28, 1 << 20
_KEPT_DIGESTS = 32
_NOTE = re.compile(r"[0-9a-f]{32}-[0-9a-f]{64}")
_SETTLED_NS = 2 * 10**9  # Within this time, a file can change again and keep its timestamps.

log = structlog.get_logger()


def strict_fingerprint(settings: WorkerSettings, checkpoint: Checkpoint) -> str:
    """Of a downloaded checkpoint: its fingerprint, and with a disk cache that digest too."""
    if settings.disk_cache is None:
        return checkpoint.fingerprint
    folder = BlockFolder(settings.disk_cache, settings.disk_cache_size)
    try:
        folder.create()
    except OSError as error:
        if error.errno not in _PASSING:
            raise SetupError(
                f"Cannot keep blocks in {folder.path}: {error.strerror}; give --disk-cache a "
                "folder of this user's own"
            ) from error
    return f"{checkpoint.fingerprint}-{_weights_digest(checkpoint, folder.path / 'digests')}"


def _weights_digest(checkpoint: Checkpoint, notes: Path) -> str:
    """It is noted in the name of an empty file, which cannot be half written."""
    files, now = checkpoint.weights.files, time.time_ns()
    found = {path: path.stat() for path in sorted(files.paths)}
    # No program can set a ctime. The samples are for read-only images, which make theirs up.
    state = [
        (os.fsdecode(path.resolve()), x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns)
        for path, x in found.items()
    ]
    key = hashlib.sha256(json.dumps([checkpoint.fingerprint, state]).encode()).hexdigest()[:32]
    with suppress(OSError):
        for note in _notes(notes):
            if note.name.startswith(key):
                with suppress(OSError):
                    note.touch()
                return note.name.removeprefix(f"{key}-")

    sizes = {path: x.st_size for path, x in found.items()}
    log.info("reading all the weights for the disk cache's digest", size=gib(sum(sizes.values())))
    digest = _read_digest(files, sizes)
    if all(x.st_ctime_ns < now - _SETTLED_NS for x in found.values()):
        with suppress(OSError):
            make_private(notes)
            (note := notes / f"{key}-{digest}").touch(0o600)
            note.chmod(0o600)
            for old in sorted(_notes(notes), key=os.path.getmtime)[:-_KEPT_DIGESTS]:
                old.unlink()
    return digest


def _notes(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _NOTE.fullmatch(path.name)]


def _read_digest(files: TensorFiles, sizes: dict[Path, int]) -> str:
    """In chunks, so that every core helps."""

    def of_chunk(chunk: tuple[Path, int]) -> bytes:
        digest, (path, start) = hashlib.sha256(), chunk
        with files.folder.open(path) as file:
            file.seek(start)
            for _ in range(_CHUNK // _READ_AT_ONCE):
                digest.update(file.read(_READ_AT_ONCE))
        return digest.digest()

    chunks = [(path, start) for path, size in sizes.items() for start in range(0, size, _CHUNK)]
    with ThreadPoolExecutor() as pool:
        return hashlib.sha256(b"".join(pool.map(of_chunk, chunks))).hexdigest()
