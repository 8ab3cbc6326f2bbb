"""Repetition, presence and frequency penalties, and logit bias."""

from __future__ import annotations

from collections import Counter

from tailrace.kernels.interface.sampling import Penalties, Penalty
from tailrace.protocol.jobs import Sampling


def has_penalties(sampling: Sampling) -> bool:
    return bool(
        sampling.logit_bias
        or sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.repetition_penalty not in (None, 1)
    )


class TokenCounts:
    """How often one sequence has used each token, and the `Penalties` that follow from that.

    The repetition penalty counts the prompt's tokens; the other two count only generated ones.
    """

    def __init__(self, sampling: Sampling, prompt_length: int) -> None:
        self._bias = sampling.logit_bias
        self._divisor = sampling.repetition_penalty or 1.0
        self._presence = sampling.presence_penalty or 0.0
        self._frequency = sampling.frequency_penalty or 0.0
        self._prompt_length = prompt_length
        self._penalties = Penalties()
        self._counts: dict[int, int] = {}
        self._seen = 0

    def update(self, tokens: list[int]) -> Penalties:
        """Takes all of the sequence's tokens, and reads those that are new."""
        if not self._seen:
            self._start(tokens[: self._prompt_length], tokens[self._prompt_length :])
        for token in tokens[self._seen :]:
            count = self._counts[token] = self._counts.get(token, 0) + 1
            self._penalties.set(token, self._divisor, self._offset(token, count))
        self._seen = len(tokens)
        return self._penalties

    def after(self, draft: list[int]) -> list[Penalty]:
        """What would change if the sequence went on with these tokens."""
        return [
            Penalty(token, self._divisor, self._offset(token, self._counts.get(token, 0) + more))
            for token, more in Counter(draft).items()
        ]

    def _start(self, prompt: list[int], generated: list[int]) -> None:
        for token, bias in self._bias.items():
            self._penalties.set(token, 1.0, bias)
        if self._divisor != 1:
            for token in set(prompt):
                self._penalties.set(token, self._divisor, self._bias.get(token, 0.0))
        self._counts = dict(Counter(generated))  # After a takeover, there may be very many.
        for token, count in self._counts.items():
            self._penalties.set(token, self._divisor, self._offset(token, count))
        self._seen = len(prompt) + len(generated)

    def _offset(self, token: int, count: int) -> float:
        return self._bias.get(token, 0.0) - self._presence - self._frequency * count
