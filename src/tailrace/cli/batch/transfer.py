"""Send the lines that are missing, write down what comes back, and show how far the run is."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections import deque
from datetime import timedelta
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from tailrace.cli.batch.files import OutputFiles
from tailrace.cli.serve.supervisor import Supervisor
from tailrace.client.inbox import BatchResult, InboxClient
from tailrace.client.runs import ResultReader, RunReporter, SendWindow
from tailrace.protocol.errors import SetupError
from tailrace.protocol.reports import RunProgress

_TICK = 0.1  # Seconds, as are the rest.
_CHECK_INTERVAL = 1.0
_STALLED_AFTER = 5.0
_SLOW_AFTER = 60.0
_REMIND_AFTER = 300.0
_LINE_INTERVAL = 10.0
_SAMPLES = 120  # One a second. Rates are taken over them.


class _ProgressSample(NamedTuple):
    time: float
    lines: int
    tokens: int


class ProgressDisplay(contextlib.ExitStack):
    """A progress bar on a terminal, and a line now and then anywhere else."""

    def __init__(self, files: OutputFiles) -> None:
        super().__init__()
        self.last_result_at = self._printed_at = time.monotonic()
        self._files = files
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
        self._task = self._bar.add_task("", total=files.total)
        if self._console.is_interactive:
            self.enter_context(self._bar)

    def count(self, results: list[BatchResult]) -> None:
        for result in results:
            self.last_result_at = time.monotonic()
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
        return _ProgressSample(time.monotonic(), self._files.done, self._tokens)

    def _summary(self, now: _ProgressSample) -> str:
        files, then = self._files, self._samples[0]
        seconds = max(now.time - then.time, 1e-3)
        parts = [f"{now.lines:,}/{files.total:,} lines"]
        if files.failed:
            parts.append(f"{files.failed:,} failed")
        parts.append(f"{(now.tokens - then.tokens) / seconds:,.0f} tokens/s")
        if lines := now.lines - then.lines:
            parts.append(f"{timedelta(seconds=round(files.missing * seconds / lines))} left")
        return ", ".join(parts)


class InboxTransfer:
    """One run's exchange with the inbox, which also says what the run is waiting for."""

    def __init__(
        self, files: OutputFiles, display: ProgressDisplay, redis_url: str, cell: str
    ) -> None:
        self._files = files
        self._display = display
        self._cell = cell
        self._inbox = InboxClient(redis_url, cell, patience=math.inf)
        self._window = SendWindow(self._inbox)
        self._batch = self._window.name  # The one whose results are awaited.
        self._obstacle: str | None = None
        self._checked_at = 0.0
        self._reported_at: dict[str, float] = {}

    async def run(self, supervisor: Supervisor) -> None:
        sending = asyncio.create_task(self._send_and_report())
        try:
            while not (await asyncio.wait([sending], timeout=_TICK))[0]:
                supervisor.check()
                self._display.refresh()
                self._report_obstacle()
            sending.result()
        finally:
            sending.cancel()
            await asyncio.wait([sending])
            await self._inbox.try_to_cancel(self._batch)
            await self._inbox.close()

    async def _send_and_report(self) -> None:
        reporter = RunReporter(self._inbox, self._window.name, self._progress)
        async with reporter:
            try:
                await self._send()
            except SetupError:
                reporter.failure = "Its input changed while it was read"
                raise

    def _progress(self) -> RunProgress:
        """It counts the whole file, including what earlier runs have done."""
        files = self._files
        return RunProgress(total=files.total, done=files.done, failed=files.failed)

    async def _send(self) -> None:
        files, window = self._files, self._window
        if files.earlier and files.resumes:
            await self._collect(files.earlier.batch)
        elif files.earlier:
            await self._inbox.cancel(files.earlier.batch)
        self._batch = window.name
        files.begin(window.name)
        await window.open()
        for line in files.missing_lines():
            if line is None:
                await asyncio.sleep(0)
                continue
            window.add(line)
            while not window.has_room:
                await self._take(await window.exchange())
        while window:
            await self._take(await window.exchange())

    async def _collect(self, batch: str) -> None:
        """Collect the results of an earlier run, whose lines went on after it was killed."""
        self._batch = batch
        reader = ResultReader(self._inbox, batch, count=None, delete=True)
        while not reader.is_over:
            page = await reader.next_page()
            await self._take([result for result in page if result.response])
            await reader.release(len(page))

    async def _take(self, results: list[BatchResult]) -> None:
        self._files.record(results)
        self._display.count(results)
        now = time.monotonic()
        if now - self._display.last_result_at < _STALLED_AFTER:
            self._obstacle = None
        elif now - self._checked_at > _CHECK_INTERVAL:
            self._obstacle, self._checked_at = await self._find_obstacle(), now

    async def _find_obstacle(self) -> str | None:
        if self._window.is_blocked:
            return f"{self._inbox.where} is full"
        backlog = (await self._inbox.look(self._batch)).backlog
        if backlog.inbox and not backlog.unfinished:
            return f"no gateway is taking lines; is one running for the cell {self._cell!r}?"
        if backlog.unfinished and not await self._inbox.count_workers():
            return "no worker is running"
        if time.monotonic() - self._display.last_result_at > _SLOW_AFTER:
            return "no result for a minute; answers are long, or a gateway or model is busy or away"
        return None

    def _report_obstacle(self) -> None:
        obstacle, now = self._inbox.trouble or self._obstacle, time.monotonic()
        if obstacle and now - self._reported_at.get(obstacle, -math.inf) > _REMIND_AFTER:
            self._reported_at[obstacle] = now
            self._display.say(f"Waiting: {obstacle}")
