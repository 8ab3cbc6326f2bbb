"""Bounds the processor time that requests take beside the engine, and stops abandoned work.

Time is counted by the processor's clocks, so a pause of the process is nobody's fault.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar

_CHECK_EVERY = 0.005  # Seconds.

_current: ContextVar[WorkBudget | None] = ContextVar("budget", default=None)


class Cancelled(BaseException):
    """Nobody waits for the work. It is no `Exception`, as templates and readers swallow those."""


class OutOfTime(BaseException):
    """The work has used all of its budget."""


class WorkBudget:
    """The terms on which a thread works for one request. `checkpoint` enforces them."""

    def __init__(
        self,
        is_cancelled: Callable[[], bool],
        seconds: float = math.inf,
        charge: Callable[[float], None] = lambda seconds: None,
        must_wait: Callable[[], bool] = lambda: False,
    ) -> None:
        self._is_cancelled = is_cancelled
        self._left = seconds
        self._charge = charge
        self._must_wait = must_wait
        self._counted = self._next_check = 0.0

    def __enter__(self) -> None:
        self._counted = time.thread_time()
        self._next_check = time.monotonic() + _CHECK_EVERY
        self._token = _current.set(self)

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)
        self._count(0.0)

    def check(self, elsewhere: float) -> None:
        if not elsewhere and time.monotonic() < self._next_check:
            return
        self._count(elsewhere)
        if self._left < 0:
            raise OutOfTime
        while not self._is_cancelled():
            if not self._must_wait():
                self._next_check = time.monotonic() + _CHECK_EVERY
                return
            time.sleep(4 * _CHECK_EVERY)
        raise Cancelled

    def _count(self, elsewhere: float) -> None:
        before, self._counted = self._counted, time.thread_time()
        spent = self._counted - before + elsewhere
        self._left -= spent
        self._charge(spent)


def checkpoint(elsewhere: float = 0.0) -> None:
    """Where work under a `WorkBudget` may wait or be stopped, so call it with no lock held.

    `elsewhere` is time that another process has spent on the request.
    """
    if budget := _current.get():
        budget.check(elsewhere)


class CpuShares:
    """A token bucket of processor time for each owner. Threads may share it."""

    def __init__(self, share: float, burst: float) -> None:
        """An owner may take `burst` seconds at once, and then `share` of one core."""
        self._share = share
        self._refill = burst / share  # Seconds.
        self._full_at: dict[str, float] = {}
        self._lock = threading.Lock()

    @property
    def owners(self) -> list[str]:
        """All who may be overdrawn."""
        return list(self._full_at)

    def charge(self, owner: str, seconds: float) -> None:
        with self._lock:
            now = time.monotonic()
            if owner not in self._full_at:
                self._full_at = {name: at for name, at in self._full_at.items() if at > now}
            self._full_at[owner] = max(now, self._full_at.get(owner, now)) + seconds / self._share

    def is_overdrawn(self, owner: str) -> bool:
        return self._full_at.get(owner, 0.0) > time.monotonic() + self._refill
