"""What a check reports."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "skipped", "warning", "failure"]

COMPILING = 1800.0  # Seconds.


@dataclass(frozen=True)
class Finding:
    status: Status  # A failure is what would stop `serve`.
    message: str
    remedy: str | None = None

    @staticmethod
    def of(status: Status, problem: object) -> Finding:
        """From one of our errors or warnings, which give a cause, a semicolon and a remedy."""
        text = " ".join(str(problem).split())
        # A library's words are quoted in brackets, and may hold a semicolon of their own.
        cause, *remedy = re.split(r"; (?![^(]*\))", text, maxsplit=1)
        return Finding(status, cause, remedy[0] if remedy else None)


@dataclass(frozen=True)
class MoreTime:
    """Yielded before work that may outlast a check's timeout."""

    seconds: float


Findings = Iterator[Finding | MoreTime]
