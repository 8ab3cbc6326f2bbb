"""Which kernels serve Gated DeltaNet, and that they share state: on the stand-in and a card."""

import sys
from functools import partial
from itertools import accumulate

import pytest
import torch
from structlog.testing import capture_logs

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda import delta_chunks, delta_net, recurrent
from tailrace.kernels.cuda.backend import FlashInferBackend
from tailrace.kernels.cuda.delta_net import DeltaKernels, DeltaStep
from tailrace.kernels.cuda.recurrent import DeltaOperands
from tailrace.kernels.cuda.tables import SlotTables, slot_columns, upload
from tailrace.kernels.interface.backend import Decay, ForwardBatch
from tailrace.kernels.interface.state import NOWHERE, Recurrent, SequenceMetadata
from tests.kernels.cuda import flashinfer_delta_stand_in, flashinfer_stand_in
from tests.kernels.cuda.triton_operands import Operands

pytestmark = pytest.mark.timeout(1800)  # On a card, the first use of each kernel compiles it.

SLOTS = 5
# The length, source and target of each span. A length of 3 stands for a prompt, 4 for a long one.
STEPS = [
    [(1, NOWHERE, 0), (4, NOWHERE, 2)],
    [(1, 2, 1), (1, 0, 0), (1, 2, 3)],
    [(1, NOWHERE, 4), (1, 1, 1)],
    [(3, 4, 2), (2, 3, 3), (4, 0, 0), (3, 4, 1)],
    [(1, 2, 2), (1, 0, 0), (1, 1, 1)],
]
ON_A_CARD = {3: 100, 4: 1500}
SIZES = {"BATCH_SIZES": (4,), "PROMPT_SIZES": (40,)}


@pytest.fixture
def stand_in(monkeypatch):
    # The interpreter takes milliseconds for each token of each program.
    monkeypatch.setattr(delta_net, "delta_rule", partial(recurrent.delta_rule, columns=128))
    wide = partial(delta_chunks.chunked_delta_rule, tile=delta_chunks.ScanTile(128))

    def ours(*arguments, **options):
        device.delta_kernels.append("ours")
        wide(*arguments, **options)

    monkeypatch.setattr(delta_net, "chunked_delta_rule", ours)
    monkeypatch.setattr(delta_net, "SHORTEST_PROMPT", 3)
    monkeypatch.setattr(delta_net, "PARALLEL_FROM_TOKENS", 4)
    monkeypatch.setattr(delta_net, "PROBE_LENGTHS", (3, 3, 3))
    monkeypatch.setattr(delta_net, "PROBE_STATES", (3,))
    return (device := flashinfer_stand_in.install(monkeypatch, SIZES))


def check(device, dtype, key_heads=1, dim=128, ready=lambda: None):
    """Runs `STEPS` beside the reference, and returns why each kernel gave way at start."""
    on, kernels, heads = Operands(device, dtype), DeltaKernels(), 2 * key_heads
    theirs = on.reference.allocate(Recurrent.of_delta_rule(heads, dim, dim), SLOTS)
    states = theirs.data.fill_(torch.nan).clone()
    decay = Decay(on.wide(heads).exp() / 8, on.wide(heads))

    def compare(parts):
        lengths = ON_A_CARD if device == "cuda" else {}
        spans = [SequenceMetadata(0, lengths.get(n, n), (), (), *slots) for n, *slots in parts]
        slots = SlotTables(*upload(slot_columns(spans), on.device))
        qkv = on.wide(len(slots.token_spans), 2 * heads, dim).to(dtype)
        gates = on.wide(len(qkv), 2 * heads).to(dtype).chunk(2, dim=1)
        x = DeltaOperands(*qkv.split([key_heads, key_heads, heads], dim=1), *gates, decay)
        expected = on.reference.plan(spans, [theirs]).delta_rule(*x, theirs)
        actual = kernels.run(x, states, slots, DeltaStep.of(spans))
        tolerance = 0.03 * float(expected.abs().max())
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)

    with capture_logs() as logs:
        compare([(1, NOWHERE, 0)])
    ready()
    for parts in STEPS:
        compare(parts)
    return {entry["kernel"]: entry["reason"] for entry in logs if "reason" in entry}


@pytest.mark.parametrize(
    ("capability", "dtype", "dim", "used"),
    [
        ((9, 0), torch.bfloat16, 128, "parallel decode prefill parallel decode"),
        ((8, 6), torch.bfloat16, 128, "prefill prefill prefill"),
        ((12, 0), torch.float16, 128, "parallel prefill parallel"),
        ((9, 0), torch.float16, 32, "ours ours ours"),
        ((7, 5), torch.float16, 32, ""),
    ],
)
def test_each_card_gets_its_kernels_and_they_share_state(stand_in, capability, dtype, dim, used):
    stand_in.capability = capability
    assert not check("cpu", dtype, dim=dim, ready=stand_in.delta_kernels.clear)
    assert stand_in.delta_kernels == used.split()


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_flashinfers_kernels_pass_their_probes_and_equal_the_reference(dtype):
    pytest.importorskip("cutlass.cute", reason="FlashInfer's DeltaNet needs the CuTe DSL")
    assert not check("cuda", dtype, key_heads=16)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_our_kernels_pass_their_probe_and_equal_the_reference(monkeypatch, dtype):
    monkeypatch.setitem(sys.modules, "flashinfer.gdn_prefill", None)
    assert "delta_chunks" not in check("cuda", dtype, key_heads=16)


def test_our_chunks_serve_when_flashinfers_do_not_load(stand_in, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer.gdn_prefill", None)
    reasons = check("cpu", torch.float16, ready=stand_in.delta_kernels.clear)
    assert list(reasons) == ["flashinfer_delta_prefill"]
    assert "gdn_prefill" in reasons["flashinfer_delta_prefill"]
    assert stand_in.delta_kernels == ["ours"] * 3


def test_the_recurrence_serves_when_all_others_differ(stand_in, monkeypatch):
    advance = flashinfer_delta_stand_in.advance

    def transposing(*arguments):
        out, state = advance(*arguments)
        return out, state.mT

    monkeypatch.setattr(flashinfer_delta_stand_in, "advance", transposing)
    monkeypatch.setattr(delta_net, "chunked_delta_rule", lambda *_, key_last: None)
    reasons = check("cpu", torch.bfloat16, ready=stand_in.delta_kernels.clear)
    assert list(reasons) == ["flashinfer_delta_prefill", "flashinfer_delta_decode", "delta_chunks"]
    assert set(reasons.values()) == {"it differs from the reference"}
    assert not stand_in.delta_kernels


def test_flashinfers_kernels_serve_in_and_between_padded_graphs(stand_in):
    on = Operands("cpu", torch.bfloat16)
    qkv, gates = on.wide(40, 3, 128).bfloat16(), on.wide(40, 2).bfloat16()
    decay = Decay(on.wide(1).exp() / 8, on.wide(1))

    def forward(inputs, caches):
        operands = *qkv[inputs.tokens].chunk(3, dim=1), *gates[inputs.tokens].chunk(2, dim=1)
        return inputs.plan.delta_rule(*operands, decay, caches[0]).flatten(1)[inputs.rows].float()

    ours, theirs = (
        backend.executor(forward, [backend.allocate(Recurrent.of_delta_rule(1, 128, 128), 3)], 4)
        for backend in (FlashInferBackend(on.device, on.dtype, []), on.reference)
    )
    stand_in.delta_kernels.clear()
    for parts in ([(35, NOWHERE, 0), (1, NOWHERE, 1)], [(2, 0, 2), (1, 1, 1)], [(1, 2, 2)]):
        spans = [SequenceMetadata(0, length, (), (), *slots) for length, *slots in parts]
        ends = [end - 1 for end in accumulate(span.length for span in spans)]
        step = ForwardBatch(list(range(ends[-1] + 1)), spans, ends)
        expected = theirs(step)
        torch.testing.assert_close(ours(step), expected, atol=0.03 * expected.abs().max(), rtol=0)
    assert stand_in.delta_kernels == ["parallel", "decode"]
    assert stand_in.replays == 4  # The prompt's step has two pieces.


@pytest.mark.parametrize("length", [3, 4], ids=["chunked", "parallel"])
def test_a_fault_in_one_prompt_fails_it_and_not_its_neighbour(stand_in, length):
    on = Operands("cpu", torch.float16)
    spans = [SequenceMetadata(0, length, (), (), NOWHERE, slot) for slot in range(3)]
    q, k, v = (on.view(3 * length, 1, 128) for _ in range(3))
    k[length, 0, 5], v[2 * length, 0, 7] = torch.nan, torch.inf
    gates, decay = on.view(3 * length, 2).chunk(2, dim=1), Decay(torch.ones(1), torch.ones(1))
    states, slots = torch.zeros(3, 1, 128, 128), SlotTables(*upload(slot_columns(spans), on.device))
    out = DeltaKernels().run(
        DeltaOperands(q, k, v, *gates, decay), states, slots, DeltaStep.of(spans)
    )
    assert [bool(part.isfinite().all()) for part in out.chunk(3)] == [True, False, False]
    assert [bool(state.isfinite().all()) for state in states] == [True, False, False]


def test_decode_rows_beside_prompts_stay_out_of_the_chunked_kernels():
    step = DeltaStep.of([SequenceMetadata(9, n, (), (), 0, 0) for n in (1, 1, 500, 40, 5, 32)])
    assert step == (False, ((2, 2, [500, 40]), (5, 547, [32])), 5)
