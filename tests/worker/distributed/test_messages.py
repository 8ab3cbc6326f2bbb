from dataclasses import replace

import torch

from tailrace.kernels.interface.backend import ForwardBatch, SequenceMetadata
from tailrace.worker.distributed import messages as orders

STEP = ForwardBatch(
    [5, -1, -2],
    [SequenceMetadata(17, 1, [3, 9], [-1, 4], 2, 6), SequenceMetadata(0, 2, [8], [])],
    [0, 2],
)


def sent(step):
    return orders.decode_order(orders.encode(orders.RunStep.of(0, step))).step()


def test_step_arrives_as_it_was_sent():
    assert sent(STEP) == STEP
    assert sent(STEP).spans[0].target == 6


def test_embeddings_arrive_bit_for_bit():
    step = replace(STEP, places=list(range(9)), embeddings=torch.randn(5, 2).T)
    arrived = sent(step)
    assert arrived.places == step.places
    assert torch.equal(arrived.embeddings, step.embeddings)
