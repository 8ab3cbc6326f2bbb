"""Steps for the tests of the compressor, and what it should give."""

import torch

from tailrace.kernels.interface.state import NOWHERE, Recurrent, SequenceMetadata

SIZES = [(4, 2, 70), (32, 1, 24)]  # The stride, the series and the width.
LENGTH = 41
# Each span's start, length, source and target: fresh, in place, and forked in the middle of a run.
STEPS = [
    [(0, 14, NOWHERE, 2), (0, 1, NOWHERE, 0)],
    [(14, 17, 2, 1), (1, 2, 0, 0), (14, 2, 2, 3)],
    [(3, 1, 0, 0), (31, 1, 1, 1), (16, 25, 3, 2)],
]


def operands(stride, series, width):
    """Values, gates and the bias. Some gates would overflow an exponential."""
    drawn = torch.randn(3, LENGTH, series, width, generator=torch.Generator().manual_seed(0))
    drawn[1, 5, :, :3], drawn[1, :, :, 3] = 200, -200
    return drawn[0], drawn[1], drawn[2, :stride]


def whole(values, gates, bias):
    """By the definition, for one sequence."""
    (stride, series, _), out = bias.shape, torch.zeros_like(values[:, 0])
    gates = gates + bias[torch.arange(len(gates)) % stride]
    for end in range(stride, len(values) + 1, stride):
        runs = [(end - (series - index) * stride, index) for index in range(series)]
        own, logits = (
            torch.cat([x[first : first + stride, index] for first, index in runs if first >= 0])
            for x in (values, gates)
        )
        out[end - 1] = (own * logits.softmax(0)).sum(0)
    return out


def in_steps(backend, compress, values, gates, bias):
    """The rows of `STEPS`, and their positions. Unwritten slots hold NaN."""
    cache = backend.allocate(Recurrent.of_compressor(*bias.shape[1:]), 5)
    cache.data.fill_(torch.nan)
    rows, places = [], []
    for step in STEPS:
        spans = [SequenceMetadata(start, count, (), (), *slots) for start, count, *slots in step]
        at = torch.cat([torch.arange(x.start, x.start + x.length) for x in spans]).to(values.device)
        own = torch.stack([values[at], gates[at]], dim=1).unbind(1)
        rows.append(compress(spans, *own, bias, at, cache))
        places.append(at)
    assert cache.data[4].isnan().all()
    return torch.cat(rows), torch.cat(places)
