"""Keeps a long-lived process's memory bounded."""

from __future__ import annotations

import ctypes
import threading
from collections import OrderedDict
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class LRUCache(Generic[K, V]):
    """A thread-safe LRU cache, bounded by the total cost of its entries. The newest stays."""

    def __init__(self, budget: int) -> None:
        self._room = budget
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: K, value: V, cost: int = 1) -> None:
        with self._lock:
            if key in self._entries:
                self._room += self._entries.pop(key)[1]
            self._entries[key] = value, cost
            self._room -= cost
            while self._room < 0 and len(self._entries) > 1:
                self._room += self._entries.popitem(last=False)[1][1]


def trim_heap() -> None:
    """Gives the system the free pages between what is in use. Only glibc has a way to."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
