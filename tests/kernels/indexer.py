"""An indexer's operands, in small whole numbers: scores are exact everywhere, and many tie."""

import random
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.interface.state import Cache, LatentKV, SequenceMetadata
from tailrace.kernels.reference.backend import ReferenceBackend
from tailrace.kernels.reference.latent import allocate_entries, append_entries


class Indexing(NamedTuple):
    spans: list[SequenceMetadata]
    q: Tensor
    weights: Tensor
    cache: Cache

    def chosen_by(self, backend, count):
        return backend.plan(self.spans, [self.cache]).choose_entries(*self[1:], count)

    def expected(self, count):
        return self.chosen_by(ReferenceBackend(self.q.device, self.q.dtype), count)

    def spoil_key(self, span, entry):
        table, entries = self.spans[span].pages, self.cache.data.shape[1]
        self.cache.data[table[entry // entries], entry % entries] = torch.nan


def indexing(parts, heads, width, stride=1, dtype=torch.float32, device="cpu"):
    """`parts` has each span's start and length. Unwritten entries hold NaN."""
    generator = torch.Generator().manual_seed(0)

    def view(*size):
        whole = torch.randint(-2, 3, (*size[:-1], size[-1] + 3), generator=generator)
        return whole.to(device, dtype)[..., 1:-2]

    needed = [-(-sum(part) // 16) for part in parts]
    free = random.Random(0).sample(range(sum(needed)), sum(needed))
    spans = [
        SequenceMetadata(*part, [free.pop() for _ in range(count)])
        for part, count in zip(parts, needed, strict=True)
    ]
    shape = LatentKV(0, width, 0, 1.0, stride=stride)
    cache = allocate_entries(shape, sum(needed), 16, dtype, torch.device(device))
    cache.data.fill_(torch.nan)
    for start, length, pages, *_ in spans:
        whole = SequenceMetadata(0, start + length, pages)
        append_entries(whole, view(whole.length, width), cache, 16)
    tokens = sum(span.length for span in spans)
    return Indexing(spans, view(tokens, heads, width), view(tokens, heads), cache)
