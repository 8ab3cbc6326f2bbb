"""What processes store in Redis about themselves: workers, their models, gateways and runs."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from tailrace.protocol.jobs import Adapter, ModelTask

CARD_LIFETIME = 24 * 3600
"""Seconds by which a card outlives its workers, so requests wait for a pool that scaled to zero."""

RUN_FORMAT = 1

RunStatus = Literal["in_progress", "completed", "cancelled", "failed"]
_Report = TypeVar("_Report")


class ModelCard(Struct, frozen=True):
    """A served name, as its workers announce it."""

    name: str
    queue: str  # A model's aliases share the queue of its first name.
    created: int
    max_model_len: int | None = None  # Unknown until a worker has loaded the model.
    implementation: str | None = None
    batched: bool | None = None
    task: ModelTask | None = "generate"  # Unknown, too, until a worker has loaded the model.
    adapter: Adapter | None = None  # If the name is one's. `queue` then names its base.


class _StoredCard(Struct, frozen=True, omit_defaults=True):
    card: ModelCard
    expires: int
    # In place of `expires`, or an older gateway would answer for the adapter with its base.
    adapter_expires: int = 0


class TierReport(Struct, frozen=True, kw_only=True):
    """A tier below a worker's KV cache. A folder's bytes include those of its other workers."""

    size: int  # Bytes.
    used: int
    restores: bool  # False while loading from it is slower than computing.
    folder: str | None = None  # An id that is equal for all who share it, and not its path.


class WorkerReport(Struct, frozen=True, kw_only=True):
    """What a worker says of itself in each heartbeat. Older releases omit what has a default."""

    model: str
    host: str
    pid: int
    version: str | None = None
    uptime: float | None = None
    device: str | None = None
    kernels: str | None = None
    fingerprint: str | None = None  # As in the `Accepted` events that it logs.
    max_model_len: int | None = None
    pool: str | None = None
    ranks: int = 1
    draining: bool
    jobs: int
    sequences: int
    max_sequences: int
    pages: int
    free_pages: int
    hears_drain: bool = False
    visiting: bool = False  # It belongs to another shard than the one that has this report.
    tiers: dict[str, TierReport] = {}  # `host` and `disk`, if it has them.


class GatewayReport(Struct, frozen=True, kw_only=True):
    """What a gateway says of itself. Its lease may begin before its first report."""

    host: str | None = None
    port: int | None = None
    version: str | None = None
    uptime: float | None = None
    expected_models: tuple[str, ...] = ()
    default_model: str | None = None
    has_stopped: bool = False  # Its lease runs on for a while.


class RunProgress(Struct, frozen=True, kw_only=True):
    """How many of a run's lines have their results."""

    total: int
    done: int  # Failed lines included.
    failed: int
    may_grow: bool = False  # The lines come from an iterator that has not ended.


class RunReport(Struct, frozen=True, kw_only=True):
    """What `tailrace batch run`, or a Python client's `run`, says of itself.

    A run sends its lines a few thousand at a time, so only it knows their total and how it ended.
    Every API key sees these reports, so they hold no text of a user's, not even a file's name.
    """

    format: int = RUN_FORMAT
    status: RunStatus
    reason: str | None
    progress: RunProgress
    age: float  # Seconds since the run began. Its own clock need not agree with Redis's.


def system_fingerprint(fingerprint: str) -> str:
    """What replies and operators call the weights, tokenizer and template of a worker."""
    return f"fp_{fingerprint[:10]}"


def read_report(stored: bytes | None, kind: type[_Report]) -> _Report | None:
    """`None` for a report that lacks a field, as one does that has expired with its lease."""
    try:
        return msgspec.json.decode(stored or b"{}", type=kind)
    except msgspec.DecodeError:
        return None


def encode_cards(cards: Iterable[ModelCard]) -> Iterator[str | bytes]:
    """The fields and values of `Keys.models`, in turn."""
    expires = int(time.time()) + CARD_LIFETIME
    for card in cards:
        stored = _StoredCard(card, 0, expires) if card.adapter else _StoredCard(card, expires)
        yield from (card.name, msgspec.json.encode(stored))


def read_cards(stored: Iterable[bytes]) -> dict[str, ModelCard]:
    """The cards that still hold, from the values of `Keys.models`."""
    entries = (msgspec.json.decode(value, type=_StoredCard) for value in stored)
    return {x.card.name: x.card for x in entries if (x.expires or x.adapter_expires) > time.time()}
