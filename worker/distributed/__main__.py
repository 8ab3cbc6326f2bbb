"""A follower's process. It lasts as long as rank 0, which is its parent, and no longer."""

import contextlib
import ctypes
import os
import shutil
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import structlog

from tailrace.logs import capture_output, configure_logging
from tailrace.protocol.errors import SetupError
from tailrace.worker.distributed.liveness import (
    DRAIN,
    FAILURE,
    POLL_INTERVAL,
    StopDetector,
    cause_of,
    exit_note,
)

_PR_SET_PDEATHSIG = 1

log = structlog.get_logger()


def main(arguments: list[str]) -> NoReturn:
    rank, leader, descriptor = map(int, arguments[:3])
    folder = Path(arguments[3])
    configure_logging("error")  # All else would repeat what rank 0 says.
    _leave_signals_to(leader)
    threading.Thread(target=_watch, args=(leader, folder), name="liveness", daemon=True).start()
    with capture_output():
        _follow(rank, descriptor, folder)


def _follow(rank: int, descriptor: int, folder: Path) -> NoReturn:
    try:
        from tailrace.worker.distributed.follower import follow

        follow(rank, Connection(descriptor), folder)
    except Exception as error:
        # If another rank's end is the cause, this lets that one be named.
        time.sleep(3 * POLL_INTERVAL)
        if not isinstance(error, SetupError):
            log.exception("a follower cannot go on", rank=rank)
        with contextlib.suppress(OSError):
            exit_note(folder, rank).write_text(cause_of(error))
    os._exit(1)  # An orderly exit would wait for collectives that will never end.


def _leave_signals_to(leader: int) -> None:
    def pass_on(*_: object) -> None:
        if os.getppid() == leader:
            os.kill(leader, DRAIN)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, pass_on)
    if sys.platform == "linux":  # Or a follower that is stopped would never see rank 0 go.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT.value)


def _watch(leader: int, folder: Path) -> NoReturn:
    detector, cause = StopDetector(leader), "it has ended"
    while os.getppid() == leader:
        if detector.has_lasted():
            cause = "it was stopped"
            os.kill(leader, signal.SIGKILL)
            break
        time.sleep(POLL_INTERVAL)
    try:
        shutil.rmtree(folder, ignore_errors=True)
        log.error(FAILURE, rank=0, cause=cause)
    finally:
        os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1:])
