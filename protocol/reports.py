"""The models that workers have announced.

A card outlives its workers by a day, so that requests wait for a pool that has scaled to zero.

What a run reports about itself, as it is stored in Redis.

A run is `tailrace batch run`, or a Python client's `run`. It sends its lines a few thousand at a
time, so only it knows their total and how it ended. Every API key sees these reports, so they hold
no text of a user's, not even a file's name.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec
import redis
from msgspec import Struct

from tailrace.protocol.queue import cell as scripts
from tailrace.protocol.queue.cell import Keys
from tailrace.protocol.queue.connection import connect

CARD_LIFETIME = 24 * 3600


class ModelCard(Struct, frozen=True):
    name: str
    queue: str  # A model's aliases share the queue of its first name.
    created: int
    max_model_len: int | None = None  # Unknown until a worker has loaded the model.
    implementation: str | None = None


class _StoredCard(Struct, frozen=True):
    card: ModelCard
    expires: int


def announce(client: redis.Redis, keys: Keys, cards: Sequence[ModelCard]) -> None:
    expires = int(time.time()) + CARD_LIFETIME
    pairs = ((card.name, msgspec.json.encode(_StoredCard(card, expires))) for card in cards)
    script = client.register_script(scripts.source("announce"))
    script([keys.prefix], [CARD_LIFETIME, *(part for pair in pairs for part in pair)])


def read_cards(stored: Iterable[bytes]) -> dict[str, ModelCard]:
    """The cards that still hold, from the values of `Keys.models`."""
    entries = (msgspec.json.decode(value, type=_StoredCard) for value in stored)
    return {entry.card.name: entry.card for entry in entries if entry.expires > time.time()}


def forget_models(redis_url: str, cell: str) -> None:
    """Withdraw every card. Workers that are still up announce theirs again."""
    with connect(redis_url) as client:
        client.delete(Keys(cell).models)


RUN_FORMAT = 1

RunStatus = Literal["in_progress", "completed", "cancelled", "failed"]


class RunProgress(Struct, frozen=True, kw_only=True):
    total: int
    done: int  # Failed lines included.
    failed: int
    may_grow: bool = False  # The lines come from an iterator that has not ended.


class RunReport(Struct, frozen=True, kw_only=True):
    format: int = RUN_FORMAT
    status: RunStatus
    reason: str | None
    progress: RunProgress
    age: float  # Seconds since the run began. Its own clock need not agree with Redis's.
