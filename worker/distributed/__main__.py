"""A follower's process. It lasts as long as its parent, which on node 0 is rank 0."""

import contextlib
import ctypes
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

import structlog

from tailrace.logs import capture_output, configure_logging
from tailrace.protocol.errors import SetupError
from tailrace.worker.distributed.channel import Channel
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
    node, rank, parent, descriptor = map(int, arguments[:4])
    folder = Path(arguments[4])
    configure_logging("error")  # All else would repeat what rank 0 says.
    _leave_signals_to(parent)
    watched = parent, {"node": node} if node else {"rank": 0}, folder
    threading.Thread(target=_watch, args=watched, name="liveness", daemon=True).start()
    with capture_output():
        _follow(rank, descriptor, folder)


def _follow(rank: int, descriptor: int, folder: Path) -> NoReturn:
    try:
        from tailrace.worker.distributed.follower import follow

        follow(rank, Channel(descriptor), folder)
    except Exception as error:
        # If another rank's end is the cause, this lets that one be named.
        time.sleep(3 * POLL_INTERVAL)
        if not isinstance(error, SetupError):
            log.exception("a follower cannot go on", rank=rank)
        with contextlib.suppress(OSError):
            exit_note(folder, rank).write_text(cause_of(error))
    os._exit(1)  # An orderly exit would wait for collectives that will never end.


def _leave_signals_to(parent: int) -> None:
    def pass_on(*_: object) -> None:
        if os.getppid() == parent:
            os.kill(parent, DRAIN)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, pass_on)
    if sys.platform == "linux":  # Or a follower that is stopped would never see its parent go.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT.value)


def _watch(parent: int, name: dict[str, int], folder: Path) -> NoReturn:
    detector, cause = StopDetector(parent), "it has ended"
    while os.getppid() == parent:
        if detector.has_lasted():
            cause = "it was stopped"
            os.kill(parent, signal.SIGKILL)
            break
        time.sleep(POLL_INTERVAL)
    try:
        shutil.rmtree(folder, ignore_errors=True)
        log.error(FAILURE, **name, cause=cause)
    finally:
        os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1:])
