"""What a run reports about itself, as it is stored in Redis.

A run is `tailrace batch run`, or a Python client's `run`. It sends its lines a few thousand at a
time, so only it knows their total and how it ended. Every API key sees these reports, so they hold
no text of a user's, not even a file's name.
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

RUN_FORMAT = 1

RunStatus = Literal["in_progress", "completed", "cancelled", "failed"]


class RunProgress(Struct, frozen=True, kw_only=True):
    total: int
    done: int  # Failed lines included.
    failed: int
    may_grow: bool = False  # The lines come from an iterator that has not ended.


class RunReport(Struct, frozen=True, kw_only=True):
    format: int = RUN_FORMAT
    status: RunStatus
    reason: str | None
    progress: RunProgress
    age: float  # Seconds since the run began. Its own clock need not agree with Redis's.
