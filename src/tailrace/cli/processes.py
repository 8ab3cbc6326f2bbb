"""Child processes that cannot outlive this one."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Any

# Only the parent holds the other end of the guard's input, so `read` returns when the parent is
# gone, however it went. Unlike Linux's parent-death signal, this also works on macOS and reaches
# grandchildren.
_GUARD = ["/bin/sh", "-c", "read _; kill -s KILL 0"]


class ChildProcess:
    """A process in a group of its own, beside a guard that kills the group if we die.

    The terminal's Ctrl-C does not reach the group, which leaves the order of shutdown to us.
    """

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, process_group=self._guard.pid, **options
            )
        except BaseException:
            self._guard.communicate()
            raise

    @property
    def status(self) -> int | None:
        """None while it runs, then its exit status, or minus the signal that killed it."""
        return self._process.poll()

    def wait(self) -> int:
        return self._process.wait()

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        """End the process and all that it started."""
        if self._guard.returncode is None:  # Until it is reaped, its id names our group alone.
            with contextlib.suppress(ProcessLookupError, PermissionError):  # It holds only zombies.
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.communicate()
        self._process.wait()


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
