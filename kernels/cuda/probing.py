"""Judges a kernel that is tried at start, and words its failure."""

from torch import Tensor

PROBE_TOLERANCE = 0.05  # Several roundings of bfloat16, on values of about 1.


def differs(actual: Tensor, expected: Tensor) -> bool:
    """Relative to the largest value. NaN differs from everything."""
    return not float((actual - expected).abs().max() / expected.abs().max()) < PROBE_TOLERANCE


def summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".:") or type(error).__name__
