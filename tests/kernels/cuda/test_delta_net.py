"""Gated DeltaNet at the head size that FlashInfer has kernels for: on the stand-in and a card."""

import sys

import pytest
import torch
from structlog.testing import capture_logs

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda import delta_net, graphs, recurrent
from tailrace.kernels.cuda.backend import FlashInferBackend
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
# The length, source and target of each span.
STEPS = [
    [(3, NOWHERE, 2), (1, NOWHERE, 0)],
    [(1, 2, 1), (1, 0, 0), (1, 2, 3)],
    [(1, NOWHERE, 4), (1, 1, 1)],
    [(2, 4, 2), (1, 3, 3)],
    [(1, 2, 2)],
]


@pytest.fixture
def stand_in(monkeypatch):
    # The interpreter takes milliseconds for each token of each program.
    monkeypatch.setattr(recurrent, "_COLUMNS", 128)
    monkeypatch.setattr(delta_net, "PROBE_LENGTHS", (2, 1, 1, 1))
    monkeypatch.setattr(delta_net, "PROBE_STATES", (3,))
    return flashinfer_stand_in.install(monkeypatch)


class Layer:
    """A model of one DeltaNet, whose operands are looked up by token."""

    def __init__(self, backend, key_heads, dim):
        generator = torch.Generator().manual_seed(0)
        self.dim, self.heads = dim, [key_heads, key_heads, 2 * key_heads]
        *tables, rate, bias = (
            torch.randn(size, generator=generator).to(backend.device)
            for size in [(256, 4 * key_heads, dim), (256, 4 * key_heads), *[2 * key_heads] * 2]
        )
        self.qkv, self.gates = (table.bfloat16().to(backend.dtype) for table in tables)
        self.decay = Decay(rate.exp() / 8, bias)
        cache = backend.allocate(Recurrent.of_delta_rule(2 * key_heads, dim, dim), SLOTS)
        cache.data.fill_(torch.nan)
        self.execute = backend.executor(self.forward, [cache], 4)

    def forward(self, inputs, caches):
        q, k, v = self.qkv[inputs.tokens].split(self.heads, dim=1)
        a, b = self.gates[inputs.tokens].chunk(2, dim=1)
        return inputs.plan.delta_rule(q, k, v, a, b, self.decay, caches[0]).flatten(1).float()


def check(monkeypatch, device, dtype, key_heads=1, dim=128, stretch=1, ready=lambda: None):
    """Runs `STEPS` beside the reference, and returns what was logged at start."""
    monkeypatch.setattr(graphs, "BATCH_SIZES", (4,))
    with capture_logs() as logs:
        ours = Layer(FlashInferBackend(device, dtype, []), key_heads, dim)
    theirs = Layer(ReferenceBackend(CPU, torch.float32), key_heads, dim)
    ready()
    for turn, parts in enumerate(STEPS):
        spans = [
            SequenceMetadata(0, 1 + (length - 1) * stretch, (), (), *slots)
            for length, *slots in parts
        ]
        rows = list(range(sum(span.length for span in spans)))
        step = ForwardBatch([(7 * turn + row) % 256 for row in rows], spans, rows)
        expected = theirs.execute(step)
        tolerance = 0.03 * float(expected.abs().max())
        torch.testing.assert_close(ours.execute(step).cpu(), expected, atol=tolerance, rtol=0)
    return [entry for entry in logs if entry["log_level"] == "warning"]


@pytest.mark.parametrize(
    ("capability", "dtype", "dim", "used"),
    [
        ((9, 0), torch.bfloat16, 128, "prefill decode prefill decode"),
        ((8, 6), torch.bfloat16, 128, "prefill prefill"),
        ((12, 0), torch.float16, 128, "prefill prefill"),
        ((9, 0), torch.bfloat16, 32, ""),
    ],
)
def test_each_card_gets_its_kernels_and_they_share_state(
    stand_in, monkeypatch, capability, dtype, dim, used
):
    stand_in.capability = capability
    assert not check(monkeypatch, CPU, dtype, dim=dim, ready=stand_in.delta_kernels.clear)
    assert stand_in.delta_kernels == used.split()
    assert stand_in.replays == 2


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_flashinfers_kernels_pass_their_probes_and_equal_the_reference(monkeypatch, dtype):
    assert not check(monkeypatch, torch.device("cuda", 0), dtype, key_heads=16, stretch=100)


def test_ours_serves_when_a_kernel_does_not_load(stand_in, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer.gdn_prefill", None)
    (warning,) = check(monkeypatch, CPU, torch.bfloat16, ready=stand_in.delta_kernels.clear)
    assert warning["kernel"] == "delta_prefill"
    assert "gdn_prefill" in warning["reason"]
    assert stand_in.delta_kernels == ["decode", "decode"]


def test_ours_serves_when_the_kernels_leave_another_state(stand_in, monkeypatch):
    advance = flashinfer_delta_stand_in.advance

    def transposing(reference, call, *operands):
        out, state = advance(reference, call, *operands), call.initial_state[operands[-1]]
        state.copy_(state.mT.clone())
        return out

    monkeypatch.setattr(flashinfer_delta_stand_in, "advance", transposing)
    warnings = check(monkeypatch, CPU, torch.bfloat16, ready=stand_in.delta_kernels.clear)
    assert [warning["reason"] for warning in warnings] == ["it differs from ours"] * 2
    assert not stand_in.delta_kernels
