"""One damaged batch file, through the reader and the gateway's handling of each line."""

import contextlib
import json

from tailrace.gateway.apis.table import APIS
from tailrace.gateway.batches.lines import broken, decode_line, read_line
from tailrace.protocol.batchfile import BatchFileReader
from tailrace.protocol.errors import RequestError
from tailrace.protocol.jobs import decode_job, encode_job
from tests.fuzz.mutations import batch_file, cut

_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "maximum": 3}}}
_TOOL = {"name": "f", "description": "d", "parameters": _SCHEMA, "strict": True}
_TEXT = [{"type": "text", "text": "Hé"}]
_COMMON = {"model": "m", "seed": 1, "top_k": 2, "priority": 1, "cache_salt": "s", "stream": True}
_BODIES = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]},
            {"role": "user", "content": _TEXT},
        ],
        "tools": [{"type": "function", "function": _TOOL}],
        "chat_template_kwargs": {"a": 1},
        "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}},
    },
    "/v1/completions": {"prompt": ["a", [1, 2]], "logit_bias": {"1": 2}, "stop": ["x"], "n": 2},
    "/v1/messages": {
        "max_tokens": 5,
        "system": _TEXT,
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "i", "name": "f"}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "i"}, *_TEXT]},
        ],
        "tools": [{"name": "f", "input_schema": _SCHEMA}],
    },
    "/v1/responses": {
        "input": [
            {"type": "function_call", "call_id": "i", "name": "f", "arguments": "{}"},
            {"role": "user", "content": _TEXT},
        ],
        "tools": [_TOOL],
        "text": {"format": {"type": "json_schema", "schema": _SCHEMA}},
    },
}
REQUESTS = [(path, _COMMON | body) for path, body in _BODIES.items()]


def _read(chunks, limit):
    reader = BatchFileReader(limit)
    try:
        return [line for chunk in chunks for line in reader.feed(chunk)] + list(reader.close())
    except RequestError as refusal:
        return str(refusal)


def check(rng):
    check_file(batch_file(rng, rng.choices(REQUESTS, k=rng.randint(1, 3))), rng)


def check_file(data, rng):
    limit = rng.choice([300, 10**6, 10**6, 10**6])
    lines = _read([data], limit)
    assert _read(cut(data, rng), limit) == lines
    if not isinstance(lines, str):
        for line in lines:
            if line.error:
                assert json.loads(
                    broken(line.data, line.number, "invalid_line", line.error).refusal
                )
            else:
                assert b"\n" not in line.data
                _check_line(line.data)
    for text in data.split(b"\n")[:4]:  # The inbox in Redis has no reader before it.
        _check_line(text)


def _check_line(data):
    """It becomes a job that a worker can read, or a refusal that a client can."""
    arrival = read_line(data, limit=len(data))
    assert json.loads(arrival.refusal)["error"]["message"]
    if arrival.line:
        line = decode_line(arrival.line)
        with contextlib.suppress(RequestError):
            decode_job(encode_job(APIS[line.path].parse(line.body).job(line.id)))
