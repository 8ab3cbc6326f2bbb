"""A client for gateways, whose streams go on through the loss of any of them."""

from tailrace.protocol.client.asynchronous import AsyncClient, AsyncStream
from tailrace.protocol.client.blocking import Client, Stream
from tailrace.protocol.client.errors import ApiError, TailraceError, Unreachable

__all__ = [
    "ApiError",
    "AsyncClient",
    "AsyncStream",
    "Client",
    "Stream",
    "TailraceError",
    "Unreachable",
]
