"""How far a run is: a bar on a terminal, and a line now and then anywhere else."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from datetime import timedelta
from typing import NamedTuple, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from tailrace.cli.batch.files import OutputFiles
from tailrace.client.inbox import BatchResult

_LINE_INTERVAL = 10.0  # Seconds.
_SAMPLES = 120  # One a second. Rates are taken over them.


class _ProgressSample(NamedTuple):
    time: float
    lines: int
    tokens: int


class ProgressDisplay(contextlib.AbstractContextManager["ProgressDisplay"]):
    def __init__(self, ledger: OutputFiles) -> None:
        self.moved_at = self._printed_at = time.monotonic()
        self._ledger = ledger
        self._tokens = 0
        self._samples = deque([self._sample()], maxlen=_SAMPLES)
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._bar = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            auto_refresh=False,
            transient=True,
        )
        self._task = self._bar.add_task("", total=ledger.total)

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console.is_interactive:
            self._bar.stop()

    def count(self, results: list[BatchResult]) -> None:
        for result in results:
            self.moved_at = time.monotonic()
            if result.ok and result.response:
                usage = result.response["body"].get("usage") or {}
                self._tokens += usage.get("completion_tokens") or usage.get("output_tokens") or 0

    def say(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def refresh(self) -> None:
        now = self._sample()
        if now.time - self._samples[-1].time >= 1:
            self._samples.append(now)
        if self._console.is_interactive:
            summary = self._summary(now)
            self._bar.update(self._task, completed=now.lines, description=summary, refresh=True)
        elif now.time - self._printed_at >= _LINE_INTERVAL:
            self._printed_at = now.time
            self.say(self._summary(now))

    def _sample(self) -> _ProgressSample:
        return _ProgressSample(
            time.monotonic(), self._ledger.total - self._ledger.missing, self._tokens
        )

    def _summary(self, now: _ProgressSample) -> str:
        ledger, then = self._ledger, self._samples[0]
        seconds = max(now.time - then.time, 1e-3)
        parts = [f"{now.lines:,}/{ledger.total:,} lines"]
        if ledger.failed:
            parts.append(f"{ledger.failed:,} failed")
        parts.append(f"{(now.tokens - then.tokens) / seconds:,.0f} tokens/s")
        if lines := now.lines - then.lines:
            parts.append(f"{timedelta(seconds=round(ledger.missing * seconds / lines))} left")
        return ", ".join(parts)
