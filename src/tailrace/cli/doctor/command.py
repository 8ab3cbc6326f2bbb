"""`tailrace doctor`: the checks, in order, and their report."""

from __future__ import annotations

import json
import shutil
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

import click

from tailrace.cli.common.exits import FAILED
from tailrace.cli.common.options import Values
from tailrace.cli.common.terminal import escape_controls
from tailrace.cli.doctor.runner import Check, CheckRunner, Finding, Status
from tailrace.protocol.admin.problems import counted
from tailrace.version import version

_HERE = "tailrace.cli.doctor"
_TORCH = "install PyTorch again, with `pip install --force-reinstall torch`"
_KERNELS = "reinstall Tailrace to build its kernels again, or use --kernels reference"

CHECKS = (
    Check("redis", f"{_HERE}.host:redis", "check Redis, and --redis-url", crash="failure"),
    Check("data", f"{_HERE}.host:data", "choose another --data-dir"),
    Check("port", f"{_HERE}.host:port", "choose another --port or --host"),
    Check("torch", f"{_HERE}.host:pytorch", _TORCH, crash="failure"),
    Check("machine", f"{_HERE}.host:resources", _TORCH, needs="torch"),
    Check("cuda", f"{_HERE}.kernels:cuda", "check the driver, or use --device cpu", needs="torch"),
    Check("kernels", f"{_HERE}.kernels:load", _KERNELS, needs="torch", crash="failure"),
    Check("parity", f"{_HERE}.kernels:parity", _KERNELS, needs="kernels"),
    Check("model", f"{_HERE}.model:model", "check --model and its flags", needs="kernels"),
)
_SHARING = Check("sharing", f"{_HERE}.model:sharing", "serve fewer models", needs="kernels")

_COLOURS: dict[Status, str | None] = {
    "ok": "green",
    "skipped": None,
    "warning": "yellow",
    "failure": "red",
}
_COLUMN = 9
_NARROW = 60  # On a terminal with fewer columns, a message goes under its heading.


def run(values: Values, models: Sequence[Values], as_json: bool, timeout: float) -> int:
    """`models` has all the values of each worker. Returns the exit status."""
    checks = [(x, each) for x in CHECKS for each in (models if x.name == "model" else models[:1])]
    if len(models) > 1:
        checks.append((_SHARING, {**values, "models": models}))
    found = []
    with CheckRunner(values, timeout) as runner:
        for check, own in checks:
            entries: list[dict[str, object]] = []
            facts: dict[str, object] = {}
            for finding in runner.run(check, own):
                entry = asdict(finding)
                facts |= entry.pop("facts")
                entries.append({"check": check.name, **entry})
                if not as_json:
                    _show(check, finding)
            found += [entry | facts for entry in entries]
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
