import random
from unittest.mock import Mock

import pytest
import torch

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda import page_tables
from tailrace.kernels.cuda.page_tables import PageTable
from tailrace.kernels.cuda.tables import Spans
from tailrace.kernels.interface.state import NOWHERE, PagedKV, SequenceMetadata
from tests.kernels.cuda.triton_operands import checks

PAGE = 4


@checks("_splice")
@pytest.mark.parametrize("window", [None, 9])
def test_kept_tables_equal_those_sent_whole(on, monkeypatch, window):
    """Sequences join, rest, go back after a draft, move their last pages, and overflow the list."""
    monkeypatch.setattr(page_tables, "_BLOCK", 8)
    shape, rng = PagedKV(1, 1, 64, 1.0, window), random.Random(0)
    kept = PageTable(shape, PAGE, on.device, 60 if window is None else 16, keeps=True)
    tables, starts, overflows = {}, {}, 0
    for _ in range(60):
        spans = []
        for key in rng.sample(range(4), rng.randint(2, 4)):
            if key not in starts or starts[key] > 90:
                tables.setdefault(key, [])
                starts[key] = 0
            before, length = starts[key], rng.choice([1, 1, 2, 7, 13])
            start = max(0, before + rng.choice([-5, 0, 1, 1, 2, 7])) if before else 0
            tables[key][min(before, start) // PAGE :] = rng.choices(range(1000), k=30)
            span = SequenceMetadata(start, length, tables[key], key=key or None)
            passed = span.first_visible(shape) // PAGE
            spans.append(span._replace(window_pages=[NOWHERE] * passed + tables[key][passed:]))
            starts[key] = start or 1
        actual = kept.update(Spans(spans))
        overflows += actual.pages is not kept.pages
        listed, slots = [], []
        for span in spans:
            table, end = span.table(shape), span.start + span.length
            listed += table[span.first_visible(shape) // PAGE : -(-end // PAGE)]
            slots += [table[at // PAGE] * PAGE + at % PAGE for at in range(span.start, end)]
        assert actual.pages[: actual.offsets[-1]].tolist() == listed
        assert actual.token_slots.tolist() == slots
    assert 0 < overflows < 30


class Counted(list):
    read = 0

    def __getitem__(self, entries):
        found = super().__getitem__(entries)
        self.read += len(found)
        return found


def test_host_reads_only_the_end_of_a_table_that_is_kept(on):
    kept = PageTable(PagedKV(1, 1, 64, 1.0), PAGE, on.device, 6000, keeps=True)
    table = Counted(range(5001))
    for start in (19_998, 19_999, 20_000):
        table.read = 0
        lists = kept.update(Spans([SequenceMetadata(start, 1, table, key=7)]))
    assert table.read == 2
    assert torch.equal(lists.pages[:5001].cpu(), torch.arange(5001, dtype=torch.int32))


def test_list_is_sent_only_when_it_changes(on, monkeypatch):
    monkeypatch.setattr(page_tables, "splice", spliced := Mock(wraps=page_tables.splice))
    kept = PageTable(PagedKV(1, 1, 64, 1.0), PAGE, on.device, 8, keeps=True)
    for start, table, launches in [
        (4, [5, 6], 1),
        (5, [5, 6], 2),
        (6, [5, 6], 2),
        (7, [5, 7], 3),
        (8, [5, 7, 2], 4),
    ]:
        lists = kept.update(Spans([SequenceMetadata(start, 1, table, key=0)]))
        assert (lists.pages[: len(table)].tolist(), spliced.call_count) == (table, launches)


def test_table_that_ends_early_is_refused():
    table = PageTable(PagedKV(1, 1, 64, 1.0), PAGE, torch.device("cpu"), 8, keeps=False)
    with pytest.raises(ValueError, match="ends before its span"):
        table.update(Spans([SequenceMetadata(0, 5, [0]), SequenceMetadata(0, 1, [1])]))
