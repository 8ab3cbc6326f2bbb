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


@pytest.mark.parametrize(("rank", "family"), [(0, "llama"), (1, "llama"), (1, "minimax_m2")])
def test_a_share_is_captured_with_its_collectives(tmp_path, monkeypatch, rank, family):
    stand_in = flashinfer_stand_in.install(monkeypatch, {"BATCH_SIZES": (4,), "PROMPT_SIZES": ()})
    folder = tiny_checkpoint(tmp_path, family, head_dim=64, num_hidden_layers=1)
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
