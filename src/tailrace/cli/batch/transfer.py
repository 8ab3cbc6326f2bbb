"""Sending the lines that are missing, and writing down what comes back."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections import deque
from datetime import timedelta
from typing import NamedTuple, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from tailrace.cli.batch.files import OutputFiles
from tailrace.cli.serve.supervisor import Supervisor
from tailrace.client.inbox import BatchResult, InboxClient
from tailrace.client.runs import ResultReader, RunReporter, SendWindow
from tailrace.protocol.errors import SetupError
from tailrace.protocol.reports import RunProgress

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


_TICK = 0.1  # Seconds, as are the rest.
_LOOK_INTERVAL = 1.0
_STALLED_AFTER = 5.0
_SLOW_AFTER = 60.0
_REMIND_AFTER = 300.0


class Transfer:
    def __init__(
        self, ledger: OutputFiles, display: ProgressDisplay, redis_url: str, cell: str
    ) -> None:
        self._ledger = ledger
        self._display = display
        self._cell = cell
        self._link = InboxClient(redis_url, cell, patience=math.inf)
        self._window = SendWindow(self._link)
        self._batch = self._window.name  # The one whose results are awaited.
        self._obstacle: str | None = None
        self._looked_at = 0.0
        self._told_at: dict[str, float] = {}

    async def run(self, supervisor: Supervisor) -> None:
        moving = asyncio.create_task(self._move_and_report())
        try:
            while not (await asyncio.wait([moving], timeout=_TICK))[0]:
                supervisor.check()
                self._display.refresh()
                self._tell_obstacle()
            moving.result()
        finally:
            moving.cancel()
            await asyncio.wait([moving])
            await self._link.try_to_cancel(self._batch)
            await self._link.close()

    async def _move_and_report(self) -> None:
        reporter = RunReporter(self._link, self._window.name, self._progress)
        async with reporter:
            try:
                await self._move()
            except SetupError:
                reporter.failure = "Its input changed while it was read"
                raise

    def _progress(self) -> RunProgress:
        """Of the whole file, with what earlier runs have done."""
        ledger = self._ledger
        return RunProgress(
            total=ledger.total, done=ledger.total - ledger.missing, failed=ledger.failed
        )

    async def _move(self) -> None:
        ledger, window = self._ledger, self._window
        if ledger.earlier and ledger.resumes:
            await self._collect(ledger.earlier.batch)
        elif ledger.earlier:
            await self._link.cancel(ledger.earlier.batch)
        self._batch = window.name
        ledger.begin(window.name)
        await window.open()
        for line in ledger.missing_lines():
            if line is None:
                await asyncio.sleep(0)
                continue
            window.add(line)
            while not window.has_room:
                await self._take(await window.exchange())
        while window:
            await self._take(await window.exchange())

    async def _collect(self, batch: str) -> None:
        """The lines of a run that was killed have gone on without it."""
        self._batch = batch
        pages = ResultReader(self._link, batch, count=None, delete=True)
        while not pages.is_over:
            page = await pages.turn()
            await self._take([result for result in page if result.response])
            await pages.release(len(page))

    async def _take(self, results: list[BatchResult]) -> None:
        self._ledger.record(results)
        self._display.count(results)
        now = time.monotonic()
        if now - self._display.moved_at < _STALLED_AFTER:
            self._obstacle = None
        elif now - self._looked_at > _LOOK_INTERVAL:
            self._obstacle, self._looked_at = await self._find_obstacle(), now

    async def _find_obstacle(self) -> str | None:
        if self._window.is_blocked:
            return f"{self._link.where} is full"
        backlog = (await self._link.look(self._batch)).backlog
        if backlog.inbox and not backlog.unfinished:
            return f"no gateway is taking lines; is one running for the cell {self._cell!r}?"
        if backlog.unfinished and not await self._link.count_workers():
            return "no worker is running"
        if time.monotonic() - self._display.moved_at > _SLOW_AFTER:
            return "no result for a minute; answers are long, or a gateway or model is busy or away"
        return None

    def _tell_obstacle(self) -> None:
        obstacle, now = self._link.trouble or self._obstacle, time.monotonic()
        if obstacle and now - self._told_at.get(obstacle, -math.inf) > _REMIND_AFTER:
            self._told_at[obstacle] = now
            self._display.say(f"Waiting: {obstacle}")
