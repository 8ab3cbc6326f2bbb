"""The errors whose message is meant for a person, and is shown without a traceback."""

from __future__ import annotations

from tailrace.protocol.events import Failed


class SetupError(Exception):
    """The reason why a process cannot start, in one line: the cause, then the remedy."""


class RequestError(Exception):
    """The reason why one request cannot be served. `param` names its field that is at fault."""

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        code: str = "invalid_request",
        status: int = 400,
    ) -> None:
        super().__init__(message)
        self.event = Failed(status=status, code=code, message=message, param=param)

    @staticmethod
    def from_event(event: Failed) -> RequestError:
        return RequestError(event.message, param=event.param, code=event.code, status=event.status)


class TooManyRequests(RequestError):
    """A request that may well be admitted in `retry_after` seconds."""

    def __init__(self, message: str, code: str, retry_after: int) -> None:
        super().__init__(f"{message} Try again in {retry_after} s.", code=code, status=429)
        self.retry_after = retry_after
