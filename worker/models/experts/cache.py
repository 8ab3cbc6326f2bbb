"""Keeps the experts that were used last on the device, and reads the others when they are due."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from tailrace.kernels.experts import NO_EXPERT, Expert, ExpertShape
from tailrace.kernels.interface import Backend


class LayerExperts(Protocol):
    """Those of one layer that a device is to run, numbered from 0."""

    @property
    def shape(self) -> ExpertShape: ...

    @property
    def count(self) -> int: ...

    def read(self, index: int, /) -> Expert: ...


class ExpertCache:
    """A bank for each shape of expert: a quantised checkpoint may pack some layers differently.

    Each has a share of the slots for each of its layers, which must come to one or more.
    """

    def __init__(self, backend: Backend, layers: Sequence[LayerExperts], slots: int) -> None:
        self._banks: list[_CachedBank] = []
        self._places: dict[int, tuple[_CachedBank, int]] = {}
        for shape in dict.fromkeys(experts.shape for experts in layers):
            alike = [index for index, experts in enumerate(layers) if experts.shape == shape]
            bank = _CachedBank(
                backend, [layers[x] for x in alike], slots * len(alike) // len(layers)
            )
            self._banks.append(bank)
            self._places |= {index: (bank, place) for place, index in enumerate(alike)}

    def counters(self) -> dict[str, int]:
        each = [bank.counters() for bank in self._banks]
        return {name: sum(counters[name] for counters in each) for name in each[0]}

    def run(self, layer: int, x: Tensor, picks: Tensor) -> Tensor:
        """As an `ExpertBank` that holds the whole layer would."""
        bank, place = self._places[layer]
        return bank.run(place, x, picks)


class _CachedBank:
    """For layers that have as many experts as each other, of one shape."""

    def __init__(self, backend: Backend, layers: Sequence[LayerExperts], slots: int) -> None:
        self._layers = layers
        self._bank = backend.expert_bank(layers[0].shape, slots)
        self._slot_bytes = backend.expert_bytes(layers[0].shape)
        self._capacity = slots
        self._free = list(reversed(range(slots)))
        self._slots = OrderedDict[tuple[int, int], int]()  # By layer and expert, stalest first.
        # Filled now, because the KV cache is sized by the memory that is left.
        for turn in range(slots):
            expert, layer = divmod(turn, len(layers))
            self._load(layer, expert)
        self._hits = 0
        self._misses = 0

    def counters(self) -> dict[str, int]:
        """An expert counts once in a step, however many tokens pick it."""
        return {
            "expert_cache_hits": self._hits,
            "expert_cache_misses": self._misses,
            "expert_cache_bytes_copied": self._misses * self._slot_bytes,
        }

    def run(self, layer: int, x: Tensor, picks: Tensor) -> Tensor:
        wanted = set(picks.flatten().tolist()) - {NO_EXPERT}
        # Those that are here go first, so that none is evicted before its turn.
        order = sorted(wanted, key=lambda expert: ((layer, expert) not in self._slots, expert))
        out = self._wave(layer, order[: self._capacity], x, picks, None)
        for first in range(self._capacity, len(order), self._capacity):
            self._wave(layer, order[first : first + self._capacity], x, picks, out)
        return out

    def _wave(
        self, layer: int, experts: list[int], x: Tensor, picks: Tensor, out: Tensor | None
    ) -> Tensor:
        slots = [NO_EXPERT] * (self._layers[layer].count + 1)  # `NO_EXPERT` indexes the last.
        for expert in experts:
            slots[expert] = self._fetch(layer, expert)
        table = torch.tensor(slots, dtype=picks.dtype, device=picks.device)
        return self._bank(x, table[picks], out)

    def _fetch(self, layer: int, expert: int) -> int:
        key = layer, expert
        if key in self._slots:
            self._hits += 1
            self._slots.move_to_end(key)
        else:
            self._load(layer, expert)
            self._misses += 1
        return self._slots[key]

    def _load(self, layer: int, expert: int) -> None:
        if not self._free:
            self._free.append(self._slots.popitem(last=False)[1])
        # The slot stays free until it is whole, in case the read or the copy fails.
        self._bank.load(self._free[-1], self._layers[layer].read(expert))
        self._slots[layer, expert] = self._free.pop()
