"""Keyed sampling, as every back end must do it.

A draw is the Gumbel-max trick: add noise to the scaled logits of the tokens that the filters keep,
and take the highest. The noise is a hash of the draw's key and the token's id, so a draw depends on
neither the batch nor any earlier draw. Logs are replayed against this definition: do not change it.
"""

from array import array
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.kernels.interface.sampling import (
    LOWEST_LOGPROB,
    NO_TOKEN,
    Draw,
    DrawnTokens,
    Logprobs,
    SampleBatch,
    TokenLogprob,
)

_LOW_32 = 2**32 - 1
_ROWS_AT_ONCE = 32  # Bounds the temporaries, which are several times the size of the logits.


class HostTokens(NamedTuple):
    """`PendingTokens` that the host has already."""

    drawn: DrawnTokens
    device: torch.device

    @property
    def on_device(self) -> Tensor:
        return torch.tensor(self.drawn.tokens, device=self.device)

    def read(self) -> DrawnTokens:
        return self.drawn


class HostSampler:
    """The `TokenSampler` that changes the logits with torch, and waits for a back end's draws."""

    def __init__(self, draw: Callable[[Tensor, Sequence[Draw]], list[int]]) -> None:
        self._draw = draw

    def __call__(self, logits: Tensor, batch: SampleBatch) -> HostTokens:
        if len(batch.rows) < len(logits):
            logits = logits[batch.rows]
        wanted = batch.logprobs
        raw = logits[list(wanted)] if wanted else logits  # A copy, which no penalty changes.
        _penalize(logits, batch)
        _ban(logits, batch)
        tokens = self._choose(logits, batch)
        for index, token in batch.forced.items():
            if tokens[index] != NO_TOKEN:
                tokens[index] = token
        scores = {}
        if wanted:
            chosen = [max(0, tokens[index]) for index in wanted]
            found = zip(wanted, _logprobs(raw, chosen, list(wanted.values())), strict=True)
            scores = {index: score for index, score in found if tokens[index] != NO_TOKEN}
        return HostTokens(DrawnTokens(tokens, scores), logits.device)

    def _choose(self, logits: Tensor, batch: SampleBatch) -> list[int]:
        """Computes a filter's mask, which is costly, only where it could change the result.

        Without top-k, top-p or min-p, a token that wins unmasked and is allowed wins masked too.
        """
        draws, unchecked = batch.draws, []
        for index, allowed in batch.filters.items():
            if draws[index].top_k > 0 or draws[index].top_p < 1 or draws[index].min_p > 0:
                _mask(logits[index], allowed.mask(), batch.banned.get(index, ()))
            else:
                unchecked.append(index)
        tokens = self._draw(logits, draws)

        drawn = (index for index in unchecked if tokens[index] != NO_TOKEN)
        if refused := [index for index in drawn if not batch.filters[index].allows(tokens[index])]:
            for index in refused:
                _mask(logits[index], batch.filters[index].mask(), batch.banned.get(index, ()))
            again = self._draw(logits[refused], [draws[index] for index in refused])
            for index, token in zip(refused, again, strict=True):
                tokens[index] = token
        return tokens


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[int]:
    best, tokens = logits.max(dim=-1)  # NaN wins, so a finite maximum clears the row.
    random_rows = [row for row, draw in enumerate(draws) if draw.temperature > 0]
    for first in range(0, len(random_rows), _ROWS_AT_ONCE):
        rows = random_rows[first : first + _ROWS_AT_ONCE]
        tokens[rows] = scores(logits[rows], [draws[row] for row in rows]).argmax(dim=-1)
    return tokens.masked_fill(~best.isfinite(), NO_TOKEN).tolist()


def scores(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """The noisy score of each token, or -inf where a filter removes it."""
    temperature = logits.new_tensor([[draw.temperature] for draw in draws])
    scaled = (logits - logits.amax(dim=-1, keepdim=True)) / temperature
    noise = gumbel_noise([draw.key for draw in draws], logits.shape[-1], logits.device)
    return (scaled + noise).masked_fill(scaled < _cutoff(scaled, draws), -torch.inf)


def gumbel_noise(keys: Sequence[int], tokens: int, device: torch.device) -> Tensor:
    low = torch.tensor([[key & _LOW_32] for key in keys], device=device)
    high = torch.tensor([[key >> 32] for key in keys], device=device)
    bits = _mix(_mix(torch.arange(tokens, device=device) ^ low) ^ high)
    # 23 bits and a half are exact in float32, and lie strictly between 0 and 1.
    uniform = ((bits >> 9).float() + 0.5) / 2**23
    return -(-uniform.log()).log()


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _LOW_32
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _LOW_32
    return x ^ (x >> 16)


def _cutoff(scaled: Tensor, draws: Sequence[Draw]) -> Tensor:
    """The lowest scaled logit that each row keeps. Equal logits are kept or removed together.

    Top-k keeps a token if fewer than k are more likely. Of those, top-p keeps one if the more
    likely ones hold less than p of their mass. Min-p keeps one that is at least p times as likely
    as the best.
    """
    cutoff = scaled.new_tensor([[draw.min_p] for draw in draws]).log()
    if all(draw.top_k == 0 and draw.top_p >= 1 for draw in draws):
        return cutoff
    size = scaled.shape[-1]
    ranked = scaled.sort(dim=-1, descending=True).values
    top_k = torch.tensor([[min(draw.top_k or size, size)] for draw in draws], device=scaled.device)
    kth = ranked.gather(-1, top_k - 1)
    mass = ranked.masked_fill(ranked < kth, -torch.inf).double().softmax(dim=-1)
    top_p = mass.new_tensor([[draw.top_p if draw.top_p < 1 else torch.inf] for draw in draws])
    in_nucleus = (mass.cumsum(dim=-1) - mass < top_p).sum(dim=-1, keepdim=True).clamp(min=1)
    return cutoff.maximum(kth).maximum(ranked.gather(-1, in_nucleus - 1))


def _penalize(logits: Tensor, batch: SampleBatch) -> None:
    """Changes all rows in place, with one gather and two scatters: overrides come last."""
    rows, tokens, divisors, offsets = array("q"), array("q"), array("f"), array("f")
    for row, penalties in batch.penalties.items():
        rows += array("q", [row]) * len(penalties.tokens)
        tokens += penalties.tokens
        divisors += penalties.divisors
        offsets += penalties.offsets
    usual = len(rows)
    for row, overrides in batch.overrides.items():
        for token, divisor, offset in overrides:
            rows.append(row)
            tokens.append(token)
            divisors.append(divisor)
            offsets.append(offset)
    if rows:
        at = _tensor(rows, logits) * logits.shape[1] + _tensor(tokens, logits)
        values, by = logits.take(at), _tensor(divisors, logits)
        values = torch.where(values > 0, values / by, values * by) + _tensor(offsets, logits)
        logits.put_(at[:usual], values[:usual])
        logits.put_(at[usual:], values[usual:])


def _tensor(values: "array[int] | array[float]", beside: Tensor) -> Tensor:
    dtype = torch.int64 if values.typecode == "q" else torch.float32
    return torch.frombuffer(values, dtype=dtype).to(beside.device)


def _ban(logits: Tensor, batch: SampleBatch) -> None:
    width = logits.shape[1]
    if banned := [row * width + id for row, ids in batch.banned.items() for id in ids]:
        at = _tensor(array("q", banned), logits)  # Indexing by lists takes several times as long.
        logits.put_(at, logits.new_full(at.shape, -torch.inf))


def _mask(logits: Tensor, mask: bytes | None, bans: Collection[int]) -> None:
    if mask is None:
        return
    refused = np.unpackbits(~np.frombuffer(mask, np.uint8), count=len(logits), bitorder="little")
    banned = [token for token in bans if not refused[token]]
    if banned and len(banned) + np.count_nonzero(refused) == len(refused):
        logits[banned] = 0
    logits.masked_fill_(torch.from_numpy(refused.view(np.bool_)).to(logits.device), -torch.inf)


def _logprobs(logits: Tensor, tokens: list[int], alternatives: list[int]) -> list[Logprobs]:
    """Of one token in each row, with so many alternatives."""
    logprobs = logits.log_softmax(dim=-1)
    chosen = logprobs[range(len(tokens)), tokens]
    ranks = (logprobs > chosen[:, None]).sum(dim=-1) + 1
    top = logprobs.topk(min(max(alternatives), logprobs.shape[-1]), dim=-1)
    rows = zip(
        map(TokenLogprob, tokens, chosen.clamp(min=LOWEST_LOGPROB).tolist(), ranks.tolist()),
        top.indices.tolist(),
        top.values.clamp(min=LOWEST_LOGPROB).tolist(),
        alternatives,
        strict=True,
    )
    return [
        Logprobs(own, list(map(TokenLogprob, ids, values, range(1, count + 1))))
        for own, ids, values, count in rows
    ]
