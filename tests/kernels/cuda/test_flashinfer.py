"""Tests that take `device` run over the stand-in, and on a real card under `pytest -m cuda`.

A card compiles attention for each dtype and head size, with a window and without, so these are few.
"""

import os
import shutil
import sys
import sysconfig

import pytest
import torch
from structlog.testing import capture_logs

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda.backend import FlashInferBackend, FlashInferUnavailable
from tailrace.kernels.cuda.page_tables import PageTable
from tailrace.kernels.cuda.tables import Spans
from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.state import NOWHERE, PagedKV, SequenceMetadata
from tailrace.kernels.reference.backend import ReferenceBackend
from tailrace.kernels.select import select_backend
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.loader import load_model
from tests.kernels.cuda import flashinfer_stand_in
from tests.support.checkpoints import tiny_checkpoint
from tests.worker.models.running import expected_logits, our_logits, random_tokens

pytestmark = pytest.mark.timeout(1800)  # On a card, the first use of each kernel compiles it.

CPU = torch.device("cpu")
SHAPE = PagedKV(heads=4, kv_heads=2, head_dim=64, scale=0.125)
PAGES = 12


@pytest.fixture
def stand_in(monkeypatch):
    return flashinfer_stand_in.install(monkeypatch)


@pytest.fixture(params=["stand_in", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda":
        return torch.device("cuda", 0)
    request.getfixturevalue("stand_in")
    return CPU


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("qwen3"), "qwen3", head_dim=64)


class Served:
    """The tiny model on caches full of NaN, beside an eager run on caches of its own."""

    def __init__(self, folder, device, max_spans):
        self.backend = FlashInferBackend(device, torch.float16, [SHAPE])
        self.model = load_model(Checkpoint.open(str(folder)), self.backend, 128)
        self.caches, self.eager_caches = (
            [self.backend.allocate(shape, PAGES) for shape in self.model.state] for _ in range(2)
        )
        for cache in self.caches + self.eager_caches:
            cache.data.fill_(torch.nan)
        with capture_logs() as logs:
            self.execute = self.backend.executor(self.model.forward, self.caches, max_spans)
        assert not logs, "capture failed"

    def check(self, spans, rows=None):
        (tokens,) = random_tokens(sum(span.length for span in spans))
        step = ForwardBatch(tokens, spans, list(range(len(tokens))) if rows is None else rows)
        actual = self.execute(step)
        inputs = self.backend.inputs(step, self.eager_caches)
        expected = self.model.forward(inputs, self.eager_caches)
        torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)
        for ours, theirs in zip(self.caches, self.eager_caches, strict=True):
            torch.testing.assert_close(
                ours.data[:PAGES], theirs.data[:PAGES], atol=0.05, rtol=0, equal_nan=True
            )


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.float16, SHAPE),
        (torch.float16, PagedKV(7, 1, 64, 0.2, sinks=True)),
        (torch.float16, PagedKV(4, 2, 64, 0.125, window=5)),
        (torch.float16, PagedKV(8, 1, 64, 0.125, window=17, sinks=True)),
        (torch.bfloat16, PagedKV(3, 3, 128, 0.05)),
        (torch.bfloat16, PagedKV(10, 2, 128, 0.0625, sinks=True)),
    ],
)
def test_attention_equals_the_reference_among_stale_nan(device, dtype, shape):
    backend, reference = (
        FlashInferBackend(device, dtype, [shape]),
        ReferenceBackend(CPU, torch.float32),
    )
    ours, theirs = backend.allocate(shape, PAGES), reference.allocate(shape, PAGES)
    ours.data.fill_(torch.nan)
    first, second, fork = [7, 2, 9, 11], [0, 5], [7, 3]  # With pages to spare, and a shared one.
    heads = shape.heads + 2 * shape.kv_heads
    generator = torch.Generator().manual_seed(0)
    for spans in (
        [SequenceMetadata(0, 21, first), SequenceMetadata(0, 1, second)],
        [
            SequenceMetadata(1, 14, second),
            SequenceMetadata(21, 1, first),
            SequenceMetadata(16, 5, fork),
        ],
        [SequenceMetadata(22, 9, first)],
        [
            SequenceMetadata(31, 1, first),
            SequenceMetadata(15, 1, second),
            SequenceMetadata(21, 1, fork),
        ],
        [SequenceMetadata(32, 1, first), SequenceMetadata(16, 1, second)],
    ):
        spans = [within_reach(span, shape) for span in spans]
        tokens = sum(span.length for span in spans)
        qkv = torch.randn(tokens, heads, shape.head_dim, generator=generator).to(dtype)
        actual, expected = (
            attend(side, spans, qkv, cache)
            for side, cache in [(backend, ours), (reference, theirs)]
        )
        torch.testing.assert_close(actual, expected, atol=0.03, rtol=0)


def within_reach(span, shape):
    if shape.window is None:
        return span
    passed = span.first_visible(shape) // 16
    return span._replace(pages=(), window_pages=[NOWHERE] * passed + span.pages[passed:])


def attend(backend, spans, qkv, cache):
    shape = cache.shape
    heads = [shape.heads, shape.kv_heads, shape.kv_heads]
    q, k, v = qkv.to(backend.device, backend.dtype).split(heads, dim=1)
    sinks = torch.linspace(-1, 5, shape.heads, device=backend.device) if shape.sinks else None
    return backend.plan(spans, [cache]).attend(q, k, v, cache, sinks).to(CPU, torch.float32)


def test_long_window_equals_the_reference_where_flashinfer_splits_it(device):
    shape = PagedKV(4, 2, 64, 0.125, window=600, sinks=True)
    sides = FlashInferBackend(device, torch.float16, [shape]), ReferenceBackend(CPU, torch.float32)
    caches = [side.allocate(shape, 64) for side in sides]
    caches[0].data.fill_(torch.nan)
    generator = torch.Generator().manual_seed(0)
    for start, length in [(0, 900), (900, 70), (970, 1)]:
        spans = [within_reach(SequenceMetadata(start, length, list(range(64))), shape)]
        qkv = torch.randn(length, 8, 64, generator=generator).half()
        actual, expected = (attend(s, spans, qkv, c) for s, c in zip(sides, caches, strict=True))
        torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)


def test_model_equals_transformers_through_prefill_and_graphs(device, folder):
    sequences = random_tokens(40, 21, 36)
    backend = FlashInferBackend(device, torch.float16, [SHAPE])
    actual = our_logits(folder, backend, sequences, chunks=(13, 1, 1, 1, 1, 1, 1, 1))
    torch.testing.assert_close(actual, expected_logits(folder, sequences), atol=0.1, rtol=0)


def test_graphs_equal_eager_steps_and_padding_touches_no_live_page(device, folder):
    served = Served(folder, device, max_spans=6)
    pages = [[index, PAGES - 1 - index] for index in range(6)]
    lengths = [14, 3, 15, 16, 1, 9]
    served.check(
        [SequenceMetadata(0, length, own) for length, own in zip(lengths, pages, strict=True)]
    )
    for running in ([0, 1, 2, 3, 4, 5], [5, 0, 2], [3], [4, 3, 2, 1, 0], [2, 0], [1, 2, 3]):
        served.check([SequenceMetadata(lengths[index], 1, pages[index]) for index in running])
        for index in running:
            lengths[index] += 1


@pytest.mark.parametrize("rows", [[], [0, 2]])
def test_graph_returns_only_the_rows_asked_for(device, folder, rows):
    Served(folder, device, max_spans=4).check(
        [SequenceMetadata(0, 1, [page]) for page in range(3)], rows
    )


def test_graph_takes_more_shared_pages_than_the_pool_holds(device, folder):
    served = Served(folder, device, max_spans=4)
    prefix = list(range(7))
    served.check([SequenceMetadata(0, 112, prefix)])
    served.check([SequenceMetadata(112, 1, [*prefix, own]) for own in range(7, 11)])


@pytest.mark.cuda
def test_flashinfer_is_the_default_on_a_card():
    backend = select_backend(
        device="auto",
        dtype="auto",
        kernels="auto",
        threads=None,
        stored_dtype=torch.float16,
        shapes=[SHAPE],
    )
    assert backend.name == "flashinfer"


def test_model_that_cannot_be_captured_runs_eagerly(stand_in):
    backend = FlashInferBackend(CPU, torch.float16, [SHAPE])

    def forward(inputs, caches):
        return torch.full((1, 1), inputs.tokens[0].item())

    with capture_logs() as logs:
        execute = backend.executor(forward, [backend.allocate(SHAPE, 1)], 1)
    assert "capturing" in logs[0]["reason"]
    assert execute(ForwardBatch([7], [SequenceMetadata(0, 1, [0])], [0])) == 7


def flashinfer_tables(spans, page_size):
    spans = Spans(spans)
    lists = PageTable(SHAPE, page_size, CPU, 0, keeps=False).update(spans)
    columns = spans.token_offsets, lists.offsets, lists.pages, lists.last_page_fill
    return [torch.as_tensor(column).int() for column in columns]


def test_page_tables_mean_to_flashinfer_what_they_mean_to_us():
    from flashinfer.page import get_seq_lens

    spans = [
        SequenceMetadata(0, 16, [4, 1]),
        SequenceMetadata(16, 1, [2, 3]),
        SequenceMetadata(30, 2, [0, 5, 6]),
    ]
    _, offsets, pages, fill = flashinfer_tables(spans, 16)
    assert get_seq_lens(offsets, fill, 16).tolist() == [16, 17, 32]
    assert pages.tolist() == [4, 2, 3, 0, 5]


def test_stand_in_equals_flashinfers_own_reference_at_page_size_one():
    from flashinfer.trace.templates.attention import _gqa_paged_prefill_reference

    generator = torch.Generator().manual_seed(0)
    q, cache = (torch.randn(size, generator=generator) for size in [(5, 4, 64), (9, 2, 1, 2, 64)])
    spans = [SequenceMetadata(2, 3, [8, 1, 4, 0, 6]), SequenceMetadata(1, 2, [3, 7, 2])]
    *tables, fill = flashinfer_tables(spans, page_size=1)
    expected, expected_lse = _gqa_paged_prefill_reference(q, *cache.unbind(1), *tables, 0.2)
    actual, lse = flashinfer_stand_in.paged_attention(q, cache, *tables, fill, True, 0.2)
    torch.testing.assert_close((actual.bfloat16(), lse), (expected, expected_lse))


@pytest.mark.parametrize(
    ("dtype", "shape", "reason"),
    [(torch.float32, SHAPE, "float32"), (torch.float16, PagedKV(4, 2, 80, 0.1), "size 80")],
)
def test_missing_kernel_is_named(dtype, shape, reason):
    with pytest.raises(FlashInferUnavailable, match=reason):
        FlashInferBackend(CPU, dtype, [SHAPE, shape])


def test_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    with pytest.raises(FlashInferUnavailable, match="`cuda` extra"):
        FlashInferBackend(CPU, torch.float16, [SHAPE])


def test_failed_compilation_is_found_at_start(stand_in, monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("Ninja build failed. Ninja output:\nnvcc: not found")

    monkeypatch.setattr(flashinfer_stand_in.Prefill, "plan", fail)
    with pytest.raises(FlashInferUnavailable, match=r"^[^\n]*Ninja build failed[^\n]*CUDA_HOME$"):
        FlashInferBackend(CPU, torch.float16, [SHAPE])


@pytest.mark.parametrize("fault", [0.0, torch.nan])
def test_wrong_attention_is_found_at_start(stand_in, monkeypatch, fault):
    monkeypatch.setattr(flashinfer_stand_in, "paged_attention", lambda q, *rest: (q * fault, 0))
    with pytest.raises(FlashInferUnavailable, match="differs from the reference"):
        FlashInferBackend(CPU, torch.float16, [SHAPE])


def test_ninja_is_found_in_an_environment_that_is_not_active(stand_in, monkeypatch, tmp_path):
    (tmp_path / "ninja").touch(mode=0o755)
    monkeypatch.setenv("PATH", os.devnull)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    FlashInferBackend(CPU, torch.float16, [SHAPE])
    assert shutil.which("ninja") == str(tmp_path / "ninja")
