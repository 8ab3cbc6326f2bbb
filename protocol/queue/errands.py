"""Calls to a shard that hold up their caller only while that shard answers promptly."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any, NamedTuple

import structlog

log = structlog.get_logger()


class Errand(NamedTuple):
    """A call that is under way, or done."""

    future: futures.Future[Any]
    deadline: float  # Until when it is worth waiting for.

    @property
    def is_expected(self) -> bool:
        """Whether `wait` would wait."""
        return not self.future.done() and time.monotonic() < self.deadline

    def wait(self) -> bool:
        """Returns whether it is done."""
        if self.is_expected:
            futures.wait([self.future], self.deadline - time.monotonic())
        return self.future.done()


class ErrandThread:
    """A thread that makes calls in order. After one that was slow, nobody waits for the next."""

    def __init__(self, name: str, patience: float) -> None:
        self._thread = futures.ThreadPoolExecutor(1, name)
        self._patience = patience
        self._is_prompt = True
        self._last: Errand | None = None

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.future.done()

    def start(self, call: Callable[..., object], *arguments: object) -> Errand:
        """Its result is `None` if it raises."""
        is_stuck = self._last is not None and self.is_busy and not self._last.is_expected
        patience = self._patience if self._is_prompt and not is_stuck else 0.0
        future = self._thread.submit(self._run, call, *arguments)
        self._last = errand = Errand(future, time.monotonic() + patience)
        return errand

    def replace(self, call: Callable[..., object], *arguments: object) -> Errand:
        """Like `start`, but drops the call before if it has not begun, so that none pile up."""
        if self._last and self._last.future.cancel():
            self._is_prompt = False
        return self.start(call, *arguments)

    def _run(self, call: Callable[..., object], *arguments: object) -> object:
        started = time.monotonic()
        try:
            return call(*arguments)
        except Exception:
            log.exception("a call to a shard failed")
            return None
        finally:
            self._is_prompt = time.monotonic() < started + self._patience


def wait_for_all(errands: Iterable[Errand], seconds: float) -> None:
    """For calls that matter more than the caller's time, however slow their shards have been."""
    futures.wait([errand.future for errand in errands], seconds)
