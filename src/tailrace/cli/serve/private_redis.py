"""The Redis that `serve` runs for itself: persistent, and reachable only by its owner."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import redis

from tailrace.cli.common.settings import FleetSettings, ServeSettings
from tailrace.cli.serve.supervisor import ChildProcess, Service, ServiceRole, describe_exit
from tailrace.protocol.errors import SetupError

MAX_SOCKET_PATH = 103  # Bytes, on macOS. Linux allows four more.
LOCK_WAIT = 1.0  # Seconds for the Redis of a `serve` that was just killed to follow it.
STOP_TIMEOUT = 30.0

_FILES = ("lock", "redis.log", "appendonlydir", "appendonlydir/*", "dump.rdb", "temp-*.aof")


def find_server() -> tuple[str, str]:
    """The program and its version."""
    found = "Redis is not installed"
    # `make redis` puts one in the virtual environment, which need not be active.
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    for name in ("redis-server", "valkey-server"):
        if program := shutil.which(name, path=path):
            banner = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
            if version := re.search(r"v=((\d+)\.\d+)", banner):
                if int(version[2]) >= 7:
                    return program, version[1]
                found = f"Redis {version[1]} is too old"
    raise SetupError(
        f"{found}; put Redis or Valkey 7.0 or later on PATH, run `make redis` in a clone, "
        "or pass --redis-url"
    )


@dataclass(frozen=True)
class PrivateRedis:
    """A Redis that has a folder to itself, and listens only on a socket in it."""

    program: str
    folder: Path
    socket: Path
    lock: int
    memory: int  # Bytes beyond which it refuses new work. It loads its file whatever the size.

    @property
    def url(self) -> str:
        return _url(self.socket)

    @property
    def service(self) -> Service:
        return Service(ServiceRole.REDIS, self._spawn, self._answers, self._failure, STOP_TIMEOUT)

    @property
    def _log(self) -> Path:
        return self.folder / "redis.log"

    def _spawn(self) -> ChildProcess:
        listen = ["--port", "0", "--unixsocket", str(self.socket), "--unixsocketperm", "600"]
        keep = ["--appendonly", "yes", "--save", ""]
        limit = ["--maxmemory", str(self.memory), "--maxmemory-policy", "noeviction"]
        command = [self.program, *listen, *keep, *limit, "--loglevel", "warning"]
        with self._log.open("ab") as log:
            # Redis shares the lock, so the folder stays taken for as long as it can be written.
            return ChildProcess(
                command, cwd=self.folder, stdout=log, stderr=log, pass_fds=[self.lock], umask=0o077
            )

    def _answers(self) -> bool:
        try:
            with redis.Redis(unix_socket_path=str(self.socket), socket_timeout=1) as client:
                return bool(client.ping())
        except redis.RedisError:
            return False

    def _failure(self, status: int) -> SetupError:
        last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        cause = last_line.partition(" # ")[2] or last_line
        return SetupError(f"Redis {describe_exit(status)} at start: {cause} (see {self._log})")


@contextlib.contextmanager
def private_redis(folder: Path, memory: int = ServeSettings.redis_memory) -> Iterator[PrivateRedis]:
    """Reserve `folder` for one Redis, which the caller runs as a service."""
    program, _ = find_server()
    with _locked(folder) as lock, _socket_path(folder) as socket:
        yield PrivateRedis(program, folder, socket, lock, memory)


@contextlib.contextmanager
def running_redis(settings: FleetSettings, other_flags: str) -> Iterator[str]:
    """The URL in `settings`, or else that of the Redis which a `serve` runs in their folder."""
    if settings.redis_url:
        yield settings.redis_url
        return
    folder = settings.data_dir.expanduser()
    with _socket_path(folder) as socket:
        if not socket.is_socket() or not is_locked(folder):
            raise SetupError(
                f"No `tailrace serve` is running in {folder}; "
                f"start one, or pass {other_flags} or its --data-dir"
            )
        yield _url(socket)


def _url(socket: Path) -> str:
    return f"unix://{quote(str(socket))}"


def is_locked(folder: Path) -> bool:
    """A Redis that was killed leaves its socket behind."""
    with (folder / "lock").open("a") as lock:
        return not _try_lock(lock.fileno())


def unusable_folder(folder: Path, error: OSError) -> SetupError:
    return SetupError(f"Cannot keep data in {folder}: {error.strerror}; choose another --data-dir")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[int]:
    try:
        _make_private(folder)
        lock = (folder / "lock").open("a")
    except OSError as error:
        raise unusable_folder(folder, error) from error
    with lock:
        deadline = time.monotonic() + LOCK_WAIT
        while not _try_lock(lock.fileno()):
            if time.monotonic() > deadline:
                raise SetupError(
                    f"Another `tailrace serve` is using {folder}; "
                    "stop it, or choose another --data-dir"
                )
            time.sleep(0.05)
        yield lock.fileno()


def _make_private(folder: Path) -> None:
    """Redis's files hold prompts and answers. A folder that exists may hold a user's too."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in ("lock", "redis.log"):
        (folder / name).touch()
    for pattern in _FILES:
        for path in folder.glob(pattern):
            with contextlib.suppress(FileNotFoundError):  # Another `serve` may be running here.
                path.chmod(0o700 if path.is_dir() else 0o600)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def _socket_path(folder: Path) -> Iterator[Path]:
    socket = folder / "redis.sock"
    if len(os.fsencode(socket)) <= MAX_SOCKET_PATH:
        yield socket
        return
    # The limit is on the path as written, so a short link leads to the same socket. TMPDIR can
    # be too long itself.
    with tempfile.TemporaryDirectory(prefix="tailrace-", dir="/tmp") as short:
        link = Path(short, "data")
        link.symlink_to(folder)
        yield link / socket.name
