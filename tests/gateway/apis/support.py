"""Parsing a request without a gateway."""

import json

import pytest

from tailrace.gateway.apis.table import APIS
from tailrace.protocol.errors import RequestError

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hi"}]
BASES = {CHAT: {"model": "m", "messages": HELLO}, TEXT: {"model": "m", "prompt": "Hi"}}
AGENT_BASES = {
    "/v1/messages": BASES[CHAT] | {"max_tokens": 9},
    "/v1/responses": {"model": "m", "input": "Hi"},
}


def parse(path, **fields):
    return APIS[path].parse(json.dumps(BASES.get(path, {}) | fields).encode())


def refusal(path, **fields):
    with pytest.raises(RequestError) as caught:
        parse(path, **fields)
    return caught.value.event


def assert_names(failure, param):
    assert (failure.status, failure.param) == (400, param)
    assert param in failure.message
