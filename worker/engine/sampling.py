"""The sample stage of a step: what each row of logits is to be drawn with."""

from __future__ import annotations

import hashlib
import struct
from typing import NamedTuple

from torch import Tensor

from tailrace.kernels.interface.sampling import (
    Draw,
    DrawnTokens,
    PendingTokens,
    SampleBatch,
    TokenFilter,
    TokenSampler,
)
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

    def sample(self, forward: ForwardOutput) -> SampledBatch:
        """Changes no sequence. None may have a token pending."""
        request, draws = SampleBatch(), []
        for (sequence, start, end), rows in zip(forward.batch, forward.rows, strict=True):
            first = len(request.rows)
            if sequence.scores_prompt:
                _add_prompt(request, sequence, sequence.wanted(start, end), rows)
            # Tokens that a guide has forced since the step began leave its row of no use.
            elif end >= len(sequence.tokens):
                _add_draw(request, sequence, rows.start, 0)
                if sequence.guide or sequence.draft or sequence.logprobs is not None:
                    _complete_answer(request, sequence, rows)
            draws.append(range(first, len(request.rows)))
        pending = self._sample(forward.logits, request) if request.rows else None
        return SampledBatch(forward.batch, draws, request, pending)

    def sample_draft(self, logits: Tensor, sequences: list[Sequence], ahead: int) -> PendingTokens:
        """Draw from a draft model's logits, with the noise of the token `ahead` of the next one.

        Penalties and bans are those of the next token, and no guide is asked.
        """
        request = SampleBatch()
        for row, sequence in enumerate(sequences):
            _add_draw(request, sequence, row, ahead)
        return self._sample(logits, request)


def _add_draw(request: SampleBatch, sequence: Sequence, row: int, ahead: int) -> None:
    """For the token that lies `ahead` of the sequence's next."""
    draw, sampling = len(request.rows), sequence.sampling
    request.rows.append(row)
    if (temperature := sampling.temperature or 0.0) < _MIN_TEMPERATURE:
        request.draws.append(_GREEDY)
    else:
        # Stored jobs continue under this key in later releases: do not change it.
        place = _PLACE.pack(sampling.seed or 0, sequence.choice, sequence.generated + ahead)
        key = int.from_bytes(hashlib.blake2b(place, digest_size=8).digest(), "little")
        top_p = 1.0 if sampling.top_p is None else sampling.top_p
        request.draws.append(
            Draw(key, temperature, sampling.top_k or 0, top_p, sampling.min_p or 0)
        )
    if banned := sequence.controller.banned():
        request.banned[draw] = banned
    if sequence.counts:
        request.penalties[draw] = sequence.counts.update(sequence.tokens)


def _complete_answer(request: SampleBatch, sequence: Sequence, rows: range) -> None:
    """Follows the latest draw with one for each token of a draft, and guides and scores them."""
    guide, draft, first = sequence.guide, sequence.draft, len(request.rows) - 1
    forced = guide.forced_run() if guide else []
    filters: list[TokenFilter | None] = [guide]
    if draft:
        filters += guide.filters_along(draft) if guide else [None] * len(draft)
    for ahead, allowed in enumerate(filters):
        draw = first + ahead
        if ahead:
            _add_draw(request, sequence, rows[ahead], ahead)
            if sequence.counts:
                request.overrides[draw] = sequence.counts.after(draft[:ahead])
        if sequence.logprobs is not None:
            request.logprobs[draw] = sequence.logprobs
        if ahead < len(forced):
            request.forced[draw], request.draws[draw] = forced[ahead], _GREEDY
        elif allowed:
            request.filters[draw] = allowed


def _add_prompt(request: SampleBatch, sequence: Sequence, positions: range, rows: range) -> None:
    """Scores the token after each position. The step before may have scored the first rows."""
    for position, row in zip(positions, rows[len(rows) - len(positions) :], strict=True):
        draw = len(request.rows)
        request.rows.append(row)
        request.draws.append(_GREEDY)
        request.forced[draw] = sequence.tokens[position + 1]
        request.logprobs[draw] = sequence.logprobs or 0
