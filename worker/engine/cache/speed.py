"""What computing and loading have lately cost, so that the quicker of the two can be chosen."""

from __future__ import annotations

from collections.abc import Callable

Clock = Callable[[], float]

_HALF_LIFE = 30.0  # Seconds.
_SHORTEST_PREFILL = 64  # Tokens. A step with fewer mostly reads the weights.
_KEPT = 0.9  # Of the earlier steps' weight, at each new one.


class TransferCost:
    """The seconds that recent transfers took for each unit that they moved.

    The first `free` units count as having taken no time. So a small transfer, which is all
    latency, does not condemn a tier, and one that was slow is tried again as its record fades.
    """

    def __init__(self, free: float, clock: Clock) -> None:
        self._free = free
        self._clock = clock
        self._record = 0.0, 0.0, clock()  # One value, since other threads read it.

    def record(self, units: int, seconds: float) -> None:
        before, spent = self._faded()
        self._record = before + units, spent + seconds, self._clock()

    def of(self, units: float) -> float:
        moved, spent = self._faded()
        return units * spent / (moved + self._free)

    def _faded(self) -> tuple[float, float]:
        units, seconds, when = self._record
        weight = 0.5 ** ((self._clock() - when) / _HALF_LIFE)
        return units * weight, seconds * weight


class PrefillCost:
    """The seconds that recent steps took for each token of a prompt.

    The host may run ahead of the device, so time is counted from one wait for it to the next.
    """

    def __init__(self, tokens: int, seconds: float, clock: Clock) -> None:
        """Starts from one step of this size and duration."""
        self._tokens, self._seconds = float(tokens), seconds
        self._clock = clock
        self.restart()

    def restart(self) -> None:
        """The device has ended all the steps that were recorded."""
        self._since, self._all, self._prompts = self._clock(), 0, 0

    def record(self, tokens: int, sequences: int, *, waited: bool) -> None:
        self._all += tokens
        self._prompts += tokens - sequences
        if waited:
            if self._prompts >= max(_SHORTEST_PREFILL, self._all // 2):
                self._tokens = _KEPT * self._tokens + self._all
                self._seconds = _KEPT * self._seconds + self._clock() - self._since
            self.restart()

    def of(self, tokens: float) -> float:
        return tokens * self._seconds / self._tokens
