"""How many tokens are worth drafting, by what steps have been costing on this machine."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter
from itertools import accumulate, cycle, pairwise
from typing import NamedTuple

from tailrace.worker.engine.sequence import Sequence

_SIZES = (1, 2, 3, *(step << power for power in range(20) for step in (4, 5, 6)))  # In rows.
_FIRST_GUESS = 16  # Until steps say otherwise, reading the weights costs as much as so many rows.
# Variances of logarithms: of one measured pair, and of a slope when it is new, known, and at best.
_NOISE, _NEW, _KNOWN, _SUREST = 0.15**2, 0.15**2, 0.06**2, 0.03**2
_LEARNING_RATE = 0.2
_MARGIN = 1.03  # Drafts must promise this much, as neither odds nor costs are exact.
_PROBE_EVERY, _PROBE_EVERY_AT_FIRST = 32, 4


class StepTiming(NamedTuple):
    """The size of one step, and how long it took."""

    sequences: int
    rows: int
    seconds: float


class StepCostModel:
    """An estimate of what a step of so many rows costs, relative to a step of one.

    It is learnt from pairs of neighbouring steps. The machine's load and the contexts' lengths
    change a step's time far more than one row does, but are nearly the same for both of a pair.
    """

    def __init__(self) -> None:
        # The logarithm of how much the cost grows from each size to the next.
        self._slopes = [
            math.log((_FIRST_GUESS + more) / (_FIRST_GUESS + fewer))
            for fewer, more in pairwise(_SIZES)
        ]
        self._levels = list(accumulate(self._slopes, initial=0.0))
        self._variances = [_NEW] * len(self._slopes)
        self._overhead = 0.0  # What the proposer takes to draft one token of one sequence.
        self._latest: StepTiming | None = None
        self._since_probe = 0
        self._probes = cycle(("more", "none", "more", "fewer"))

    def cost(self, rows: int) -> float:
        index, part = _locate(rows)
        return math.exp(self._levels[index] + part * self._slopes[index])

    def plan(self, odds: dict[Sequence, list[float]], rows: int, room: int) -> dict[Sequence, int]:
        """Draft lengths, up to `room` in all, that give a step of `rows` most tokens a second."""
        guesses = [
            (chance, depth, sequence)
            for sequence, chances in odds.items()
            for depth, chance in enumerate(chances, 1)
        ]
        guesses.sort(key=lambda guess: guess[0], reverse=True)
        del guesses[room:]
        overhead = self._overhead * self.cost(len(odds))
        best, best_yield = 0, _MARGIN * rows / self.cost(rows)
        tokens, deepest, size = float(rows), 0, _size_after(rows)
        for count, (chance, depth, _) in enumerate(guesses, 1):
            tokens += chance
            deepest = max(deepest, depth)
            if rows + count == size or count == len(guesses):
                size = _size_after(size)
                found = tokens / (self.cost(rows + count) + overhead * deepest)
                if found > best_yield:
                    best, best_yield = count, found
        return Counter(sequence for _, _, sequence in guesses[: self._vary(rows, best)])

    def _vary(self, rows: int, best: int) -> int:
        """Now and then another length is tried, as steps of one size teach nothing."""
        self._since_probe += 1
        is_known = max(self._variances[_locate(rows)[0] : _locate(rows + best)[0] + 1]) < _KNOWN
        if self._since_probe < (_PROBE_EVERY if is_known else _PROBE_EVERY_AT_FIRST):
            return best
        self._since_probe = 0
        if (probe := next(self._probes)) == "more" or not best:
            return _size_after(rows + best) - rows
        return 0 if probe == "none" else max(0, _SIZES[_locate(rows + best - 1)[0]] - rows)

    def record_step(self, timing: StepTiming) -> None:
        """A Kalman filter: of the slopes between two sizes, the least certain are moved most."""
        before, self._latest = self._latest, timing
        if before is None or before.sequences != timing.sequences or before.rows == timing.rows:
            return
        small, large = sorted((before, timing))
        expected = self.cost(large.rows) / self.cost(small.rows)
        residual = math.log(large.seconds / small.seconds / expected)
        low, high = sum(_locate(small.rows)), sum(_locate(large.rows))
        shares = {i: min(high, i + 1) - max(low, i) for i in range(int(low), math.ceil(high))}
        variance = _NOISE + sum(self._variances[i] * share**2 for i, share in shares.items())
        limit = 2 * math.sqrt(variance)  # One step that was interrupted must not teach much.
        for index, share in shares.items():
            gain = self._variances[index] * share / variance
            change = gain * max(-limit, min(residual, limit))
            self._slopes[index] = max(0.0, self._slopes[index] + change)
            self._variances[index] = max(_SUREST, self._variances[index] * (1 - gain * share))
        self._levels = list(accumulate(self._slopes, initial=0.0))

    def record_drafting(self, sequences: int, depth: int, seconds: float) -> None:
        if (step := self._latest) is not None:
            cost = seconds / depth / self.cost(sequences) / (step.seconds / self.cost(step.rows))
            # Now and then a proposer has a whole prompt to catch up on.
            self._overhead += _LEARNING_RATE * (
                min(cost, 2 * self._overhead + 0.1) - self._overhead
            )


def _size_after(rows: int) -> int:
    return _SIZES[_locate(rows)[0] + 1]


def _locate(rows: int) -> tuple[int, float]:
    """The size at or below, and how far it is from there to the next."""
    index = min(bisect_right(_SIZES, rows), len(_SIZES) - 1) - 1
    return index, min(1.0, (rows - _SIZES[index]) / (_SIZES[index + 1] - _SIZES[index]))
