"""A client for gateways, whose streams go on through the loss of any of them."""

from tailrace.client.errors import ApiError, TailraceError, Unreachable
from tailrace.client.streams import AsyncClient, AsyncStream, Client, Stream

__all__ = [
    "ApiError",
    "AsyncClient",
    "AsyncStream",
    "Client",
    "Stream",
    "TailraceError",
    "Unreachable",
]
