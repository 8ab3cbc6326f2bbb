"""What the tests of Triton kernels share, beside the fixture `on`."""

import torch

from tailrace.kernels.reference.backend import ReferenceBackend

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.05}


class Operands:
    def __init__(self, device, dtype):
        self.device, self.dtype = torch.device(device), dtype
        self.reference = ReferenceBackend(self.device, dtype)
        self.generator = torch.Generator().manual_seed(0)

    def wide(self, *size):
        return torch.randn(size, generator=self.generator).to(self.device)

    def view(self, *size):
        """Of an activation, with gaps between its rows."""
        return self.wide(*size[:-1], size[-1] + 3).to(self.dtype)[..., 1:-2]

    def integers(self, low, high, *size):
        return torch.randint(low, high, size, generator=self.generator).to(self.device)

    def assert_close(self, actual, expected):
        tolerance = _TOLERANCES[self.dtype]
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def checks(*kernels):
    """Names the kernels that a test holds to the reference. It fails unless it launches them."""

    def mark(test):
        test.kernels = set(kernels)
        return test

    return mark
