"""Attention over latent pages and the indexer, with their work split as for few tokens and many."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda import indexer, latent_attention
from tailrace.kernels.cuda.tables import LatentTables
from tailrace.kernels.interface.state import NO_ENTRY, Entries, LatentKV, SequenceMetadata
from tests.kernels.cuda.triton_operands import checks
from tests.kernels.indexer import indexing
from tests.kernels.latent import Case, Source

SHAPE, SHARED = LatentKV(7, 24, 6, 0.2), LatentKV(2, 16, 0, 0.3)
CASES = {
    "dense": Case(LatentKV(34, 136, 16, 0.1)),
    "chosen": Case(SHAPE, (Source(chosen=140),)),
    "window-and-chosen": Case(SHARED, (Source(window=20), Source(stride=4, chosen=9)), sinks=True),
    "window-and-long-stride": Case(SHARED, (Source(window=7), Source(stride=32)), sinks=True),
    "nothing-seen-at-first": Case(SHARED, (Source(stride=8),)),
}


def tables_of(spans, device):
    """With one token of padding at the end."""
    pages, bases, positions = [], [], []
    for span in spans:
        bases += [len(pages)] * span.length
        positions += range(span.start, span.start + span.length)
        pages += span.pages
    columns = torch.tensor(pages).int(), torch.tensor([*bases, 0]), torch.tensor([*positions, -1])
    return LatentTables(*(x.to(device) for x in columns))


def padded(x):
    return None if x is None else torch.cat([x, x[:1]])


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@checks("_attend_latent", "_merge_splits")
def test_attention_equals_the_reference_among_stale_nan(on, monkeypatch, case):
    shape, tables = case.shape, [range(11, 1, -1), [0]]
    spans = [SequenceMetadata(150, 2, *[tables[0]] * 2), SequenceMetadata(0, 1, *[tables[1]] * 2)]
    whole = [span._replace(start=0, length=span.start + span.length) for span in spans]

    def parts(x):
        return x[..., : shape.latent], x[..., shape.latent :] if shape.rope else None

    sources = []
    for window, stride, count in case.sources:
        cache = on.reference.allocate(replace(shape, window=window, stride=stride), 12)
        cache.data.fill_(torch.nan)
        on.reference.plan(whole, [cache]).append_latent(*parts(on.view(153, shape.width)), cache)
        chosen = on.wide(3, 160 // stride).argsort()[:, :count].int() - 3
        sources.append(Entries(cache, chosen if count else None))
    q = on.view(4, shape.heads, shape.width)
    sinks = on.wide(shape.heads) if case.sinks else None
    expected = on.reference.plan(spans, []).attend_latent(*parts(q[:3]), sources, sinks)

    sources = [Entries(cache, padded(chosen)) for cache, chosen in sources]
    own = [tables_of(spans, on.device)] * len(sources)
    for programs in (1, 3 * len(q) * -(-shape.heads // 32)):
        monkeypatch.setattr(latent_attention, "_PROGRAMS", programs)
        out = q.new_full((4, shape.heads, shape.latent), torch.nan)
        latent_attention.attend(*parts(q), sources, own, sinks, out, 16)
        on.assert_close(out[:3], expected)
        assert not out[3].any()


@pytest.mark.parametrize(
    ("heads", "width", "stride", "count", "splits"),
    [(33, 21, 1, 12, 1), (2, 3, 1, 16, 16), (32, 16, 4, 5, 4)],
)
@checks("_choose_entries")
def test_choice_equals_the_reference(on, heads, width, stride, count, splits):
    operands = indexing([(150, 2), (2, 1)], heads, width, stride, on.dtype, on.device)
    operands.spoil_key(0, 30)
    operands.weights[1] = -operands.weights[1].abs()
    spans, q, weights, cache = operands
    tables = tables_of(spans, on.device)
    chosen = indexer.choose_entries(padded(q), padded(weights), cache, count, tables, 16, splits)
    assert torch.equal(chosen[:3], operands.expected(count))
    assert (chosen[3] == NO_ENTRY).all()


@checks("_merge_choices")
def test_first_entries_win_when_all_splits_tie(on):
    spans, q, weights, cache = indexing([(99, 1)], 2, 4, 1, on.dtype, on.device)
    chosen = indexer.choose_entries(q, weights * 0, cache, 7, tables_of(spans, on.device), 16)
    assert chosen.tolist() == [list(range(7))]
