import torch

from tests.worker.models.running import random_tokens

SEQUENCES = random_tokens(75, 3, 40)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=5e-4, rtol=0)
