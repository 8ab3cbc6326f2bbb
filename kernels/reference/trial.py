"""A few fixed steps that use all that a `TokenSampler` does, by which two can be compared."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.kernels.interface.sampling import (
    Draw,
    Penalties,
    Penalty,
    SampleBatch,
    SamplerLimits,
    TokenSampler,
)

_HOT = 6.0  # So that the noise, and not the logits, picks among the tokens that a filter keeps.
_DRAWS = (
    Draw(1),
    Draw(2**63 + 2, _HOT),
    Draw(13, _HOT, top_k=3),
    Draw(4, _HOT, top_p=0.05),
    Draw(5, _HOT, min_p=0.7),
    Draw(16, _HOT, top_k=20, top_p=0.3),
)


class TrialResults(NamedTuple):
    """All that a sampler gave, end to end."""

    tokens: Tensor  # With the ranks, and the alternatives' tokens.
    logprobs: Tensor


class _Allowed(NamedTuple):
    flags: Tensor

    def allows(self, token: int) -> bool:
        return bool(self.flags[token])

    def mask(self) -> bytes:
        return np.packbits(self.flags.numpy(), bitorder="little").tobytes()


def trial(sampler: TokenSampler, limits: SamplerLimits, device: torch.device) -> TrialResults:
    tokens, logprobs = [], []
    for logits, batch in _steps(limits):
        pending = sampler(logits.to(device), batch)
        drawn = pending.read()
        tokens += drawn.tokens + pending.on_device.tolist()
        for chosen, top in drawn.logprobs.values():
            tokens += [x for each in (chosen, *top) for x in (each.token, each.rank)]
            logprobs += [each.logprob for each in (chosen, *top)]
    return TrialResults(torch.tensor(tokens), torch.tensor(logprobs))


def _steps(limits: SamplerLimits) -> Iterator[tuple[Tensor, SampleBatch]]:
    size, generator = limits.vocabulary, torch.Generator().manual_seed(0)
    for first in range(0, len(_DRAWS), limits.draws):
        draws = list(_DRAWS[first : first + limits.draws])
        logits = 3 * torch.randn(len(draws) + 1, size, generator=generator)
        # Further down, a token's neighbours are so close that its rank is a matter of rounding.
        wanted = {index: 2 for index, draw in enumerate(draws) if draw.top_k}
        yield logits, SampleBatch(list(range(1, len(logits))), draws, wanted)

    row = 3 * torch.randn(1, size, generator=generator)
    best = row[0].argsort(descending=True)[torch.arange(4) % size].tolist()
    penalties = Penalties()
    penalties.set(best[0], 100.0, 0.0)
    edits = SampleBatch([0], [Draw(0)], {0: 3}, {0: penalties}, banned={0: [best[1]]})
    yield row.clone(), edits
    penalties.set(best[2], 1.0, -50.0)
    edits.logprobs, edits.overrides = {}, {0: [Penalty(best[3], 100.0, -50.0)]}
    yield row.clone(), edits
    yield row.clone(), SampleBatch([0], [Draw(7, _HOT)], filters={0: _Allowed(row[0] < -3)})
    yield row.clone(), SampleBatch([0], [Draw(0)], forced={0: size - 1})
    row[0, -1] = torch.nan
    yield row, SampleBatch([0], [Draw(0)], forced={0: 0})
