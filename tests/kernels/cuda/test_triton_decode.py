"""Attention for short spans, with contexts cut far finer than a card would have them."""

import random

import pytest
import torch

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda.decode import DecodeAttention, DecodeTile, cut
from tailrace.kernels.cuda.launch import Card
from tailrace.kernels.cuda.page_tables import PageTable
from tailrace.kernels.cuda.tables import Spans
from tailrace.kernels.interface.state import PagedKV, SequenceMetadata
from tailrace.kernels.reference.attention import FP8, allocate_pages, append
from tests.kernels.cuda.triton_operands import checks

FINE = DecodeTile(key_bytes=1, warps=4, stages=2, per_sm=12, least_chunk=16)


def spans_of(parts, reach):
    """Each has every so many pages, from the last one down."""
    tables = (range(len(parts) * reach - 1 - key, -1, -len(parts)) for key in range(len(parts)))
    return [SequenceMetadata(*part, own, own) for part, own in zip(parts, tables, strict=True)]


@pytest.mark.parametrize(
    ("shape", "page_dtype"),
    [
        (PagedKV(8, 2, 64, 0.125, sinks=True), None),
        (PagedKV(8, 2, 128, 0.1), FP8),
        (PagedKV(7, 1, 64, 0.2, window=21, sinks=True), None),
        (PagedKV(1, 1, 256, 0.06, window=40), FP8),
        (PagedKV(24, 1, 512, 0.04), None),
    ],
    ids=str,
)
@checks("_decode")
def test_short_spans_equal_the_reference_among_stale_nan(on, shape, page_dtype):
    parts = [(70, 1), (0, 1), (30, 5 if shape.heads < 16 else 2)]
    cache = allocate_pages(shape, 15, 16, page_dtype or on.dtype, on.device)
    for stored in (cache.data, cache.scales):
        if stored is not None:
            stored.fill_(torch.nan)
    table = PageTable(shape, 16, on.device, 15, keeps=False)
    past = table.update(Spans(spans_of([(0, start or 1) for start, _ in parts], 5))).token_slots
    old = on.view(2, len(past), shape.kv_heads, shape.head_dim)
    append(*old, cache, torch.tensor(past, device=on.device))

    spans = Spans(spans_of(parts, 5))
    heads = [shape.heads, shape.kv_heads, shape.kv_heads]
    q, k, v = on.wide(spans.tokens, sum(heads), shape.head_dim).to(on.dtype).split(heads, dim=1)
    sinks = on.wide(shape.heads) if shape.sinks else None
    expected = on.reference.plan(spans.each, [cache]).attend(q, k, v, cache, sinks)
    attention = DecodeAttention(shape, table.pages, 16, cache.data.dtype, 8, Card(2, 0), FINE)
    planned = attention.plan(8, spans, table.update(spans), len(spans))
    for _ in range(2):  # The next layer finds the counts of finished chunks as the first did.
        out = torch.full_like(q, torch.nan, memory_format=torch.contiguous_format)
        log2_mass = on.wide(*q.shape[:2]) if shape.sinks else None
        planned.run(q, cache, out, log2_mass)
        if shape.sinks:
            out *= (log2_mass.exp2() / (log2_mass.exp2() + sinks.exp()))[..., None]
        tolerance = 0.03 if page_dtype or on.dtype != torch.float32 else 1e-4
        torch.testing.assert_close(out.flatten(1), expected, atol=tolerance, rtol=0)


def chunks_of(parts, spare):
    spans = Spans([SequenceMetadata(*part, range(9000)) for part in parts])
    table = PageTable(PagedKV(4, 1, 64, 1.0), 16, torch.device("cpu"), 2**17, keeps=False)
    return cut(spans, table.update(spans), len(spans), 16, 4, 32, spare, 128)


def test_long_context_among_many_short_ones_is_spread_over_the_card():
    chunks = chunks_of([(500, 1)] * 255 + [(131_000, 1)], spare=256)
    assert max(chunks.end - chunks.begin) < 2100
    assert len(chunks_of([(500, 1)] * 256, spare=256).token) == 256


def test_chunks_cover_each_context_once_and_fit_the_launch():
    rng = random.Random(0)
    for _ in range(60):
        starts = rng.choices([0, 20, 600, 3000, 131_000], k=rng.randint(1, 12))
        parts = [(rng.randint(0, start), rng.choice([1, 1, 4, 5, 32])) for start in starts]
        chunks = chunks_of(parts, spare := rng.choice([1, 33, 500]))
        assert len(chunks.token) <= sum(length for _, length in parts) + spare
        reached = {}
        for index, (token, tokens, _, _, begin, end, first, siblings) in enumerate(
            zip(*chunks, strict=True)
        ):
            assert begin == reached.get((token, tokens), 0) < end
            assert first <= index < first + siblings
            reached[token, tokens] = end
        ends = [end - count + 1 + at for (_, count), end in reached.items() for at in range(count)]
        assert ends == [start + 1 + at for start, length in parts for at in range(length)]
