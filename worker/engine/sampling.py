"""The sample stage of a step: from logits to tokens, and their log-probabilities."""

from __future__ import annotations

import hashlib
import struct
from array import array
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from tailrace.kernels.interface.backend import Backend
from tailrace.kernels.interface.sampling import NO_TOKEN, Draw, Logprobs, TokenLogprob
from tailrace.protocol.jobs import Sampling
from tailrace.worker.engine.runner import ForwardOutput
from tailrace.worker.engine.scheduler import Batch
from tailrace.worker.engine.sequence import Guide, Sampled, Sequence

_GREEDY = Draw(key=0)
_MIN_TEMPERATURE = 1e-5  # Dividing by a lower temperature could overflow.
_LOWEST_LOGPROB = -9999.0  # JSON has no -inf, and this is what OpenAI sends for it.


class SampledBatch(NamedTuple):
    """The tokens that a step has sampled, before any sequence has taken them."""

    batch: Batch
    # For each sequence: its next token, none in the middle of a prompt, or several if it is scored.
    tokens: list[list[Sampled]]
    draft_logits: dict[Sequence, Tensor]  # `[1 + draft, vocabulary]`


class Sampler:
    """Applies penalties, bans and grammars to logits, and has the back end draw from them."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._penalties: WeakKeyDictionary[Sequence, _Penalties] = WeakKeyDictionary()

    def sample(self, forward: ForwardOutput) -> SampledBatch:
        """Changes no sequence. One with a draft gets only its first token here."""
        batch, logits, row_ranges = forward
        sampled = SampledBatch(batch, [[] for _ in batch], {})
        first_rows = {}
        for index, ((sequence, _, _), rows) in enumerate(zip(batch, row_ranges, strict=True)):
            if rows and sequence.scores_prompt:
                sampled.tokens[index] = _score_prompt(logits[rows.start : rows.stop], sequence)
            elif rows:
                first_rows[index] = rows.start
                if sequence.draft:
                    sampled.draft_logits[sequence] = logits[rows.start : rows.stop]
        if first_rows:
            if len(first_rows) < row_ranges[-1].stop:
                logits = logits[list(first_rows.values())]
            tokens = self.sample_rows(logits, [batch[index].sequence for index in first_rows])
            for index, token in zip(first_rows, tokens, strict=True):
                sampled.tokens[index].append(token)
        return sampled

    def sample_after_draft(
        self, sampled: SampledBatch, sequences: list[Sequence], accepted: int
    ) -> list[Sampled]:
        """The next token of each, now that it has taken so many tokens of its draft."""
        rows = [sampled.draft_logits[sequence][accepted : accepted + 1] for sequence in sequences]
        return self.sample_rows(torch.cat(rows) if len(rows) > 1 else rows[0], sequences)

    def sample_rows(self, logits: Tensor, sequences: list[Sequence]) -> list[Sampled]:
        """A token from each row, or `NO_TOKEN` if it is not finite. Overwrites `logits`."""
        wanted = {row: s.logprobs for row, s in enumerate(sequences) if s.logprobs is not None}
        raw = logits[list(wanted)] if wanted else logits  # A copy, which no penalty changes.
        self._penalize(logits, sequences)
        _ban(logits, sequences)
        tokens = self._choose(logits, sequences)
        scores: dict[int, Logprobs | None] = {}
        if wanted:
            chosen = [0 if tokens[row] == NO_TOKEN else tokens[row] for row in wanted]
            scores = dict(zip(wanted, _logprobs(raw, chosen, list(wanted.values())), strict=True))
        return [(token, scores.get(row)) for row, token in enumerate(tokens)]

    def sample_draft(self, logits: Tensor, sequences: list[Sequence], ahead: int) -> list[int]:
        """Draw from a draft model's logits, with the noise of the token `ahead` of the next one.

        Penalties and bans are those of the next token, and no guide is asked.
        """
        self._penalize(logits, sequences)
        _ban(logits, sequences)
        return self._backend.sample(logits, [_draw(sequence, ahead) for sequence in sequences])

    def _choose(self, logits: Tensor, sequences: list[Sequence]) -> list[int]:
        """Computes a guide's mask, which is costly, only where it could change the result.

        Without top-k, top-p or min-p, a token that wins unmasked and is allowed wins masked too.
        """
        draws = [_draw(sequence) for sequence in sequences]
        forced: dict[int, int] = {}
        unchecked: list[tuple[int, Guide]] = []
        for row, sequence in enumerate(sequences):
            if (guide := sequence.guide) is None:
                continue
            if run := guide.forced_run():
                forced[row], draws[row] = run[0], _GREEDY
            elif _truncates(draws[row]):
                _mask(logits[row], sequence)
            else:
                unchecked.append((row, guide))
        tokens = self._backend.sample(logits, draws)

        drawn = ((row, guide) for row, guide in unchecked if tokens[row] != NO_TOKEN)
        if refused := [row for row, guide in drawn if not guide.allows(tokens[row])]:
            for row in refused:
                _mask(logits[row], sequences[row])
            again = self._backend.sample(logits[refused], [draws[row] for row in refused])
            for row, token in zip(refused, again, strict=True):
                tokens[row] = token
        return [t if t == NO_TOKEN else forced.get(row, t) for row, t in enumerate(tokens)]

    def _penalize(self, logits: Tensor, sequences: list[Sequence]) -> None:
        """Changes all rows in place, with one gather and one scatter."""
        if not (penalized := [r for r, s in enumerate(sequences) if _has_penalties(s.sampling)]):
            return
        rows, tokens, divisors, offsets = array("q"), array("q"), array("f"), array("f")
        for row in penalized:
            sequence = sequences[row]
            if (penalties := self._penalties.get(sequence)) is None:
                penalties = self._penalties[sequence] = _Penalties(sequence.sampling)
            penalties.update(sequence)
            rows += array("q", [row]) * len(penalties.tokens)
            tokens += penalties.tokens
            divisors += penalties.divisors
            offsets += penalties.offsets
        if rows:
            at = _tensor(rows, logits), _tensor(tokens, logits)
            values, divisor = logits[at], _tensor(divisors, logits)
            scaled = torch.where(values > 0, values / divisor, values * divisor)
            logits[at] = scaled + _tensor(offsets, logits)


class _Penalties:
    """A divisor and an offset for each token that one sequence treats specially.

    The repetition penalty counts the prompt's tokens; the other two count only generated ones.
    """

    def __init__(self, sampling: Sampling) -> None:
        self.tokens = array("q")
        self.divisors = array("f")
        self.offsets = array("f")
        self._sampling = sampling
        self._entries: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        self._seen = 0
        for token, bias in sampling.logit_bias.items():
            self.offsets[self._entry(token)] = bias

    def update(self, sequence: Sequence) -> None:
        sampling = self._sampling
        divisor = sampling.repetition_penalty or 1.0
        first = self._seen if divisor != 1 else max(self._seen, sequence.prompt_length)
        for position, token in enumerate(sequence.tokens[first:], first):
            entry = self._entry(token)
            self.divisors[entry] = divisor
            if position >= sequence.prompt_length:
                count = self._counts[token] = self._counts.get(token, 0) + 1
                self.offsets[entry] = (
                    sampling.logit_bias.get(token, 0.0)
                    - (sampling.presence_penalty or 0.0)
                    - (sampling.frequency_penalty or 0.0) * count
                )
        self._seen = len(sequence.tokens)

    def _entry(self, token: int) -> int:
        if token not in self._entries:
            self._entries[token] = len(self.tokens)
            self.tokens.append(token)
            self.divisors.append(1.0)
            self.offsets.append(0.0)
        return self._entries[token]


def _has_penalties(sampling: Sampling) -> bool:
    return bool(
        sampling.logit_bias
        or sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.repetition_penalty not in (None, 1)
    )


def _tensor(values: array[int] | array[float], beside: Tensor) -> Tensor:
    dtype = torch.int64 if values.typecode == "q" else torch.float32
    return torch.frombuffer(values, dtype=dtype).to(beside.device)


def _ban(logits: Tensor, sequences: list[Sequence]) -> None:
    width = logits.shape[1]
    banned = [row * width + id for row, s in enumerate(sequences) for id in s.controller.banned()]
    if banned:
        # Indexing by lists takes several times as long, and would wait for a GPU to finish.
        at = torch.frombuffer(array("q", banned), dtype=torch.int64)
        logits.put_(at.to(logits.device, non_blocking=True), logits.new_full(at.shape, -torch.inf))


def _mask(logits: Tensor, sequence: Sequence) -> None:
    if sequence.guide is None or (mask := sequence.guide.mask()) is None:
        return
    refused = np.unpackbits(~np.frombuffer(mask, np.uint8), count=len(logits), bitorder="little")
    banned = [token for token in sequence.controller.banned() if not refused[token]]
    if banned and len(banned) + np.count_nonzero(refused) == len(refused):
        logits[banned] = 0  # A ban yields to a guide that leaves nothing else.
    logits.masked_fill_(torch.from_numpy(refused.view(np.bool_)).to(logits.device), -torch.inf)


def _truncates(draw: Draw) -> bool:
    return draw.top_k > 0 or draw.top_p < 1 or draw.min_p > 0


def _draw(sequence: Sequence, ahead: int = 0) -> Draw:
    sampling = sequence.sampling
    if (temperature := sampling.temperature or 0.0) < _MIN_TEMPERATURE:
        return _GREEDY
    # Stored jobs continue under this key in later releases: do not change it.
    place = struct.pack("<QQQ", sampling.seed or 0, sequence.choice, sequence.generated + ahead)
    key = int.from_bytes(hashlib.blake2b(place, digest_size=8).digest(), "little")
    top_p = 1.0 if sampling.top_p is None else sampling.top_p
    return Draw(key, temperature, sampling.top_k or 0, top_p, sampling.min_p or 0.0)


def _score_prompt(logits: Tensor, sequence: Sequence) -> list[Sampled]:
    tokens = sequence.tokens[sequence.scored + 1 :][: len(logits)]
    scores = _logprobs(logits, tokens, [sequence.logprobs or 0] * len(logits))
    return [(score.chosen.token if score else NO_TOKEN, score) for score in scores]


def _logprobs(logits: Tensor, tokens: list[int], alternatives: list[int]) -> list[Logprobs | None]:
    """Of one token in each row, with so many alternatives. `None` if the row is not finite."""
    logprobs = logits.log_softmax(dim=-1)
    chosen = logprobs[range(len(tokens)), tokens]
    ranks = (logprobs > chosen[:, None]).sum(dim=-1) + 1
    top = logprobs.topk(min(max(alternatives), logprobs.shape[-1]), dim=-1)
    rows = zip(
        map(TokenLogprob, tokens, chosen.clamp(min=_LOWEST_LOGPROB).tolist(), ranks.tolist()),
        top.indices.tolist(),
        top.values.clamp(min=_LOWEST_LOGPROB).tolist(),
        alternatives,
        chosen.isnan().tolist(),
        strict=True,
    )
    return [
        None if broken else Logprobs(own, list(map(TokenLogprob, ids, values, range(1, count + 1))))
        for own, ids, values, count, broken in rows
    ]
