"""The models that workers have announced.

A card outlives its workers by a day, so that requests wait for a pool that has scaled to zero.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence

import msgspec
import redis
from msgspec import Struct

from tailrace.protocol import scripts
from tailrace.protocol.connection import connect
from tailrace.protocol.keys import Keys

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
