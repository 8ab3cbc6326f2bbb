"""Runs checks in another process, so that one that crashes or hangs is itself a finding.

The checks, in order, and their report.
"""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Self
from urllib.parse import unquote

import click

from tailrace.cli.common.exits import FAILED
from tailrace.cli.common.options import Values
from tailrace.cli.common.terminal import escape_controls
from tailrace.cli.doctor.findings import Finding, MoreTime, Status
from tailrace.cli.serve.supervisor import ChildProcess, describe_exit
from tailrace.protocol.admin.reader import counted
from tailrace.protocol.errors import SetupError
from tailrace.version import version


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


_HERE = "tailrace.cli.doctor"
_TORCH = "install PyTorch again, with `pip install --force-reinstall torch`"
_KERNELS = "reinstall Tailrace to build its kernels again, or use --kernels reference"

CHECKS = (
    Check("redis", f"{_HERE}.host:redis", "check Redis, and --redis-url", crash="failure"),
    Check("data", f"{_HERE}.host:data", "choose another --data-dir"),
    Check("port", f"{_HERE}.host:port", "choose another --port or --host"),
    Check("torch", f"{_HERE}.machine:pytorch", _TORCH, crash="failure"),
    Check("machine", f"{_HERE}.machine:resources", _TORCH, needs="torch"),
    Check("cuda", f"{_HERE}.gpu:cuda", "check the driver, or use --device cpu", needs="torch"),
    Check("kernels", f"{_HERE}.kernels:load", _KERNELS, needs="torch", crash="failure"),
    Check("parity", f"{_HERE}.kernels:parity", _KERNELS, needs="kernels"),
    Check("model", f"{_HERE}.model:model", "check --model and its flags", needs="kernels"),
)

_COLOURS: dict[Status, str | None] = {
    "ok": "green",
    "skipped": None,
    "warning": "yellow",
    "failure": "red",
}
_COLUMN = 9
_NARROW = 60  # On a terminal with fewer columns, a message goes under its heading.


def run(values: Values, as_json: bool, timeout: float) -> int:
    """Returns the exit status."""
    found = []
    with CheckRunner(values, timeout) as examiner:
        for check in CHECKS:
            for finding in examiner.examine(check):
                found.append({"check": check.name, **asdict(finding)})
                if not as_json:
                    _show(check, finding)
    counts = Counter(entry["status"] for entry in found)
    if as_json:
        report = {"version": version(), "ok": not counts["failure"], "findings": found}
        click.echo(json.dumps(report, indent=2))
    else:
        click.echo(f"\n{_verdict(counts['failure'], counts['warning'])}")
    return FAILED if counts["failure"] else 0


def _show(check: Check, finding: Finding) -> None:
    width = shutil.get_terminal_size((10_000, 0)).columns
    margin = " " * (2 if width < _NARROW else 2 * _COLUMN)
    wrapper = textwrap.TextWrapper(
        width, margin, margin, break_long_words=False, break_on_hyphens=False
    )
    status = click.style(finding.status.ljust(_COLUMN), fg=_COLOURS[finding.status])
    message = wrapper.fill(escape_controls(finding.message))
    if width < _NARROW:
        click.echo(f"{status}{check.name}\n{message}")
    else:
        click.echo(f"{status}{check.name.ljust(_COLUMN)}{message.lstrip()}")
    if finding.remedy:
        click.echo(wrapper.fill(escape_controls(f"Remedy: {finding.remedy}")))


def _verdict(failures: int, warnings: int) -> str:
    aside = f" ({counted(warnings, 'warning')})" if warnings else ""
    if failures:
        return f"{counted(failures, 'problem')} would stop `tailrace serve`{aside}."
    return f"No check failed{aside}."
