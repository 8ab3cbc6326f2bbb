"""What a step asks of a back end's sampler, and what it gets back.

`reference.sampling` defines every result.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

NO_TOKEN = -1
"""Drawn from a row that holds NaN or +inf, or nothing but -inf."""

LOWEST_LOGPROB = -9999.0  # JSON has no -inf, and this is what OpenAI sends for it.


class Draw(NamedTuple):
    """How to pick one token from one row of logits."""

    key: int  # Unsigned, 64 bits.
    temperature: float = 0.0  # 0 takes the first of the highest logits.
    top_k: int = 0  # 0 is no limit.
    top_p: float = 1.0
    min_p: float = 0.0


class Penalty(NamedTuple):
    """A change to one token's logit: divide it (multiply, unless it is positive), then add."""

    token: int
    divisor: float
    offset: float


class Penalties:
    """One sequence's `Penalty` for each token that has one, in columns.

    A device may keep a copy. What `changes` has gained since it last looked is all that it needs.
    """

    def __init__(self) -> None:
        self.tokens = array("q")
        self.divisors = array("f")
        self.offsets = array("f")
        self.changes = array("q")  # Indices into the columns, in the order that they were set.
        self._entries: dict[int, int] = {}

    def set(self, token: int, divisor: float, offset: float) -> None:
        if (entry := self._entries.setdefault(token, len(self.tokens))) == len(self.tokens):
            self.tokens.append(token)
            self.divisors.append(divisor)
            self.offsets.append(offset)
        else:
            self.divisors[entry], self.offsets[entry] = divisor, offset
        self.changes.append(entry)


class TokenFilter(Protocol):
    """The tokens that a draw may give. It is asked only while the sampler is being called."""

    def allows(self, token: int) -> bool:
        """Cheaper than `mask`, and never true of a token that is not in it."""

    def mask(self) -> bytes | None:
        """A bit for each token that is allowed, lowest first, or `None` if any is."""


@dataclass
class SampleBatch:
    """The draws of one step, on the host: a `TokenSampler`'s argument.

    Each dictionary goes by a draw's index, and they apply in this order.
    """

    rows: list[int] = field(default_factory=list)  # Of the logits, ascending: one for each draw.
    draws: list[Draw] = field(default_factory=list)
    logprobs: dict[int, int] = field(default_factory=dict)  # How many alternatives to list.
    penalties: dict[int, Penalties] = field(default_factory=dict)  # Draws may share one.
    # For a row after a draft. They take the place of those tokens' `penalties`, for one draw.
    overrides: dict[int, Sequence[Penalty]] = field(default_factory=dict)
    banned: dict[int, Collection[int]] = field(default_factory=dict)
    # Where a filter allows nothing but banned tokens, those are equally likely.
    filters: dict[int, TokenFilter] = field(default_factory=dict)
    forced: dict[int, int] = field(default_factory=dict)  # In place of any result but `NO_TOKEN`.


class TokenLogprob(NamedTuple):
    """A token's log-probability as the model gives it: before temperature, penalties and bias."""

    token: int
    logprob: float
    rank: int


class Logprobs(NamedTuple):
    """The log-probabilities at one position: of the chosen token, and of the likeliest."""

    chosen: TokenLogprob
    top: list[TokenLogprob]


class DrawnTokens(NamedTuple):
    """A `SampleBatch`'s results, on the host."""

    tokens: list[int]  # One for each draw, or `NO_TOKEN`.
    logprobs: dict[int, Logprobs]  # Of the draws that asked, unless they gave `NO_TOKEN`.


class PendingTokens(Protocol):
    """A `SampleBatch`'s results, which a GPU may still be computing."""

    @property
    def on_device(self) -> Tensor:
        """The tokens, in int64, for a step enqueued before the sampler's next call."""

    def read(self) -> DrawnTokens:
        """Waits for these draws, and for no later work."""


TokenSampler = Callable[[Tensor, SampleBatch], PendingTokens]
"""Takes float32 logits, which it may overwrite, and at least one draw."""


class SamplerLimits(NamedTuple):
    """The largest `SampleBatch` that a sampler will be given."""

    vocabulary: int
    sequences: int  # And so the most `Penalties`.
    draws: int
