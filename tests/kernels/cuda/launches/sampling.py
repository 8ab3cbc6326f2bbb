import torch

from tailrace.kernels.cuda import sample
from tailrace.kernels.interface.sampling import Draw
from tests.kernels.cuda.launches import FEW


def launches(capability):
    return [(lambda n: sample.sample(torch.empty(n, 151936), [Draw(0)] * n), FEW)]
