"""GLM-4.5, MiniMax M2 and Qwen3-VL on the GPU back end, where they differ from other families."""

import pytest
import torch
from structlog.testing import capture_logs

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda import fused
from tailrace.kernels.cuda.backend import FlashInferBackend
from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.experts import Router, Routing
from tailrace.kernels.interface.state import SequenceMetadata
from tailrace.kernels.reference.backend import ReferenceBackend
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.interface import Capacity
from tailrace.worker.models.loader import load_model
from tests.kernels.cuda import flashinfer_stand_in
from tests.support.checkpoints import tiny_checkpoint
from tests.worker.models.running import our_logits, random_tokens

CPU = torch.device("cpu")
places = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])


def backend_on(place, monkeypatch, kind=fused.FusedBackend):
    if place == "cpu":
        flashinfer_stand_in.install(monkeypatch, {"BATCH_SIZES": (1,), "PROMPT_SIZES": ()})
    return kind(torch.device(place), torch.float16, [])


@places
def test_minimax_is_captured_with_our_kernels(tmp_path, monkeypatch, place):
    tiny_checkpoint(tmp_path, "minimax_m2", head_dim=64, num_hidden_layers=1)
    backends = backend_on(place, monkeypatch), ReferenceBackend(CPU, torch.float32)
    with capture_logs() as logs:
        actual, expected = (our_logits(tmp_path, x, random_tokens(6), (4, 1, 1)) for x in backends)
    assert not [x for x in logs if "graphs" in x["event"] or "gives way" in x["event"]]
    torch.testing.assert_close(actual, expected, atol=0.1, rtol=0)


def test_routing_that_differs_from_the_reference_gives_way(monkeypatch):
    backend, right = backend_on("cpu", monkeypatch), fused.route
    monkeypatch.setattr(fused, "route", lambda *x: Routing(*(y.flip(1) for y in right(*x))))
    logits, router = torch.arange(8.0)[None] / 4, Router(8, 2, True, scoring="sigmoid")
    assert backend.route(logits, router).experts.tolist() == [[7, 6]]


@places
def test_graphs_carry_on_from_an_image_that_two_steps_shared(tmp_path, monkeypatch, place):
    checkpoint = Checkpoint.open(str(tiny_checkpoint(tmp_path, "qwen3_vl", head_dim=64)))
    image = torch.randn(6, 64, generator=torch.Generator().manual_seed(0))

    def run(backend):
        execute = load_model(checkpoint, backend, 16).executor(Capacity(1), 1)
        first, second = image.to(backend.device).split([4, 2])
        steps = [
            ForwardBatch([3, -1, -3], [SequenceMetadata(0, 3, [0])], [2], embeddings=first),
            ForwardBatch([-1, 9], [SequenceMetadata(3, 2, [0])], [1], embeddings=second),
            ForwardBatch([7], [SequenceMetadata(5, 1, [0])], [0], places=[4, 4, 4]),
        ]
        return torch.cat([execute(step).to(CPU, copy=True) for step in steps])

    expected = run(ReferenceBackend(CPU, torch.float32))
    actual = run(backend_on(place, monkeypatch, FlashInferBackend))
    torch.testing.assert_close(actual, expected, atol=0.1, rtol=0)
