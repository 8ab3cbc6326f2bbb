"""What the clients raise."""

from __future__ import annotations

from typing import Any


class TailraceError(Exception):
    """The base of the errors that the clients raise."""


class ApiError(TailraceError):
    """A refusal of the request, or its job's failure. `body` is the API's error or last event."""

    def __init__(self, body: dict[str, Any], status: int | None = None) -> None:
        super().__init__(body, status)
        error = body.get("response", body).get("error") or {}
        self.body = body
        self.status = status  # `None` for an error inside a stream.
        self.code: str | None = error.get("code")
        self.message: str = error.get("message", "The stream ended with an unexpected event")

    def __str__(self) -> str:
        return f"{self.message} ({self.code})" if self.code else self.message


class Unreachable(TailraceError):
    """The error when no gateway, or no Redis, served the request within the client's patience."""
