"""Which kernels serve Gated DeltaNet, and that they share state: on the stand-in and a card."""

import sys
from functools import partial

import pytest
import torch
from structlog.testing import capture_logs

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda import delta_chunks, delta_net, recurrent
from tailrace.kernels.cuda.backend import FlashInferBackend
from tailrace.kernels.cuda.delta_net import DeltaStep
from tailrace.kernels.interface.backend import (
    NOWHERE,
    Decay,
    ForwardBatch,
    Recurrent,
    SequenceMetadata,
)
from tailrace.kernels.reference.backend import ReferenceBackend
from tests.kernels.cuda import flashinfer_delta_stand_in, flashinfer_stand_in

pytestmark = pytest.mark.timeout(1800)  # On a card, the first use of each kernel compiles it.

CPU = torch.device("cpu")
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
    return (device := flashinfer_stand_in.install(monkeypatch))


class Layer:
    """A model of one DeltaNet, whose operands are looked up by token."""

    def __init__(self, backend, key_heads, dim):
        generator = torch.Generator().manual_seed(0)
        self.backend, self.heads = backend, [key_heads, key_heads, 2 * key_heads]
        *tables, rate, bias = (
            torch.randn(size, generator=generator).to(backend.device)
            for size in [(256, 4 * key_heads, dim), (256, 4 * key_heads), *[2 * key_heads] * 2]
        )
        self.qkv, self.gates = (table.bfloat16().to(backend.dtype) for table in tables)
        self.decay = Decay(rate.exp() / 8, bias)
        self.cache = backend.allocate(Recurrent.of_delta_rule(2 * key_heads, dim, dim), SLOTS)
        self.cache.data.fill_(torch.nan)

    def __call__(self, parts, turn=0):
        spans = [SequenceMetadata(0, length, (), (), *slots) for length, *slots in parts]
        tokens = [(7 * turn + row) % 256 for row in range(sum(span.length for span in spans))]
        inputs = self.backend.inputs(ForwardBatch(tokens, spans, []), [self.cache])
        q, k, v = self.qkv[inputs.tokens].split(self.heads, dim=1)
        a, b = self.gates[inputs.tokens].chunk(2, dim=1)
        return inputs.plan.delta_rule(q, k, v, a, b, self.decay, self.cache).float().cpu()


def check(device, dtype, key_heads=1, dim=128, ready=lambda: None):
    """Runs `STEPS` beside the reference, and returns why each kernel gave way at start."""
    ours = Layer(FlashInferBackend(device, dtype, []), key_heads, dim)
    theirs = Layer(ReferenceBackend(CPU, torch.float32), key_heads, dim)
    with capture_logs() as logs:
        ours([(1, NOWHERE, 0)])
    ready()
    for turn, parts in enumerate(STEPS):
        if device != CPU:
            parts = [(ON_A_CARD.get(length, length), *slots) for length, *slots in parts]
        expected = theirs(parts, turn)
        tolerance = 0.03 * float(expected.abs().max())
        torch.testing.assert_close(ours(parts, turn), expected, atol=tolerance, rtol=0)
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
    assert not check(CPU, dtype, dim=dim, ready=stand_in.delta_kernels.clear)
    assert stand_in.delta_kernels == used.split()


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_flashinfers_kernels_pass_their_probes_and_equal_the_reference(dtype):
    pytest.importorskip("cutlass.cute", reason="FlashInfer's DeltaNet needs the CuTe DSL")
    assert not check(torch.device("cuda", 0), dtype, key_heads=16)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_our_kernels_pass_their_probe_and_equal_the_reference(monkeypatch, dtype):
    monkeypatch.setitem(sys.modules, "flashinfer.gdn_prefill", None)
    assert "delta_chunks" not in check(torch.device("cuda", 0), dtype, key_heads=16)


def test_our_chunks_serve_when_flashinfers_do_not_load(stand_in, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer.gdn_prefill", None)
    reasons = check(CPU, torch.float16, ready=stand_in.delta_kernels.clear)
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
    reasons = check(CPU, torch.bfloat16, ready=stand_in.delta_kernels.clear)
    assert list(reasons) == ["flashinfer_delta_prefill", "flashinfer_delta_decode", "delta_chunks"]
    assert set(reasons.values()) == {"it differs from the reference"}
    assert not stand_in.delta_kernels


def test_decode_rows_beside_prompts_stay_out_of_the_chunked_kernels():
    step = DeltaStep.of([SequenceMetadata(9, n, (), (), 0, 0) for n in (1, 1, 500, 40, 5, 32)])
    assert step == (False, ((2, 2, [500, 40]), (5, 547, [32])), 5)
