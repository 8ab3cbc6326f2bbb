import random

import pytest
import torch
from msgspec import msgpack

from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.state import NOWHERE, SequenceMetadata
from tailrace.worker.distributed.steps import EncodedStep, StepDecoder, StepEncoder

PAGE = 4
CPU = torch.device("cpu")


class Growing:
    """A sequence whose tables change in every way that its key allows."""

    def __init__(self, rng):
        self.rng, self.start, self.pages, self.window_pages = rng, 0, [], []
        self.key = rng.choice([None, rng.getrandbits(60), rng.getrandbits(60)])
        self.window, self.behind = rng.choice([None, 1, 3]), 0

    def span(self):
        rng, before = self.rng, self.start
        self.start = max(self.behind * PAGE, before + rng.choice([-3, 1, 1, 2, 9]))
        length, kept = rng.choice([1, 1, 6]), min(before, self.start) // PAGE
        size = -(-(self.start + length) // PAGE) + rng.randrange(3)
        for table in (self.pages, self.window_pages) if self.window else (self.pages,):
            table[kept:] = [rng.randrange(999) for _ in range(size - min(kept, len(table)))]
        if self.window:
            self.behind = max(self.behind, self.start // PAGE - self.window)
            self.window_pages[: self.behind] = [NOWHERE] * self.behind
        slots = rng.randrange(-1, 9), rng.randrange(9)
        return SequenceMetadata(self.start, length, self.pages, self.window_pages, *slots, self.key)


@pytest.mark.parametrize("seed", range(5))
def test_a_follower_rebuilds_every_step(seed):
    rng, encode, decode = random.Random(seed), StepEncoder(PAGE), StepDecoder(CPU)
    sequences = [Growing(rng) for _ in range(6)]
    for _ in range(200):
        if rng.random() < 0.1:
            sequences[rng.randrange(6)] = Growing(rng)
        spans = [each.span() for each in rng.sample(sequences, rng.randint(4, 6))]
        batch = ForwardBatch([rng.randrange(99)], spans, [0], rng.choice([None, [1, 2, 3]]))
        assert decode(msgpack.decode(msgpack.encode(encode(batch)), type=EncodedStep)) == batch


def test_a_decode_step_carries_one_page_however_long_its_sequence():
    encode, pages = StepEncoder(PAGE), list(range(1000, 5000))
    first, second = (
        msgpack.encode(
            encode(ForwardBatch([0], [SequenceMetadata(at, 1, pages, pages, key=7)], [0]))
        )
        for at in (PAGE * len(pages) - 2, PAGE * len(pages) - 1)
    )
    assert len(first) > 2 * len(pages)
    assert len(second) < 200


def test_tensors_stay_on_their_device_and_a_follower_makes_room_for_them():
    # A tensor on the meta device has no values to read.
    rows, sampled = torch.empty(2, 8, device="meta"), torch.empty(5, device="meta").long()
    batch = ForwardBatch([0], [], [], embeddings=rows, pending={0: 4}, sampled=sampled)
    ours = StepDecoder(CPU)(StepEncoder(PAGE)(batch))
    assert ours.pending == {0: 4}
    for blank, tensor in [(ours.embeddings, rows), (ours.sampled, sampled)]:
        assert (blank.shape, blank.dtype, blank.device) == (tensor.shape, tensor.dtype, CPU)
