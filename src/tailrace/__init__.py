"""Tailrace: an LLM server built on a queue. Its public Python names are those of the clients."""

from importlib import import_module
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
    from tailrace.client.batches import AsyncBatchClient, BatchClient
    from tailrace.client.errors import ApiError, TailraceError, Unreachable
    from tailrace.client.inbox import Backlog, BatchResult
    from tailrace.client.streams import AsyncClient, AsyncStream, Client, Stream
else:

    def __getattr__(name):
        """Every command imports this package, and few of them need a client's libraries."""
        for module in ("errors", "streams", "batches") if name in __all__ else ():
            if found := getattr(import_module(f"tailrace.client.{module}"), name, None):
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
