"""Takes Python out from between the kernels: a model's calls are recorded once, then replayed.

The recording names activations by slot, not by address. A slot is a place in a small arena, with a
row for each of the step's tokens, or for each row whose logits are wanted. Once an activation has
been read for the last time, the next one of its width takes over the slot.

Only a collective comes back to Python. All the calls between two of them are made at once.
"""

from __future__ import annotations

import ctypes
import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.cpu.attention import CpuMetadata
from tailrace.kernels.cpu.calls import (
    CollectiveCall,
    KernelCall,
    KernelRunner,
    Op,
    Recording,
    encode_plan,
)
from tailrace.kernels.cpu.linear import flat_embeddings
from tailrace.kernels.cpu.memory import reserve
from tailrace.kernels.interface.backend import AXES, Forward, ForwardBatch, ModelInputs
from tailrace.kernels.interface.state import Cache, SequenceMetadata

# The step that is recorded. Its two row counts differ, which tells the two kinds of slot apart.
_SAMPLE_SPAN = SequenceMetadata(start=0, length=3, pages=[0])
_SAMPLE_ROWS = 2

_FLOAT_BYTES = 4
_CACHE_LINE = 64
_NO_EMBEDDINGS = torch.empty(0)
_ONLY_VIEWS = "between kernels, a model may only take views that keep every row"


class _ArenaSlot(NamedTuple):
    per_token: bool
    width: int


class _Operand(NamedTuple):
    slot: int
    dtype: torch.dtype
    row: tuple[int, ...]  # The shape of one.


class _Segment(NamedTuple):
    calls: bytes  # Those since the last collective.
    function: Callable[..., None]
    operands: list[_Operand]


class _RecordedPass(NamedTuple):
    segments: list[_Segment]
    last_calls: bytes
    slots: list[_ArenaSlot]  # Of the arena.


class RecordedExecutor:
    """An `Executor` of recorded calls. Its slots are the inputs, the logits, and then the arena."""

    def __init__(
        self, runner: KernelRunner, forward: Forward, caches: Sequence[Cache], max_spans: int
    ) -> None:
        tokens, positions, rows = (
            torch.zeros(size, dtype=torch.int64)
            for size in (_SAMPLE_SPAN.length, _SAMPLE_SPAN.length, _SAMPLE_ROWS)
        )
        places = torch.zeros(_SAMPLE_SPAN.length, AXES, dtype=torch.int64)
        embeddings, adapters = torch.zeros(1, dtype=torch.float32), torch.zeros_like(tokens)
        plan = CpuMetadata(runner, [_SAMPLE_SPAN])
        recording = runner.recording = Recording([], [])
        try:
            sample = ModelInputs(tokens, positions, rows, plan, places, embeddings, adapters)
            logits = forward(sample, caches)
        finally:
            runner.recording = None
        if logits.dim() != 2 or len(logits) != _SAMPLE_ROWS or not logits.is_contiguous():
            raise ValueError("a model must return one whole row of logits for each of `rows`")

        self._runner = runner
        inputs = [tokens, positions, rows, plan.table, adapters, places, embeddings]
        self._segments, self._last_calls, self._slots = _compile(recording, inputs, logits)
        self._reads_places = any(_storage(places) in _storages(c.varying) for c in recording.calls)
        self._reads_adapters = any(call.op is Op.LORA for call in _kernels(recording))
        self._embedding_width = _embedding_width(recording)
        self._fixed = [call.fixed for call in _kernels(recording)]  # Calls hold only addresses.
        self._arena = torch.empty(0, dtype=torch.uint8)
        self._logits = _reserve_logits(max_spans, logits.shape[1])

    def __call__(self, step: ForwardBatch) -> Tensor:
        positions = array("q")
        for span in step.spans:
            positions.extend(range(span.start, span.start + span.length))
        tokens, rows = len(step.tokens), len(step.rows)
        if len(positions) != tokens:
            raise ValueError(f"the step has {tokens} tokens, but its spans have {len(positions)}")
        inputs = [
            array("q", step.tokens),
            positions,
            array("q", step.rows),
            encode_plan(step.spans, step.images()),
            _adapters(step.spans if self._reads_adapters else ()),
            _places(step, positions) if self._reads_places else array("q"),
        ]
        embeddings = _NO_EMBEDDINGS
        if step.embeddings is not None:
            embeddings = flat_embeddings(step.embeddings, self._embedding_width)
        if rows <= len(self._logits):
            logits = self._logits[:rows]
        else:  # A prompt's log-probabilities: too large and too rare to keep the memory for.
            logits = _reserve_logits(rows, self._logits.shape[1])

        table = array("q")
        for values in inputs:
            table.extend(values.buffer_info())
        table[-1] //= AXES
        table.extend((embeddings.data_ptr(), embeddings.numel(), logits.data_ptr(), rows))
        table.extend(self._lay_out_arena(tokens, rows))
        if self._segments:
            self._run_segments(table)
        self._runner.run(self._last_calls, table.tobytes())
        return logits

    def _run_segments(self, table: array[int]) -> None:
        slots = table.tobytes()
        tensors: dict[_Operand, Tensor] = {}  # Most layers use the same few.
        for calls, function, operands in self._segments:
            self._runner.run(calls, slots)
            for operand in operands:
                if operand not in tensors:
                    address, rows = table[2 * operand.slot : 2 * operand.slot + 2]
                    tensors[operand] = _tensor_at(address, (rows, *operand.row), operand.dtype)
            function(*(tensors[operand] for operand in operands))

    def _lay_out_arena(self, tokens: int, rows: int) -> list[int]:
        places, size = [], 0
        for slot in self._slots:
            count = tokens if slot.per_token else rows
            places.append((size, count))
            size += count * slot.width * _FLOAT_BYTES
            size += -size % _CACHE_LINE
        if size > self._arena.numel():
            self._arena = reserve(2 * size, huge_pages=True)
        base = self._arena.data_ptr()
        return [word for offset, count in places for word in (base + offset, count)]


def _tensor_at(address: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype).view(shape)


def _adapters(spans: Sequence[SequenceMetadata]) -> array[int]:
    return array("q", [span.adapter for span in spans for _ in range(span.length)])


def _places(step: ForwardBatch, positions: array[int]) -> array[int]:
    if not step.places:
        return array("q", [position for position in positions for _ in range(AXES)])
    if len(step.places) != AXES * len(positions):
        raise ValueError(f"{len(positions)} tokens need {AXES} places each, not {len(step.places)}")
    return array("q", step.places)


def _kernels(recording: Recording) -> list[KernelCall]:
    return [call for call in recording.calls if isinstance(call, KernelCall)]


def _embedding_width(recording: Recording) -> int:
    outputs = (call.varying[0] for call in _kernels(recording) if call.op is Op.EMBED)
    return next((x.shape[1] for x in outputs if x is not None), 0)


def _reserve_logits(rows: int, width: int) -> Tensor:
    memory = reserve(rows * width * _FLOAT_BYTES, huge_pages=True)
    return memory.view(torch.float32).view(rows, width)


def _compile(recording: Recording, inputs: Sequence[Tensor], logits: Tensor) -> _RecordedPass:
    owners = {_storage(x): x for x in (*inputs, *recording.outputs)}
    head = owners.get(_storage(logits))
    if head is None or head.shape != logits.shape or any(x._version for x in recording.outputs):
        raise ValueError(_ONLY_VIEWS)
    last_use = {storage: call for call in recording.calls for storage in _storages(call.varying)}
    numbers = {_storage(x): number for number, x in enumerate((*inputs, logits))}
    first_in_arena = len(numbers)
    slots: list[_ArenaSlot] = []
    free: defaultdict[_ArenaSlot, list[int]] = defaultdict(list)

    def locate(x: Tensor) -> tuple[int, int]:
        storage = _storage(x)
        owner = owners.get(storage)
        if owner is None or len(x) != len(owner) or x.stride(0) != owner.stride(0):
            raise ValueError(_ONLY_VIEWS)
        if storage not in numbers:
            width = owner.stride(0) * owner.itemsize // _FLOAT_BYTES
            slot = _ArenaSlot(per_token=len(owner) == _SAMPLE_SPAN.length, width=width)
            if not free[slot]:
                free[slot].append(first_in_arena + len(slots))
                slots.append(slot)
            numbers[storage] = free[slot].pop()
        return numbers[storage], x.data_ptr() - storage

    def whole(x: Tensor) -> _Operand:
        number, _ = locate(x)
        if x.shape != owners[_storage(x)].shape:
            raise ValueError("a collective takes whole activations, not views")
        return _Operand(number, x.dtype, tuple(x.shape[1:]))

    segments: list[_Segment] = []
    encoded: list[bytes] = []
    for call in recording.calls:
        if isinstance(call, CollectiveCall):
            segments.append(
                _Segment(b"".join(encoded), call.function, [whole(x) for x in call.varying])
            )
            encoded.clear()
        elif any(storage in owners for storage in _storages(call.fixed)):
            raise ValueError("an activation cannot serve as a weight")
        else:
            encoded.append(call.encode(locate))
        for storage in dict.fromkeys(_storages(call.varying)):
            if last_use[storage] is call and numbers[storage] >= first_in_arena:
                free[slots[numbers[storage] - first_in_arena]].append(numbers[storage])
    return _RecordedPass(segments, b"".join(encoded), slots)


def _storages(operands: Iterable[Tensor | None]) -> list[int]:
    return [_storage(x) for x in operands if x is not None]


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()
