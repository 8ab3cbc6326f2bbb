"""The GPU's `TokenSampler`: a step costs the host one upload, one replay and one download."""

import functools
import itertools
import struct
from array import array
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace.kernels.cuda import sampler_kernels as fields
from tailrace.kernels.cuda.graphs import CapturedPass
from tailrace.kernels.cuda.launch import blocks, power_of_two
from tailrace.kernels.cuda.probing import passes
from tailrace.kernels.cuda.sampler_kernels import SamplerKernels, Stages, Tiles
from tailrace.kernels.cuda.staging import pinned
from tailrace.kernels.interface.sampling import (
    LOWEST_LOGPROB,
    NO_TOKEN,
    DrawnTokens,
    Logprobs,
    Penalties,
    SampleBatch,
    SamplerLimits,
    TokenLogprob,
    TokenSampler,
)
from tailrace.kernels.reference.trial import trial

_FIELDS: int = fields.FIELDS.value
_SCORE_FIELDS: int = fields.SCORE_FIELDS.value
_RECORD = f"Q4d{8 * (_FIELDS - 5)}x"  # A `Draw`, and then zeros.
_LISTS_BYTES = 2**22  # A step needs more only if it brings the penalties of many long prompts.

Records = NDArray[np.int64]  # `[draws, FIELDS]`


def checked_sampler(
    limits: SamplerLimits, device: torch.device, fallback: TokenSampler
) -> TokenSampler:
    """A `GraphSampler`, if it gives the same results as `fallback` on this card."""
    build = functools.cache(lambda: GraphSampler(limits, device))
    same = passes(
        "sampler", lambda: (trial(build(), limits, device), trial(fallback, limits, device))
    )
    return build() if same else fallback


class GraphSampler:
    """Draws by replaying a CUDA graph, of which it has one for each size and `Stages`.

    A step is one message: a record for each draw, then masks, then lists. Records name everything
    by its address, so the logits may lie anywhere.
    """

    def __init__(
        self, limits: SamplerLimits, device: torch.device, tiles: Tiles | None = None
    ) -> None:
        self._limits, self._device = limits, device
        self._mask_bytes = 8 * blocks(limits.vocabulary, 64)
        self._slots = PenaltySlots(limits.sequences)
        size = limits.draws * (8 * _FIELDS + self._mask_bytes) + _LISTS_BYTES
        self._message = torch.zeros(size, dtype=torch.uint8, device=device)
        # One download takes the tokens, and as much of the logprobs as is wanted.
        self._results = torch.zeros(limits.draws * (2 + _SCORE_FIELDS), device=device)
        self._tokens = self._results[: 2 * limits.draws].view(torch.int64)
        self._kernels = SamplerKernels(limits, device, tiles or Tiles())
        with torch.cuda.device(device):
            self._graphs = self._capture()

    def __call__(self, logits: Tensor, batch: SampleBatch) -> "DeviceTokens":
        count, size = len(batch.draws), self._limits.vocabulary
        if batch.logprobs:
            batch = replace(batch, logprobs={i: min(n, size) for i, n in batch.logprobs.items()})
        self._check(logits, batch)
        # Where the size lets them, the kernels read 16 bytes at a time.
        unaligned = size % 16 == 0 and (logits.data_ptr() % 16 or logits.stride(0) % 4)
        if unaligned or logits.stride(1) != 1:
            logits = logits.clone(memory_format=torch.contiguous_format)
        padded = min(power_of_two(count), self._limits.draws)
        noise = any(draw.temperature for draw in batch.draws)
        edits = bool(batch.penalties or batch.overrides or batch.banned)
        graph = self._graphs[padded, Stages(edits, noise, bool(batch.logprobs))]
        with torch.cuda.device(self._device):
            try:
                in_use = self._upload(logits, batch, padded)
                graph.replay(None)
            except BaseException:
                self._slots.clear()  # Changes that were taken for sent may not have been.
                raise
            del in_use  # Whatever takes their memory next comes after the graph in the stream.
            return self._download(count, batch.logprobs)

    def launch(self, draws: int, stages: Stages) -> None:
        """What a graph holds: the kernels, over the first records of the last message."""
        table, logprobs = self._message.view(torch.int64), self._results[2 * self._limits.draws :]
        self._kernels.launch(table, self._tokens, logprobs, draws, stages)

    def _check(self, logits: Tensor, batch: SampleBatch) -> None:
        """The kernels go by addresses, and would read or write past a buffer's end."""
        size, _, most = self._limits
        if logits.dtype != torch.float32 or logits.shape[1] != size:
            raise ValueError(f"The logits must be rows of {size} in float32")
        if len(batch.draws) > most or batch.rows[-1] >= len(logits):
            raise ValueError(f"A step may have {most} draws, each from a row of its logits")
        if max(batch.logprobs.values(), default=0) > fields.ALTERNATIVES.value:
            raise ValueError(f"At most {fields.ALTERNATIVES.value} alternatives can be listed")

    def _capture(self) -> dict[tuple[int, Stages], CapturedPass]:
        self.launch(1, Stages(True, True, True))  # Compiles and loads, which capture forbids.
        torch.cuda.synchronize()
        most, pool, graphs = self._limits.draws, torch.cuda.graph_pool_handle(), {}
        with torch.cuda.stream(torch.cuda.Stream()):
            for draws in {min(2**power, most) for power in range(most.bit_length() + 1)}:
                for stages in itertools.starmap(Stages, itertools.product((False, True), repeat=3)):
                    graph = graphs[draws, stages] = CapturedPass(pool)
                    with graph.capture():
                        self.launch(draws, stages)
        return graphs

    def _upload(self, logits: Tensor, batch: SampleBatch, padded: int) -> list[Tensor]:
        """Returns the temporaries whose addresses the message holds."""
        count = len(batch.draws)
        table = bytearray(8 * _FIELDS * padded)
        struct.pack_into(_RECORD * count, table, 0, *itertools.chain.from_iterable(batch.draws))
        records: Records = np.frombuffer(table, np.int64).reshape(padded, _FIELDS)
        rows = np.array(batch.rows) * (4 * logits.stride(0)) + logits.data_ptr()
        records[:count, fields.ROW] = rows
        if batch.forced:
            records[list(batch.forced), fields.FORCED] = np.add([*batch.forced.values()], 1)
        copies = self._ask_for_logprobs(records, logits, batch)
        masks = self._masks(records, batch)
        lists = self._lists(records, batch)

        lists_start = len(table) + len(masks) * self._mask_bytes
        host = pinned(lists_start + 4 * len(lists), torch.uint8, self._device)
        fits = len(host) <= len(self._message)
        message = self._message[: len(host)] if fits else self._message.new_empty(len(host))
        memory, address = host.numpy().data, message.data_ptr()
        starts = range(len(table), lists_start, self._mask_bytes)
        for start, (index, mask) in zip(starts, masks.items(), strict=True):
            memory[start : start + len(mask)] = mask
            records[index, fields.MASK] = address + start
        for field in (fields.CHANGES, fields.OVERRIDES, fields.BANS):
            records[:, field] += address + lists_start
        memory[: len(table)], memory[lists_start:] = table, memoryview(lists).cast("B")
        message.copy_(host, non_blocking=True)
        if not fits:
            self._message[: len(table)].copy_(message[: len(table)])
        return [message, *copies]

    def _ask_for_logprobs(
        self, records: Records, logits: Tensor, batch: SampleBatch
    ) -> list[Tensor]:
        """Returns room for the rows that edits would change, which is too large to keep."""
        if not (wanted := list(batch.logprobs)):
            return []
        records[wanted, fields.LISTED] = list(batch.logprobs.values())
        records[wanted, fields.RAW] = records[wanted, fields.ROW]
        edited = {*batch.penalties, *batch.overrides, *batch.banned, *batch.filters}
        copied = [index for index in wanted if index in edited]
        copies = logits.new_empty(len(copied), logits.shape[1])
        addresses = np.arange(len(copied)) * (4 * logits.shape[1]) + copies.data_ptr()
        records[copied, fields.RAW] = addresses
        return [copies]

    def _masks(self, records: Records, batch: SampleBatch) -> dict[int, memoryview]:
        size, masks = self._limits.vocabulary, {}
        for index, allowed in batch.filters.items():
            if (mask := allowed.mask()) is not None:
                masks[index] = memoryview(mask)[: blocks(size, 8)]
                if (bans := batch.banned.get(index)) and _allows_only(mask, bans, size):
                    records[index, fields.YIELDS] = 1
        return masks

    def _lists(self, records: Records, batch: SampleBatch) -> "array[float]":
        """Their addresses are written as if they began at 0."""
        lists = array("f")
        if batch.penalties:
            self._slots.describe(batch.penalties, records, lists)
        if batch.overrides:
            counts = map(len, batch.overrides.values())
            _point(records, fields.OVERRIDES, batch.overrides, counts, len(lists), width=3)
            lists.fromlist([x for each in batch.overrides.values() for one in each for x in one])
        if batch.banned:
            counts = map(len, batch.banned.values())
            _point(records, fields.BANS, batch.banned, counts, len(lists), width=1)
            lists.fromlist(list(itertools.chain.from_iterable(batch.banned.values())))
        return lists

    def _download(self, count: int, wanted: dict[int, int]) -> "DeviceTokens":
        first = 2 * self._limits.draws
        size = first + count * _SCORE_FIELDS if wanted else 2 * count
        host = pinned(size, torch.float32, self._device)
        host.copy_(self._results[:size], non_blocking=True)
        done = torch.cuda.Event()
        done.record()
        memory = host.numpy()
        tokens, scores = memory[: 2 * count].view(np.int64), memory[first:]
        return DeviceTokens(self._tokens[:count], done, tokens, scores, wanted)


class DeviceTokens(NamedTuple):
    """`PendingTokens` on their way into pinned memory."""

    on_device: Tensor
    done: torch.cuda.Event
    tokens: NDArray[np.int64]
    scores: NDArray[np.float32]
    wanted: dict[int, int]

    def read(self) -> DrawnTokens:
        self.done.synchronize()
        tokens: list[int] = self.tokens.tolist()
        logprobs = {}
        if wanted := [index for index in self.wanted if tokens[index] != NO_TOKEN]:
            scores = self.scores.reshape(-1, _SCORE_FIELDS)[wanted].clip(min=LOWEST_LOGPROB)
            chosen = zip(wanted, scores[:, 0].tolist(), scores[:, 1].tolist(), strict=True)
            for (index, logprob, rank), row in zip(chosen, scores, strict=True):
                count = self.wanted[index]
                ids = map(int, row[fields.TOP_TOKENS :][:count].tolist())
                values = row[fields.TOP_LOGPROBS :][:count].tolist()
                top = list(map(TokenLogprob, ids, values, itertools.count(1)))
                logprobs[index] = Logprobs(TokenLogprob(tokens[index], logprob, int(rank)), top)
        return DrawnTokens(tokens, logprobs)


@dataclass(slots=True)
class _Slot:
    number: int
    sent: int = 0  # Of its `Penalties.changes`.


class PenaltySlots:
    """Which `Penalties` the device holds a copy of, and how far each copy has got."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._slots: dict[Penalties, _Slot] = {}

    def clear(self) -> None:
        self._slots.clear()

    def describe(
        self, needed: dict[int, Penalties], records: Records, lists: "array[float]"
    ) -> None:
        """The first draw of each sequence carries what its copy lacks."""
        start, numbers, counts = len(lists), [], []
        spare = self._spare(needed.values())
        for penalties in needed.values():
            tokens, divisors, offsets = penalties.tokens, penalties.divisors, penalties.offsets
            if (slot := self._slots.get(penalties)) is None:
                slot = self._slots[penalties] = _Slot(next(spare))
                columns = [np.arange(len(tokens)), tokens, divisors, offsets]
                lists.frombytes(np.array(columns, np.float32).T.tobytes())
                counts.append(len(tokens))
            else:
                changed = penalties.changes[slot.sent :]
                for entry in changed:
                    lists.fromlist([entry, tokens[entry], divisors[entry], offsets[entry]])
                counts.append(len(changed))
            slot.sent = len(penalties.changes)
            numbers.append(slot.number)
        draws = np.fromiter(needed, np.int64)
        records[draws, fields.SLOT] = numbers
        records[draws, fields.ENTRIES] = [len(each.tokens) for each in needed.values()]
        _point(records, fields.CHANGES, needed, counts, start, width=4)

    def _spare(self, needed: Iterable[Penalties]) -> Iterator[int]:
        """Slots never used, and then those of the oldest sequences that this step is without."""
        yield from range(len(self._slots), self._count)
        kept = set(needed)
        for idle in [penalties for penalties in self._slots if penalties not in kept]:
            yield self._slots.pop(idle).number
        raise ValueError(f"A step has the penalties of more than {self._count} sequences")


def _point(
    records: Records,
    field: int,
    draws: Iterable[int],
    counts: Iterable[int],
    start: int,
    width: int,
) -> None:
    """At lists that follow one another from `start`, whose items are `width` floats each."""
    at, lengths = np.fromiter(draws, np.int64), np.fromiter(counts, np.int64)
    records[at, field] = 4 * (start + width * (lengths.cumsum() - lengths))
    records[at, field + 1] = lengths


def _allows_only(mask: bytes, bans: Collection[int], size: int) -> bool:
    if not (banned := sum(mask[token >> 3] >> (token & 7) & 1 for token in bans)):
        return False
    allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=size, bitorder="little")
    return banned == np.count_nonzero(allowed)
