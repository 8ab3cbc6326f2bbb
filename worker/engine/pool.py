"""Pages or slots of one kind, and their cache: a released unit keeps its contents until reuse."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile


class BlockPool:
    """A cached unit is passing until it is kept. Passing ones are evicted first, then by age.

    A thrifty pool reuses a passing unit rather than touch new memory.
    """

    def __init__(self, size: int, *, thrifty: bool = False) -> None:
        self.size = size
        self._thrifty = thrifty
        self._users: dict[int, int] = {}
        self._blank: list[int] = []
        self._untouched = 0  # Units from here on have never been used, and take no memory.
        self._unit_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._kept: set[int] = set()
        self._idle_passing: OrderedDict[int, None] = OrderedDict()  # Oldest first.
        self._idle_kept: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return self.size - len(self._users)

    def count_leading(self, names: Iterable[bytes]) -> int:
        """How many are cached, up to the first that is not."""
        return len(list(takewhile(self._unit_of.__contains__, names)))

    def in_use(self, name: bytes) -> bool:
        return self._unit_of[name] in self._users

    def share(self, name: bytes) -> int:
        """Use a unit that is cached."""
        unit = self._unit_of[name]
        self._idle(unit).pop(unit, None)
        self._users[unit] = self._users.get(unit, 0) + 1
        return unit

    def allocate(self) -> int:
        if not self._blank:
            if self._untouched < self.size and not (self._thrifty and self._idle_passing):
                self._blank.append(self._untouched)
                self._untouched += 1
            else:
                self.forget(self._hash_of[next(iter(self._idle_passing or self._idle_kept))])
        unit = self._blank.pop()
        self._users[unit] = 1
        return unit

    def release(self, units: Iterable[int]) -> None:
        for unit in units:
            self._users[unit] -= 1
            if not self._users[unit]:
                del self._users[unit]
                if unit in self._hash_of:
                    self._idle(unit)[unit] = None
                else:
                    self._blank.append(unit)

    def remember(self, unit: int, name: bytes) -> int:
        """Cache a unit that has just been filled. Returns it, or trades it for its cached twin."""
        if name in self._unit_of:
            self.release([unit])
            return self.share(name)
        self._unit_of[name] = unit
        self._hash_of[unit] = name
        return unit

    def keep(self, name: bytes) -> None:
        """Make a unit the last to be evicted, if it is cached."""
        if (unit := self._unit_of.get(name)) is not None:
            self._idle(unit).pop(unit, None)
            self._kept.add(unit)
            if unit not in self._users:
                self._idle_kept[unit] = None

    def forget(self, name: bytes) -> None:
        if (unit := self._unit_of.pop(name, None)) is not None:
            del self._hash_of[unit]
            if unit not in self._users:
                del self._idle(unit)[unit]
                self._blank.append(unit)
            self._kept.discard(unit)

    def _idle(self, unit: int) -> OrderedDict[int, None]:
        return self._idle_kept if unit in self._kept else self._idle_passing
