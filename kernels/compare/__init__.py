"""Compares any back end with the reference, so that users can verify kernels on their hardware."""

from __future__ import annotations

import torch
from torch import Tensor

from tailrace.kernels.compare.cases import CASES, RandomOperands
from tailrace.kernels.interface import Backend
from tailrace.kernels.reference import ReferenceBackend

__all__ = ["CASES", "TOLERANCE", "difference"]

TOLERANCE = 0.03
"""A few roundings of bfloat16, or one of activations or cached keys to 8 bits."""


def difference(backend: Backend, case: str) -> float:
    """The case's worst error, as a share of the largest value of its result. NaN is infinite."""
    reference = ReferenceBackend(torch.device("cpu"), torch.float32)
    actual, expected = (
        # Copied at once, since a result lasts only until the next call.
        [
            x.to("cpu", torch.float32, copy=True)
            for x in CASES[case](RandomOperands(each, backend.dtype))
        ]
        for each in (backend, reference)
    )
    return max(_error(*pair) for pair in zip(actual, expected, strict=True))


def _error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape or not actual.isfinite().all():
        return torch.inf
    return float((actual - expected).abs().max() / expected.abs().max())
