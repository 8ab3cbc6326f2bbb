from functools import partial

import torch

from tailrace.kernels.cuda import decode
from tailrace.kernels.cuda.launch import Card
from tailrace.kernels.interface.state import PagedKV
from tailrace.kernels.reference.attention import FP8, allocate_pages
from tests.kernels.cuda.launches import CPU, DTYPES, FEW, activations


def launches(capability):
    def launch(shape, page_dtype, tile, n):
        cache = allocate_pages(shape, 1, 16, page_dtype, CPU)
        pages = torch.empty(1, dtype=torch.int32)
        q = activations(capability)(n, shape.heads, shape.head_dim)
        mass = torch.empty(n, shape.heads) if shape.sinks else None
        attention = decode.DecodeAttention(shape, pages, 16, page_dtype, 1, Card(1, 0))
        attention.launch(tile, n, q, cache, q, mass)

    other = {
        80: PagedKV(16, 2, 512, 1.0),
        90: PagedKV(32, 8, 128, 1.0),
        120: PagedKV(64, 8, 64, 1.0, window=128, sinks=True),
    }
    return [
        (
            partial(
                launch,
                other[capability],
                DTYPES[capability],
                decode.FEW if capability == 90 else decode.MANY,
            ),
            FEW,
        ),
        (partial(launch, PagedKV(32, 8, 128, 1.0), FP8, decode.MANY), FEW),
    ]
