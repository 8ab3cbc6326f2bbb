"""Mamba-2's Triton kernels against the reference, and what serves where one of them is wrong."""

import pytest
import torch
from structlog.testing import capture_logs

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda import mamba
from tailrace.kernels.cuda.backend import FlashInferBackend
from tailrace.kernels.cuda.delta_chunks import Prompts
from tailrace.kernels.cuda.delta_net import DeltaStep
from tailrace.kernels.cuda.tables import SlotTables, slot_columns, upload
from tailrace.kernels.interface.backend import Decay
from tailrace.kernels.interface.state import NOWHERE, Cache, HeadMatrices, SequenceMetadata
from tests.kernels.cuda import flashinfer_stand_in
from tests.kernels.cuda.triton_operands import checks

# The length, source and target of each span: fresh starts, forks of one source, and steps in place.
SHORT = [[(7, NOWHERE, 2), (1, NOWHERE, 0)], [(2, 2, 1), (1, 0, 0), (4, 2, 3)]]
LONG = [[(130, NOWHERE, 2), (64, NOWHERE, 0)], [(33, 2, 1), (20, 0, 0), (80, 2, 3)]]
MIXED = [[(2, NOWHERE, 2), (33, NOWHERE, 0), (0, NOWHERE, 3), (1, NOWHERE, 1)]]


def assert_as_the_reference(on, scan, steps, sizes=(4, 2, 12, 20), edit=lambda x: None):
    """The steps have two rows of padding, and slots that were never written hold NaN."""
    heads, groups, state_size, head_dim = sizes
    shape = HeadMatrices((heads, state_size, head_dim))
    ours, theirs = torch.full((2, 5, *shape.size), torch.nan, device=on.device)
    for parts in steps:
        spans = [SequenceMetadata(0, length, (), (), *slots) for length, *slots in parts]
        slots = SlotTables(*upload(slot_columns(spans), on.device))
        rows = len(slots.token_spans) + 2
        b, c = (on.view(rows, groups, state_size) for _ in range(2))
        decay = Decay(on.wide(heads).exp() / 32, on.wide(heads))
        x = mamba.ScanOperands(
            on.view(rows, heads, head_dim), b, c, on.view(rows, heads), decay, on.wide(heads)
        )
        edit(x)
        scan(x, ours, slots, DeltaStep.of(spans), out := torch.zeros_like(x.x))
        plan = on.reference.plan([span for span in spans if span.length], [])
        expected = plan.selective_scan(*x, Cache(shape, theirs))
        assert not out[-2:].any()
        for found, wanted in [(out[:-2], expected), (ours, theirs)]:
            tolerance = max(2e-3, 4 * torch.finfo(on.dtype).eps) * wanted.nan_to_num().abs().max()
            torch.testing.assert_close(found, wanted, atol=float(tolerance), rtol=0, equal_nan=True)


def by_token(x, states, slots, step, out):
    mamba.scan_tokens(x, states, slots, out)


def in_chunks(x, states, slots, step, out):
    lengths = slots.token_offsets.diff().tolist()
    mamba.scan_chunks(x, states, slots, Prompts(0, 0, lengths), out)


def forget_everything(x):
    x.dt[3, 0], x.decay.rate[0] = 200, 1.0  # Its exponential overflows.


@checks("_mamba_tokens")
def test_scan_by_token_equals_the_reference(on):
    assert_as_the_reference(on, by_token, SHORT, edit=forget_everything)


@pytest.mark.parametrize("edit", [forget_everything, lambda x: None], ids=["abrupt", "gentle"])
@checks("_mamba_chunks")
def test_scan_in_chunks_equals_the_reference(on, edit):
    assert_as_the_reference(on, in_chunks, LONG, (4, 2, 12, 40), edit)


def test_nan_in_one_prompt_does_not_reach_its_neighbours(on):
    def spoil(x):
        x.x[40:73], x.b[40:73], x.dt[40:73] = torch.nan, torch.nan, torch.nan

    steps = [[(40, NOWHERE, 0), (33, NOWHERE, 1), (40, NOWHERE, 2)]]
    assert_as_the_reference(on, in_chunks, steps, (1, 1, 16, 16), spoil)


@pytest.mark.parametrize(
    ("broken", "dropped"),
    [(None, []), ("scan_chunks", ["mamba_chunks"]), ("scan_tokens", ["mamba_tokens"])],
)
def test_kernel_that_differs_at_start_gives_way_to_a_plainer_one(on, monkeypatch, broken, dropped):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    if broken:
        monkeypatch.setattr(mamba, broken, lambda *operands: None)
    with capture_logs() as logs:
        assert_as_the_reference(on, mamba.MambaKernels().run, MIXED, (1, 1, 16, 16))
    assert [entry["kernel"] for entry in logs] == dropped


def test_steps_that_are_no_graphs_compare_the_kernels_only_once(monkeypatch):
    flashinfer_stand_in.install(monkeypatch)
    backend, compared = FlashInferBackend(torch.device("cpu"), torch.float16, []), []
    monkeypatch.setattr(mamba, "passes", lambda name, comparison: not compared.append(name))
    cache, ones = backend.allocate(HeadMatrices((1, 16, 16)), 1), torch.ones(1)
    x = torch.ones(1, 1, 16, dtype=torch.float16)
    for source in (NOWHERE, 0):
        plan = backend.plan([SequenceMetadata(0, 1, (), (), source, 0)], [cache])
        plan.selective_scan(x, x, x, x[..., 0], Decay(ones, ones), ones, cache)
    assert compared == ["mamba_tokens", "mamba_chunks"]
