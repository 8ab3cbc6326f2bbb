"""A ticket: all that a gateway needs, besides the log, to give a job's reply."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec import Struct

from tailrace.gateway.apis.base import Api, ReplyMeta
from tailrace.gateway.apis.table import APIS
from tailrace.gateway.bodies import decode, dump
from tailrace.protocol.errors import RequestError

SPEC_FORMAT = 2
"""The version of tickets, and of the frames that each API makes of a record, which ids count.

A ticket has 1, so that older gateways can resume it, unless its view's `format` asks for more.
"""


class ReplySpec(Struct, frozen=True):
    path: str
    stamp: ReplyMeta
    view: Any
    stream: bool

    @property
    def api(self) -> Api[Any]:
        return APIS[self.path]


def encode_spec(ticket: ReplySpec) -> bytes:
    return dump({"format": getattr(ticket.view, "format", 1)} | msgspec.structs.asdict(ticket))


def decode_spec(stored: bytes) -> ReplySpec:
    fields = decode(stored)
    if fields["format"] not in range(1, SPEC_FORMAT + 1) or fields["path"] not in APIS:
        message = "A gateway of another version took this request; upgrade this one"
        raise RequestError(message, code="unknown_format", status=503)
    view = msgspec.convert(fields["view"], APIS[fields["path"]].view_type)
    return msgspec.convert(fields | {"view": view}, ReplySpec)
