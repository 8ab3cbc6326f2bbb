"""Judges what the clients saw, against what they saw of the same requests with no fault."""

from collections import Counter
from dataclasses import dataclass, field

# What differs between two runs of one request. A call's id is checked by its being sent once.
_VARYING = {"id", "item_id", "call_id", "created", "created_at", "completed_at", "signature"}
_VARYING |= {"cached_tokens", "cache_read_input_tokens", "input_tokens", "encrypted_content"}
_LOST_STATE = {"stream_lost", "stream_diverged", "not_found"}


@dataclass
class SeenStream:
    """The events that a client got for one of the distinct requests, and any error at their end."""

    request: int
    events: list = field(default_factory=list)
    error: str | None = None
    met_failover: bool = False  # It was open during one that nobody planned.


@dataclass
class SeenBatch:
    """Which of the distinct requests each line was, by `custom_id`, and the results that came."""

    requests: dict
    results: list = field(default_factory=list)


def stream_flaws(expected, seen):
    """Yields a kind of flaw, and its details."""
    if seen.error and not (seen.met_failover and seen.error in _LOST_STATE):
        yield "ended with an error", seen.error
    wanted, got = _by_choice(expected.events), _by_choice(seen.events)
    for choice in wanted | got:
        whole, events = wanted.get(choice, []), got.get(choice, [])
        if events != (whole[: len(events)] if seen.error else whole):
            yield _first_difference(whole, events)


def batch_flaws(expected, seen):
    """`expected` has the response to each distinct request."""
    answers = Counter(result["custom_id"] for result in seen.results)
    for name in seen.requests.keys() - answers.keys():
        yield "never answered", name
    for result in seen.results:
        if (name := result["custom_id"]) not in seen.requests:
            yield "never asked", result
        elif answers[name] > 1:
            yield "answered twice", result
        elif _answer(result["response"]) != _answer(expected[seen.requests[name]]):
            yield "answered wrongly", result


def _answer(response):
    return response and (response["status_code"], _steady(response["body"]))


def _by_choice(events):
    """Only the order within a choice is promised."""
    choices = {}
    for event in events:
        index = next((choice["index"] for choice in event.get("choices", [])), None)
        choices.setdefault(index, []).append(_steady(event))
    return choices


def _steady(value):
    if isinstance(value, dict):
        return {key: _steady(item) for key, item in value.items() if key not in _VARYING}
    return [_steady(item) for item in value] if isinstance(value, list) else value


def _first_difference(whole, events):
    shared = min(len(whole), len(events))
    at = next((index for index in range(shared) if whole[index] != events[index]), shared)
    kind = "changed"
    if len(events) != len(whole):
        kind = "lost" if len(events) < len(whole) else "repeated"
    return kind, {"at": at, "expected": whole[at : at + 1], "got": events[at : at + 1]}
