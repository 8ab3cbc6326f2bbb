import torch

from tailrace.kernels.cuda import copies
from tests.kernels.cuda.launches import FEW


def launches(capability):
    def launch(n):
        tiles, indices = torch.empty(n, 4, dtype=torch.int64), torch.empty(n, dtype=torch.int64)
        for gather in (True, False):
            copies.stage(tiles, indices, torch.empty(n, 4 * n, dtype=torch.uint8), gather=gather)

    return [(launch, FEW)]
