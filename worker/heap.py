"""The C allocator's heap."""

from __future__ import annotations

import ctypes


def trim_heap() -> None:
    """Gives the system the free pages between what is in use. Only glibc has a way to."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
