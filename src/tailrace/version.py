"""Which release of Tailrace this is."""

from __future__ import annotations

import functools
from importlib import metadata


@functools.cache
def version() -> str:
    try:
        return metadata.version("tailrace")
    except metadata.PackageNotFoundError:  # It runs from a source tree that was never installed.
        return "unknown"
