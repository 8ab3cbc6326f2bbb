"""DeepSeek V4 on the GPU back end, from its own release."""

import pytest
import torch
from structlog.testing import capture_logs

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda.fused import FusedBackend
from tailrace.kernels.reference.backend import ReferenceBackend
from tailrace.worker.models.checkpoint import Checkpoint
from tests.kernels.cuda import flashinfer_stand_in
from tests.support.deepseek_v4 import plain_checkpoint, released
from tests.worker.models.running import our_logits, random_tokens

pytestmark = pytest.mark.timeout(1800)  # On a card, the first use of each kernel compiles it.


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_release_equals_the_reference_and_is_captured_with_our_kernels(
    tmp_path, monkeypatch, place
):
    folder = released(plain_checkpoint(tmp_path / "plain"), tmp_path / "packed", "deepseek")
    sequences, chunks, overrides = random_tokens(270, 45), (125, 1, 1, 1, 1, 7), {}
    if place == "cpu":  # The interpreter is slow, so it gets the first two layers and few tokens.
        card = flashinfer_stand_in.install(monkeypatch, {"BATCH_SIZES": (2,), "PROMPT_SIZES": ()})
        card.capability = (8, 0)  # Later cards round activations to FP8.
        sequences, chunks = random_tokens(8), (7, 1)
        overrides = {"num_hidden_layers": 2, "index_topk": 1, "hc_sinkhorn_iters": 2}
    shapes = [] if place == "cpu" else Checkpoint.open(str(folder)).shapes
    with capture_logs() as logs:
        ours = FusedBackend(torch.device(place), torch.float16, shapes)
        actual, expected = (
            torch.cat(our_logits(folder, backend, sequences, chunks, overrides))
            for backend in (ours, ReferenceBackend(torch.device("cpu"), torch.float32))
        )
    assert not [x for x in logs if "graphs" in x["event"] or "gives way" in x["event"]]
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    # Among a card's many rows, rounding may turn a close choice of experts or of entries.
    assert errors.max() < 0.01 if place == "cpu" else errors.median() < 0.25
    assert actual.isfinite().all()
