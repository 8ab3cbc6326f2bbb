import torch

from tailrace.kernels.cuda import page_tables
from tests.kernels.cuda.launches import FEW


def launches(capability):
    def launch(n):
        page_tables.splice(*(torch.empty(n, dtype=torch.int32) for _ in range(8)))

    return [(launch, FEW)]
