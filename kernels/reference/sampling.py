"""Keyed sampling, as every back end must do it.

A draw is the Gumbel-max trick: add noise to the scaled logits of the tokens that the filters keep,
and take the highest. The noise is a hash of the draw's key and the token's id, so a draw depends on
neither the batch nor any earlier draw. Logs are replayed against this definition: do not change it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import NO_TOKEN, Draw

_LOW_32 = 2**32 - 1
_ROWS_AT_ONCE = 32  # Bounds the temporaries, which are several times the size of the logits.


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
