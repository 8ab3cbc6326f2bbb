"""What a worker adds to its model's totals."""

from __future__ import annotations

import functools
from bisect import bisect_left
from collections.abc import Sequence

from tailrace.protocol.events import (
    Accepted,
    Done,
    Event,
    Failed,
    Finish,
    Pooled,
    Terminal,
    Text,
    Tokens,
)
from tailrace.protocol.metrics.totals import (
    BOUNDS,
    KINDS,
    MICROSECONDS,
    RequestKind,
    bucket_fields,
    sum_field,
)


class JobUsage:
    """A job's token counts, kept up as its records are made.

    The amounts travel with their records, and count only when Redis appends those. So a repeated
    commit, a worker that has lost its claim, and a replay after a takeover all count nothing.
    """

    def __init__(self) -> None:
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self.outcome = ""  # One of `OUTCOMES`, once the job has ended.
        self._job: Accepted | None = None

    def add(self, events: Sequence[Event]) -> str:
        """Count one record. Returns names and amounts, as commit.lua reads them."""
        entry, tokens, read, cached = "", 0, 0, 0
        for event in events:
            if type(event) is Text:
                continue
            if type(event) is Tokens:
                tokens += len(event.ids)
                # As in `usage`, a prompt counts once, however many choices it has.
                if event.cached_tokens and self._job and event.choice % self._job.n == 0:
                    cached += event.cached_tokens
            elif type(event) is Pooled and self._job:  # A job that ends early pays for its part.
                read += len(self._job.prompts[event.index])
                cached += event.cached_tokens
            elif type(event) is Finish and (event.malformed or event.undeclared):
                entry += f"malformed_calls {event.malformed} undeclared_calls {event.undeclared} "
            elif type(event) is Accepted:
                self._job = event
            elif isinstance(event, Terminal):
                self.outcome = _outcome(event)
        if not (read or self.prompt_tokens) and self._job and (tokens or type(events[-1]) is Done):
            read = sum(map(len, self._job.prompts))
        if cached:
            self.cached_tokens += cached
            entry += f"cached_tokens {cached} "
        if read:
            self.prompt_tokens += read
            entry += f"prompt_tokens {read} "
        if tokens:
            entry += "generated_tokens 1 " if tokens == 1 else f"generated_tokens {tokens} "
            if not self.generated_tokens:
                entry += "first 1 "
            self.generated_tokens += tokens
        return entry


@functools.lru_cache(maxsize=256)
def plain_tokens(entries: str) -> int | None:
    """How many generated tokens these entries of `JobUsage.add` count, if they count no more."""
    words = entries.split()
    return sum(map(int, words[1::2])) if set(words[::2]) <= {"generated_tokens"} else None


def _outcome(last: Terminal) -> str:
    if isinstance(last, Failed):
        return "rejected" if last.status < 500 else "failed"
    return "completed" if isinstance(last, Done) else "answered"


class InterTokenLatency:
    """A histogram of the time between tokens. The loop observes, and the heartbeat reads it."""

    def __init__(self) -> None:
        self._counts = {kind: [0] * (len(BOUNDS) + 1) for kind in KINDS}
        self._sums = dict.fromkeys(KINDS, 0)

    def observe(self, kind: RequestKind, seconds: float, tokens: int) -> None:
        """Each of `tokens` took this long."""
        gap = int(seconds * MICROSECONDS)
        self._counts[kind][bisect_left(BOUNDS, gap)] += tokens
        self._sums[kind] += gap * tokens

    def fields(self) -> dict[str, int]:
        fields = {sum_field("inter_token", kind): total for kind, total in self._sums.items()}
        for kind, counts in self._counts.items():
            fields.update(zip(bucket_fields("inter_token", kind), counts, strict=True))
        return fields
