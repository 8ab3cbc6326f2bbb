"""Tailrace: an LLM server built on a queue. Its public Python names are those of the clients."""

from typing import TYPE_CHECKING

__all__ = [
    "ApiError",
    "AsyncBatchClient",
    "AsyncClient",
    "AsyncStream",
    "Backlog",
    "BatchClient",
    "BatchResult",
    "Client",
    "Stream",
    "TailraceError",
    "Unreachable",
]

if TYPE_CHECKING:
    from tailrace.client import (
        ApiError,
        AsyncClient,
        AsyncStream,
        Client,
        Stream,
        TailraceError,
        Unreachable,
    )
    from tailrace.client.batches import AsyncBatchClient, Backlog, BatchClient, BatchResult
else:

    def __getattr__(name):
        """Every command imports this package, and few of them need a client's libraries."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tailrace import client

        if name in client.__all__:
            return getattr(client, name)
        from tailrace.client import batches

        return getattr(batches, name)
