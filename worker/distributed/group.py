"""Rank 0's side of the group: it starts the followers, talks to them, and exits with them."""

import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn, Self

import structlog

from tailrace.protocol.errors import SetupError
from tailrace.worker.distributed import messages
from tailrace.worker.distributed.liveness import (
    FAILURE,
    POLL_INTERVAL,
    RankProgress,
    StopDetector,
    exit_note,
)

# -P keeps the working folder's modules from hiding installed ones.
FOLLOWER = [sys.executable, "-P", "-m", "tailrace.worker.distributed"]
# An error here may come of a follower's end, which `RankGroup._watch` is about to see and name.
_TIME_TO_FIND_THE_CAUSE = 10 * POLL_INTERVAL
_TIME_TO_LEAVE = 1.0  # Seconds.

log = structlog.get_logger()


class _Follower:
    def __init__(self, rank: int, folder: Path) -> None:
        self.rank = rank
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = map(str, (rank, os.getpid(), theirs.fileno(), folder))
            self.process = subprocess.Popen(
                [*FOLLOWER, *arguments], stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
        self.connection = Connection(ours.detach())
        self._stop_detector = StopDetector(self.process.pid)
        self._exit_note = exit_note(folder, rank)

    def fault(self) -> str | None:
        if (status := self.process.poll()) is None:
            return "it was stopped" if self._stop_detector.has_lasted() else None
        if self._exit_note.exists():
            return self._exit_note.read_text()
        if status >= 0:
            return f"it exited with status {status}"
        hint = "; the system may have run out of memory" if status == -signal.SIGKILL else ""
        return f"it was ended by signal {-status} ({signal.strsignal(-status)}){hint}"


class RankGroup:
    """The follower processes of a worker. It has none unless the model is split.

    Once they have started, the end of the `with` block or of any rank ends this process. It ends
    abruptly, from whichever thread finds out: the main one may be stuck in a collective, and NCCL's
    own teardown waits for peers and for CUDA graphs.
    """

    folder: Path
    progress: RankProgress

    def __init__(self) -> None:
        self.leave: Callable[[], None] | None = None  # Gives up the worker's jobs, once it serves.
        self._followers: list[_Follower] = []
        self._ending = threading.Lock()  # Never released: one thread ends the group, and says why.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._followers:
            return
        if isinstance(error, Exception) and not isinstance(error, SetupError):
            time.sleep(_TIME_TO_FIND_THE_CAUSE)
        self._ending.acquire()
        if isinstance(error, SetupError):
            _refuse(str(error))
        elif isinstance(error, Exception):
            log.error(FAILURE, rank=0, exc_info=error)
        self._exit(0 if error is None else 1)

    def start(self, openings: Sequence[messages.OpenCheckpoint]) -> None:
        """One follower for each, from rank 1 on. `answers` tells when they are ready to load."""
        try:
            self.folder = Path(tempfile.mkdtemp(prefix="tailrace-ranks-"))
            self.progress = RankProgress(self.folder, 0, len(openings) + 1)
            for rank in range(1, len(openings) + 1):
                self._followers.append(_Follower(rank, self.folder))
        except OSError as error:
            raise SetupError(
                f"Cannot start the other ranks ({error}); check TMPDIR and the limit on processes"
            ) from error
        threading.Thread(target=self._watch, name="liveness", daemon=True).start()
        for follower, opening in zip(self._followers, openings, strict=True):
            self._send(follower, pickle.dumps(opening))
        log.info("ranks started", pids=[os.getpid(), *(f.process.pid for f in self._followers)])

    def tell(self, command: messages.Command) -> None:
        data = pickle.dumps(command)
        for follower in self._followers:
            self._send(follower, data)

    def answers(self) -> list[int]:
        """From rank 1 on."""
        try:
            return [follower.connection.recv() for follower in self._followers]
        except (EOFError, OSError):
            self.abandon("a follower does not answer")

    def abandon(self, cause: str) -> NoReturn:
        """Ends the group. It raises nothing, as the engine would blame a request and go on."""
        time.sleep(_TIME_TO_FIND_THE_CAUSE)
        self._fail(0, cause)

    def laggard(self) -> int | None:
        """The rank that a hung step waits for, if there are several and that shows."""
        return self.progress.laggard() if self._followers else None

    def end_hung(self) -> NoReturn:
        """Were this process just to exit, the followers would blame it."""
        if self._followers:
            self._fail(self.laggard(), "a step hangs")
        os._exit(1)

    def _send(self, follower: _Follower, data: bytes) -> None:
        try:
            follower.connection.send_bytes(data)
        except OSError:
            self.abandon("a follower takes no orders")

    def _watch(self) -> NoReturn:
        while True:
            time.sleep(POLL_INTERVAL)
            for follower in self._followers:
                if (cause := follower.fault()) is not None:
                    self._fail(follower.rank, cause)

    def _fail(self, rank: int | None, cause: str) -> NoReturn:
        self._ending.acquire()
        try:
            if self.leave is None:
                _refuse(f"Could not start rank {rank}: {cause}")
            else:
                log.error(FAILURE, rank=rank, cause=cause)
        finally:
            self._exit(1)

    def _exit(self, status: int) -> NoReturn:
        try:
            for follower in self._followers:
                follower.process.kill()
            shutil.rmtree(self.folder, ignore_errors=True)
            if self.leave is not None:  # In a thread, because Redis may be away.
                leaving = threading.Thread(target=self.leave, daemon=True)
                leaving.start()
                leaving.join(_TIME_TO_LEAVE)
            for follower in self._followers:
                follower.process.wait(_TIME_TO_LEAVE)
        finally:
            os._exit(status)


def _refuse(message: str) -> None:
    """As the command line reports a `SetupError`."""
    print("Error:", *message.splitlines(), file=sys.__stderr__, flush=True)
