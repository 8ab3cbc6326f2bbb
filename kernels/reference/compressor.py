"""The compressor in torch. It learns a step's spans from tensors alone, so a graph can capture it.

A slot holds a softmax under way for each entry that has begun: the highest gate so far, the sum
of `exp(gate - highest)`, and the sum of the values weighed so.
"""

import torch
from torch import Tensor

LOWEST = torch.finfo(torch.float32).min  # The highest gate of an entry that has no token yet.


def compress(
    values: Tensor,
    gates: Tensor,
    bias: Tensor,
    positions: Tensor,
    states: Tensor,
    token_offsets: Tensor,
    token_spans: Tensor,
    sources: Tensor,
    targets: Tensor,
) -> Tensor:
    """`AttentionMetadata.compress`. Rows past the last span are padding, and touch no state."""
    (tokens, series, width), stride, spans = values.shape, len(bias), len(sources)
    rows, numbers, ahead = (torch.arange(x, device=values.device) for x in (tokens, spans, series))
    first, lengths = token_offsets[:-1], token_offsets.diff()
    starts = positions[first.clamp(max=tokens - 1)]

    # A table of the entries that the step touches. Each span has room for the most that it could.
    size, bases = tokens + series * (spans + 1), first + series * numbers
    own = (bases - starts // stride)[token_spans] + positions // stride
    own = torch.where(rows < token_offsets[-1], own, size - series)
    begun = bases[:, None] + ahead
    entries = torch.cat([own[:, None] + ahead.flip(0), begun]).flatten()

    past = torch.where(sources[:, None, None, None] < 0, 0, states[sources])
    past_tops = past[:, :, 0].masked_fill(sources[:, None, None] < 0, LOWEST)
    logits = torch.cat([gates + bias[positions % stride], past_tops]).flatten(0, 1)
    terms = torch.stack([torch.ones_like(values), values], dim=2).float()
    terms = torch.cat([terms, past[:, :, 1:]]).flatten(0, 1)
    tops = logits.new_full((size, width), LOWEST)
    tops.scatter_reduce_(0, entries[:, None].expand_as(logits), logits, "amax")
    weighed = terms * (logits - tops[entries]).exp()[:, None]
    sums = terms.new_zeros(size, 2, width).index_add_(0, entries, weighed)

    completed = (starts + lengths) // stride - starts // stride
    states[targets] = torch.cat([tops[:, None], sums], dim=1)[begun + completed[:, None]]
    is_last = (positions[:, None] + 1) % stride == 0
    return torch.where(is_last, sums[own, 1] / sums[own, 0], 0).to(values.dtype)
