"""The comparison at start, which a kernel must pass before it takes the place of a plainer one."""

from collections.abc import Callable, Sequence

import structlog
import torch
from torch import Tensor

log = structlog.get_logger()

PROBE_TOLERANCE = 0.05  # Several roundings of bfloat16, on values of about 1.

Results = Tensor | Sequence[Tensor]
Comparison = Callable[[], tuple[Results, Results]]
"""Runs a kernel on operands of its own. Returns what it gave, and what it should have given."""


def passes(name: str, comparison: Comparison, tolerance: float = PROBE_TOLERANCE) -> bool:
    """Logs why, if not. It waits for the device, so it belongs before the first step."""
    try:
        actual, expected = ([x] if isinstance(x, Tensor) else x for x in comparison())
        if not any(differs(x, y, tolerance) for x, y in zip(actual, expected, strict=True)):
            return True
        reason = "it differs from the reference"
    except Exception as error:  # Compilers, the driver and libraries each have types of their own.
        log.debug("A kernel failed", kernel=name, exc_info=True)
        reason = summary(error)
    log.info("A kernel gives way to a plainer one", kernel=name, reason=reason)
    return False


def differs(actual: Tensor, expected: Tensor, tolerance: float = PROBE_TOLERANCE) -> bool:
    """Floats relative to the largest value, and integers exactly. NaN differs from everything."""
    if actual.shape != expected.shape:
        return True
    if not expected.is_floating_point():
        return not torch.equal(actual, expected)
    error = (actual.float() - expected.float()).abs().max()
    return not error <= tolerance * expected.float().abs().max() < torch.inf


def summary(error: Exception) -> str:
    """Its first line, or a compiler's complaint if it quotes a failed build."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return next((line for line in lines if "error:" in line), lines[0]).strip().rstrip(".:")
