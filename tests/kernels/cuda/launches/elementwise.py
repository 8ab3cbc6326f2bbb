from functools import partial

import torch

from tailrace.kernels.cuda import elementwise, heads, narrow
from tailrace.kernels.interface.backend import AttentionWeights, HeadNorms
from tailrace.kernels.interface.state import PagedKV
from tailrace.kernels.reference.attention import FP8, allocate_pages
from tests.kernels.cuda.launches import CPU, DTYPES, FEW, activations


def launches(capability):
    half, wide = activations(capability), torch.empty
    indices = partial(torch.empty, dtype=torch.int64)

    def launch(n):
        norm = half(n, 2880), half(n, 2880), wide(2880), 1e-6, DTYPES[capability]
        elementwise.rms_norm(*norm, twin=capability >= 89)
        elementwise.rope(half(n, 2, 256), half(n, 2, 256), indices(n, 3), wide(8, 64), indices(32))
        elementwise.gate(half(n, 2048), half(n, 2048), "gelu")
        elementwise.gate(half(n, 2048), half(n, 2048), "gelu_tanh")
        heads.apply_sinks(half(n, 64, 64), wide(n, 64), wide(64))

    def rope_and_append(shape, weights, page_dtype, n):
        counts = [shape.heads, shape.kv_heads, shape.kv_heads]
        qkv = half(n, sum(counts), shape.head_dim).split(counts, dim=1)
        positions = indices(n) if weights.axes is None else indices(n, 3)
        cache = allocate_pages(shape, 1, 16, page_dtype, CPU)
        heads.rope_and_append(*qkv, weights, positions, cache, indices(n))

    def narrow_product(tile, gated, n):
        weight = half(2 * 12288 if gated else 4096, 4096)
        narrow.NarrowLinear(weight, None, lambda x: x, 132, gated=gated, tiles=(tile,))(
            half(n, 4096)
        )

    qwen3 = AttentionWeights(wide(8, 128), norms=HeadNorms(half(128), half(128), 1e-6))
    qwen3_5 = AttentionWeights(wide(8, 64), indices(32), HeadNorms(wide(256), wide(256), 1e-6))
    functions = [
        launch,
        partial(rope_and_append, PagedKV(32, 8, 128, 1.0), qwen3, FP8),
        partial(rope_and_append, PagedKV(16, 2, 256, 1.0), qwen3_5, DTYPES[capability]),
        *(partial(narrow_product, tile, tile.tokens == 32) for tile in narrow.TILES),
    ]
    return [(function, FEW) for function in functions]
