"""The sample stage of a step: what each row of logits is to be drawn with."""

from __future__ import annotations

import hashlib
import struct
from collections import Counter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from tailrace.kernels.interface.sampling import (
    Draw,
    DrawnTokens,
    Penalties,
    Penalty,
    PendingTokens,
    SampleBatch,
    TokenSampler,
)
from tailrace.protocol.jobs import Sampling
from tailrace.worker.engine.runner import ForwardOutput
from tailrace.worker.engine.scheduler import Batch
from tailrace.worker.engine.sequence import Sequence

_GREEDY = Draw(key=0)
_MIN_TEMPERATURE = 1e-5  # Dividing by a lower temperature could overflow.
_PLACE = struct.Struct("<QQQ")


class SampledBatch(NamedTuple):
    """A step's draws, which a GPU may still be making, and which no sequence has taken yet."""

    batch: Batch
    # For each sequence: one, none in the middle of a prompt, or several if it is scored or drafted.
    draws: list[range]
    request: SampleBatch
    pending: PendingTokens | None  # Unset if there is no draw.

    def read(self) -> DrawnTokens:
        return self.pending.read() if self.pending else DrawnTokens([], {})

    def holds(self, draw: int, token: int, sequence: Sequence) -> bool:
        """Whether a token that was drawn after a draft stands, now that the draft is taken.

        Bans and a thinking budget follow the parser, which cannot be asked about a guess.
        """
        if sequence.guide and (run := sequence.guide.forced_run()):
            return token == run[0]
        banned = set(self.request.banned.get(draw, ()))
        return draw not in self.request.forced and banned == set(sequence.controller.banned())


class Sampler:
    """Gathers each sequence's settings, penalties, bans and grammar for the back end's sampler."""

    def __init__(self, sample: TokenSampler) -> None:
        self._sample = sample
        self._penalties: WeakKeyDictionary[Sequence, _PenaltyCounts] = WeakKeyDictionary()

    def sample(self, forward: ForwardOutput) -> SampledBatch:
        """Changes no sequence. None may have a token pending."""
        request, draws = SampleBatch(), []
        for (sequence, start, end), rows in zip(forward.batch, forward.rows, strict=True):
            first = len(request.rows)
            if sequence.scores_prompt:
                _add_prompt(request, sequence, sequence.wanted(start, end), rows)
            # Tokens that a guide has forced since the step began leave its row of no use.
            elif end >= len(sequence.tokens):
                self._add_answer(request, sequence, rows)
            draws.append(range(first, len(request.rows)))
        pending = self._sample(forward.logits, request) if request.rows else None
        return SampledBatch(forward.batch, draws, request, pending)

    def sample_draft(self, logits: Tensor, sequences: list[Sequence], ahead: int) -> PendingTokens:
        """Draw from a draft model's logits, with the noise of the token `ahead` of the next one.

        Penalties and bans are those of the next token, and no guide is asked.
        """
        request = SampleBatch()
        for row, sequence in enumerate(sequences):
            self._add(request, sequence, row, ahead)
        return self._sample(logits, request)

    def _add_answer(self, request: SampleBatch, sequence: Sequence, rows: range) -> None:
        """The next token, and the one after each token of a draft."""
        guide, draft = sequence.guide, sequence.draft
        forced = guide.forced_run() if guide else []
        masks = guide.masks_along(draft) if guide and draft else [None] * len(draft)
        for ahead in range(1 + len(masks)):
            draw = self._add(request, sequence, rows[ahead], ahead)
            if sequence.logprobs is not None:
                request.logprobs[draw] = sequence.logprobs
            if ahead < len(forced):
                request.forced[draw], request.draws[draw] = forced[ahead], _GREEDY
            elif guide and not ahead:
                request.filters[draw] = guide
            elif ahead and (mask := masks[ahead - 1]) is not None:
                request.filters[draw] = _KnownMask(mask)
            if ahead and draw in request.penalties:
                request.overrides[draw] = self._penalties[sequence].after(draft[:ahead])

    def _add(self, request: SampleBatch, sequence: Sequence, row: int, ahead: int) -> int:
        draw = len(request.rows)
        request.rows.append(row)
        request.draws.append(_draw(sequence, ahead))
        if banned := sequence.controller.banned():
            request.banned[draw] = banned
        if _has_penalties(sequence.sampling):
            if (counts := self._penalties.get(sequence)) is None:
                counts = self._penalties[sequence] = _PenaltyCounts(sequence.sampling)
            request.penalties[draw] = counts.update(sequence)
        return draw


class _KnownMask(NamedTuple):
    """The `TokenFilter` of a row after a draft."""

    bits: bytes

    def allows(self, token: int) -> bool:
        return bool(self.bits[token // 8] >> token % 8 & 1)

    def mask(self) -> bytes:
        return self.bits


class _PenaltyCounts:
    """How often one sequence has used each token, and the `Penalties` that follow from that.

    The repetition penalty counts the prompt's tokens; the other two count only generated ones.
    """

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._divisor = sampling.repetition_penalty or 1.0
        self._penalties = Penalties()
        self._counts: dict[int, int] = {}
        self._seen = 0
        for token, bias in sampling.logit_bias.items():
            self._penalties.set(token, 1.0, bias)

    def update(self, sequence: Sequence) -> Penalties:
        if not self._seen and self._divisor != 1:
            for token in set(sequence.tokens[: sequence.prompt_length]):
                self._penalties.set(token, self._divisor, self._offset(token, 0))
        for token in sequence.tokens[self._seen or sequence.prompt_length :]:
            count = self._counts[token] = self._counts.get(token, 0) + 1
            self._penalties.set(token, self._divisor, self._offset(token, count))
        self._seen = len(sequence.tokens)
        return self._penalties

    def after(self, draft: list[int]) -> list[Penalty]:
        """What would change if the sequence went on with these tokens."""
        return [
            Penalty(token, self._divisor, self._offset(token, self._counts.get(token, 0) + more))
            for token, more in Counter(draft).items()
        ]

    def _offset(self, token: int, count: int) -> float:
        sampling = self._sampling
        bias = sampling.logit_bias.get(token, 0.0)
        if not count:
            return bias
        return bias - (sampling.presence_penalty or 0) - (sampling.frequency_penalty or 0) * count


def _has_penalties(sampling: Sampling) -> bool:
    return bool(
        sampling.logit_bias
        or sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.repetition_penalty not in (None, 1)
    )


def _draw(sequence: Sequence, ahead: int) -> Draw:
    sampling = sequence.sampling
    if (temperature := sampling.temperature or 0.0) < _MIN_TEMPERATURE:
        return _GREEDY
    # Stored jobs continue under this key in later releases: do not change it.
    place = _PLACE.pack(sampling.seed or 0, sequence.choice, sequence.generated + ahead)
    key = int.from_bytes(hashlib.blake2b(place, digest_size=8).digest(), "little")
    top_p = 1.0 if sampling.top_p is None else sampling.top_p
    return Draw(key, temperature, sampling.top_k or 0, top_p, sampling.min_p or 0.0)


def _add_prompt(request: SampleBatch, sequence: Sequence, positions: range, rows: range) -> None:
    """Scores the token after each position. The step before may have scored the first rows."""
    for position, row in zip(positions, rows[len(rows) - len(positions) :], strict=True):
        draw = len(request.rows)
        request.rows.append(row)
        request.draws.append(_GREEDY)
        request.forced[draw] = sequence.tokens[position + 1]
        request.logprobs[draw] = sequence.logprobs or 0
