"""Runs attention over several steps, on any back end."""

import random

import torch
from torch.testing import assert_close

from tailrace.kernels.interface.state import NOWHERE, PagedKV, SequenceMetadata
from tests.kernels.native_backends import (
    REFERENCE,
    noise,
    rounds_activations,
)

SMALL = PagedKV(heads=6, kv_heads=2, head_dim=24, scale=0.2)


SHAPES = [
    PagedKV(heads=9, kv_heads=3, head_dim=64, scale=0.125),
    PagedKV(heads=1, kv_heads=1, head_dim=1, scale=1.0),
    PagedKV(heads=2, kv_heads=2, head_dim=80, scale=0.11),
    PagedKV(heads=7, kv_heads=1, head_dim=13, scale=0.3),
    PagedKV(heads=50, kv_heads=1, head_dim=6, scale=0.4),
]


def sequences(shape, lengths, dtype):
    """Each one's queries, keys and values, side by side as a model's projection gives them."""
    heads = shape.heads + 2 * shape.kv_heads
    return [
        noise(length, heads, shape.head_dim, seed=seed, dtype=dtype)
        for seed, length in enumerate(lengths)
    ]


def run(backend, cache, spans, fused):
    shape = cache.shape
    q, k, v = fused.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
    sinks = noise(shape.heads) * 2 if shape.sinks else None
    return backend.plan(spans, [cache]).attend(q, k, v, cache, sinks)


def span_of(shape, start, length, pages):
    if shape.window is None:
        return SequenceMetadata(start, length, pages)
    freed = SequenceMetadata(start, length, ()).first_visible(shape) // REFERENCE.page_size
    return SequenceMetadata(start, length, (), [NOWHERE] * freed + pages[freed:])


def attend(backend, shape, inputs, steps):
    """Each step lists a number of new tokens for each sequence. Unwritten slots hold NaN."""
    needed = [-(-len(tokens) // backend.page_size) for tokens in inputs]
    free = random.Random(0).sample(range(sum(needed)), sum(needed))
    pages = [[free.pop() for _ in range(count)] for count in needed]
    cache = backend.allocate(shape, sum(needed))
    cache.data.view(torch.int8).fill_(-1)  # NaN, in every format.
    outputs = [torch.empty(0, shape.heads * shape.head_dim) for _ in inputs]
    for step in steps:
        spans = {
            i: span_of(shape, len(outputs[i]), new, pages[i]) for i, new in enumerate(step) if new
        }
        fused = torch.cat([inputs[i][span.start :][: span.length] for i, span in spans.items()])
        attended = run(backend, cache, list(spans.values()), fused)
        for i, part in zip(spans, attended.split([new for new in step if new]), strict=True):
            outputs[i] = torch.cat([outputs[i], part])
    return outputs


def assert_matches_reference(backend, shape, steps):
    inputs = sequences(shape, map(sum, zip(*steps, strict=True)), backend.dtype)
    tolerance = 2e-2 if rounds_activations(backend) else 1e-5
    expected = attend(REFERENCE, shape, inputs, steps)
    assert_close(attend(backend, shape, inputs, steps), expected, atol=tolerance, rtol=tolerance)


def assert_sharing_changes_nothing(backend):
    """Prefixes nest, end inside a block or beyond a span's past, and one sequence brings NaN."""
    shape = PagedKV(heads=6, kv_heads=1, head_dim=8, scale=0.3)
    [trunk] = sequences(shape, [800], backend.dtype)
    cache, free = backend.allocate(shape, 120), iter(range(50, 120))
    run(backend, cache, [SequenceMetadata(0, 800, range(50))], trunk)
    spans = []
    for shared, start, length in [
        *[(768, 800, 1), (0, 20, 1), (256, 530, 2), (768, 768, 40), (496, 520, 1)],
        *[(768, 780, 1), (512, 512, 3), (240, 260, 1), (256, 256, 1), (128, 128, 1)],
    ]:
        own = [next(free) for _ in range(shared, start + length, 16)]
        spans.append(SequenceMetadata(start, length, [*range(shared // 16), *own]))
        if start > shared:
            past = spans[-1]._replace(start=shared, length=start - shared)
            run(backend, cache, [past], trunk.flip(0)[: past.length])
    inputs = sequences(shape, [span.length for span in spans], backend.dtype)
    inputs[5][:] = torch.nan
    alone = [run(backend, cache, [span], new) for span, new in zip(spans, inputs, strict=True)]
    assert [bool(x.isnan().any()) for x in alone] == [i == 5 for i in range(len(spans))]
    together = run(backend, cache, spans, torch.cat(inputs))
    assert_close(together, torch.cat(alone), atol=0, rtol=0, equal_nan=True)
