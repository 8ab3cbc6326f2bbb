"""One rank's share of a model inside a graph. Its peer is a stand-in, as NCCL needs cards."""

from dataclasses import dataclass, field

import pytest
import torch

from tailrace.kernels.cuda.backend import FlashInferBackend
from tailrace.kernels.interface.ranks import Ranks
from tailrace.kernels.reference.backend import ReferenceBackend
from tests.kernels.cuda import flashinfer_stand_in
from tests.support.checkpoints import tiny_checkpoint
from tests.worker.models.running import our_logits, random_tokens

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Mirrored(Ranks):
    """Its peer has the same sums, and logits of 1."""

    votes: list = field(default_factory=list)
    gathered: set = field(default_factory=set)

    def sum(self, x):
        x.mul_(2)

    def gather(self, x, *others):
        self.gathered.update(part.dtype for part in (x, *others))
        for other in others:
            other.fill_(1)

    def agree(self, yes):
        self.votes.append(yes)
        return yes


@pytest.mark.parametrize("rank", [0, 1])
def test_a_share_is_captured_with_its_collectives(tmp_path, monkeypatch, rank):
    stand_in = flashinfer_stand_in.install(monkeypatch, {"BATCH_SIZES": (4,), "PROMPT_SIZES": ()})
    folder = tiny_checkpoint(tmp_path, head_dim=64, num_hidden_layers=1)
    ranks = Mirrored(rank, 2)
    expected, actual = (
        our_logits(folder, backend, random_tokens(8), (4, 1, 1, 1, 1), ranks=ranks)
        for backend in (
            ReferenceBackend(CPU, torch.float16),
            FlashInferBackend(CPU, torch.float16, []),
        )
    )
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)
    assert stand_in.replays == 5
    assert ranks.gathered == {torch.float16}
    assert len(ranks.votes) > 2  # One for each load, and the rest for the graphs.


def test_norms_over_the_heads_of_all_ranks_are_captured(tmp_path, monkeypatch):
    fused = pytest.importorskip("tailrace.kernels.cuda.fused")  # Plainer experts wait for the host.
    stand_in = flashinfer_stand_in.install(monkeypatch, {"BATCH_SIZES": (1,), "PROMPT_SIZES": ()})
    monkeypatch.setattr(fused, "passes", lambda *comparison: False)
    folder = tiny_checkpoint(tmp_path, "minimax_m2", head_dim=64, num_hidden_layers=1)
    backends = ReferenceBackend(CPU, torch.float16), fused.FusedBackend(CPU, torch.float16, [])
    expected, actual = (
        our_logits(folder, x, random_tokens(2), (1,), ranks=Mirrored(1, 2)) for x in backends
    )
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)
    assert stand_in.replays == 2
