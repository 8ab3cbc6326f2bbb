"""The terms in which a route is described."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from tailrace.gateway.http.bodies import Json


class Parameter(NamedTuple):
    """A header or a field of a query."""

    name: str
    schema: Json
    description: str
    required: bool = False


@dataclass(frozen=True)
class Operation:
    """What one method of one path takes and returns."""

    name: str  # Generated clients name a method after it, so it must not change.
    summary: str
    replies: tuple[Any, ...] = ()  # The types of a JSON reply, which is any one of them.
    events: tuple[Any, ...] = ()  # The same for the data of a server-sent event.
    ends_with_done: bool = False
    media_types: tuple[str, ...] = ()  # Of a reply that is neither.
    body: tuple[type, ...] = ()  # A JSON body has the fields of all. `APIS` has those of its own.
    optional: tuple[str, ...] = ()  # Fields of a struct that is read only if they are there.
    form: Json | None = None
    query: type | None = None
    in_query: tuple[Parameter, ...] = ()  # These replace fields of `query` with their names.
    headers: tuple[Parameter, ...] = ()
    resumes: bool = False  # It answers 204 to a client that has all events.
    needs_key: bool = True
