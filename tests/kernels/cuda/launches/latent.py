from dataclasses import replace
from functools import partial

import torch

from tailrace.kernels.cuda import indexer, latent_attention
from tailrace.kernels.cuda.tables import LatentTables
from tailrace.kernels.interface.state import Entries, LatentKV
from tailrace.kernels.reference.latent import allocate_entries
from tests.kernels.cuda.launches import CPU, DTYPES, FEW, activations


def launches(capability):
    empty = activations(capability)

    def cache_of(shape):
        return allocate_entries(shape, 1, 16, DTYPES[capability], CPU)

    def tables(n):
        return LatentTables(torch.empty(1, dtype=torch.int32), *[torch.empty(n).long()] * 2)

    def attend(shape, count, n):
        chosen = torch.empty(n, count, dtype=torch.int32) if count else None
        q, sinks = empty(n, shape.heads, shape.latent), None
        q_rope = empty(n, shape.heads, shape.rope) if shape.rope else None
        sources = [Entries(cache_of(shape), chosen)]
        if shape.stride > 1:
            sources.insert(0, Entries(cache_of(replace(shape, stride=1, window=128))))
            sinks = torch.empty(shape.heads)
        latent_attention.attend(q, q_rope, sources, [tables(n)] * len(sources), sinks, q, 16)

    def choose(heads, stride, count, n):
        cache = cache_of(LatentKV(0, 128, 0, 1.0, stride=stride))
        indexer.choose_entries(empty(n, heads, 128), empty(n, heads), cache, count, tables(n), 16)

    attention, choice = {
        80: ((LatentKV(16, 512, 64, 1.0), 0), (32, 1, 128)),
        90: ((LatentKV(128, 512, 64, 1.0), 2048), (64, 1, 2048)),
        120: ((LatentKV(64, 512, 0, 1.0, stride=4), 512), (64, 4, 512)),
    }[capability]
    return [(partial(attend, *attention), FEW), (partial(choose, *choice), FEW)]
