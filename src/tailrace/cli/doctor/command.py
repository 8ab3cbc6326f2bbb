"""Runs checks in another process, so that one that crashes or hangs is itself a finding."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self
from urllib.parse import unquote

from tailrace.cli.doctor.findings import Finding, MoreTime, Status
from tailrace.cli.options import Values
from tailrace.cli.processes import ChildProcess, describe_exit
from tailrace.protocol.errors import SetupError


@dataclass(frozen=True)
class Check:
    name: str
    function: str  # As `module:name`, so that only the child imports it.
    remedy: str  # If it crashes.
    needs: str | None = None  # A check that must have run to its end with no failure.
    crash: Status = "warning"  # A failure where `serve` does the very same.


class CheckRunner:
    """One child serves check after check, since importing torch takes seconds."""

    def __init__(self, values: Values, timeout: float) -> None:
        self._values = values
        self._timeout = timeout
        self._passed: set[str] = set()
        self._child: ChildProcess | None = None
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def examine(self, check: Check) -> Iterator[Finding]:
        if check.needs and check.needs not in self._passed:
            yield Finding("skipped", f"Needs the {check.needs} check to pass")
            return
        child = self._child or self._start()
        sound, patience = True, self._timeout
        try:
            self._link.send((check.function, dict(self._values)))
            while self._link.poll(patience):
                match self._link.recv():
                    case None:
                        self._passed |= {check.name} if sound else set()
                        return
                    case MoreTime(seconds):
                        patience = self._timeout + seconds
                    case Finding() as finding:
                        sound = sound and finding.status != "failure"
                        # What the product logs does not always come with a remedy.
                        bare = finding.status in ("warning", "failure") and not finding.remedy
                        yield replace(finding, remedy=check.remedy) if bare else finding
                    case str(exception):
                        yield self._crash(check, f"raised {exception}")
                        return
            # A slow disk looks the same, and `serve` would wait for that.
            remedy = f"raise --check-timeout, or {check.remedy}"
            fault = Finding("warning", f"The check gave no answer in {patience:g} s", remedy)
        except (EOFError, OSError):
            fault = self._crash(check, f"{describe_exit(child.wait())}{self._last_words()}")
        self._stop()
        yield fault

    def _start(self) -> ChildProcess:
        self._link, theirs = multiprocessing.Pipe()
        self._resources.enter_context(self._link)
        try:
            self._output = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        except OSError as error:  # `serve` needs one too.
            raise SetupError("No temporary file can be written; set TMPDIR to a folder") from error
        with theirs:
            self._child = ChildProcess(
                [sys.executable, "-P", "-m", "tailrace.cli.doctor.child", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdout=self._output,
                stderr=self._output,
            )
        self._resources.callback(self._child.kill)
        return self._child

    def _stop(self) -> None:
        self._resources.close()
        self._child = None

    def _last_words(self) -> str:
        self._output.seek(0)
        line = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f" after printing: {line}" if line else ""

    def _crash(self, check: Check, what: str) -> Finding:
        """These words are not ours, and may quote anything."""
        for secret in sorted(filter(None, self._secrets()), key=len, reverse=True):
            what = what.replace(secret, "***")
        return Finding(check.crash, f"The check {' '.join(what.split())[:400]}", check.remedy)

    def _secrets(self) -> Iterator[str]:
        url = self._values.get("redis_url", "")
        credentials = url.partition("://")[2].rpartition("@")[0]
        for password in (credentials.partition(":")[2], *re.findall(r"password=([^&]*)", url)):
            yield from (password, unquote(password))
        yield from self._values.get("api_keys", ())
        yield os.environ.get("HF_TOKEN", "")
