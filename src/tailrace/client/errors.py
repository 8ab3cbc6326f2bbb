"""What the client raises."""

from __future__ import annotations

from typing import Any


class TailraceError(Exception):
    pass


class ApiError(TailraceError):
    """The request was refused, or its job failed. `body` is the API's own error or last event."""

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
    """No gateway carried the request on within the client's patience."""
