"""What a rank does in the tests of split models."""

from unittest import mock

import pytest
import torch

from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.state import NOWHERE, SequenceMetadata
from tailrace.kernels.reference.backend import ReferenceBackend
from tailrace.kernels.select import select_backend
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.interface import Capacity
from tailrace.worker.models.loader import load_model
from tests.worker.models.running import cpu_backend, our_logits, random_tokens


def logprobs(ranks, folder, kernels, on_card=None, **options):
    """Over steps of prefill, of decode, and of both. `on_card` is the dtype to use on one."""
    sequences = random_tokens(29, 22, vocab_size=Checkpoint.open(str(folder)).vocab_size)
    backend = _backend(ranks, folder, kernels, on_card)
    logits = our_logits(folder, backend, sequences, (17, 8, 1, 1, 1), ranks=ranks, **options)
    return torch.cat(logits).log_softmax(-1)


def with_image(ranks, folder, kernels):
    model = load_model(Checkpoint.open(str(folder)), cpu_backend(kernels), 16, ranks=ranks)
    image = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    span = SequenceMetadata(0, 5, [0], [0], NOWHERE, 0)
    step = ForwardBatch([3, -1, -3, 255, 128], [span], list(range(5)), embeddings=image)
    return model.executor(Capacity(1, 1, 1), 1)(step).clone()


def complaint(ranks, folder, token):
    model = load_model(Checkpoint.open(str(folder)), cpu_backend("native"), 16, ranks=ranks)
    with pytest.raises(ValueError, match="out of range") as caught:
        model.executor(Capacity(1), 1)(ForwardBatch([token], [SequenceMetadata(0, 1, [0])], [0]))
    return str(caught.value)


def refusal(ranks, folder, free):
    """What loading says if there are only `free` bytes."""
    with mock.patch("tailrace.worker.utils.devices.free_memory", return_value=free):
        try:
            sizes(ranks, folder)
        except SetupError as error:
            return str(error)
    return None


def sum_noise(ranks, tokens):
    part = torch.randn(tokens, 16, generator=torch.Generator().manual_seed(ranks.rank))
    ranks.sum(total := part.clone())
    return part, total


def first_says_no(ranks):
    return ranks.agree(ranks.rank > 0)


def sizes(ranks, folder, **options):
    """The bytes of the matrices that a rank keeps, and its model's footprint."""
    backend = _Weighing(torch.device("cpu"), torch.float32)
    model = load_model(Checkpoint.open(str(folder)), backend, 64, ranks=ranks, **options)
    return backend.held, model.footprint


class _Weighing(ReferenceBackend):
    held = 0

    def linear(self, weight, bias=None):
        self.held += weight.nbytes
        return super().linear(weight, bias)

    def gated_linear(self, gate, up):
        self.held += gate.nbytes + up.nbytes
        return super().gated_linear(gate, up)

    def vocabulary(self, weight):
        self.held += weight.nbytes
        return super().vocabulary(weight)

    def expert_bank(self, shape, slots):
        self.held += slots * self.expert_bytes(shape)
        return super().expert_bank(shape, slots)


def _backend(ranks, folder, kernels, dtype):
    if not dtype:
        return cpu_backend(kernels)
    return select_backend(
        device=f"cuda:{ranks.rank}",
        dtype=dtype,
        kernels=kernels,
        threads=1,
        stored_dtype=torch.float32,
        shapes=Checkpoint.open(str(folder)).rank_shapes(ranks.size),
    )
