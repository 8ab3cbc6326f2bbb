"""The plain `Copier`s, which move each layer's piece of a block by itself."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tailrace.kernels.interface.copies import Copy, Groups

# Of calls to the driver. A launch makes the host wait once about a thousand are queued.
_CALLS_AHEAD = 512
_CALLS_IN_A_BURST = 64
_EVENT_CALLS = 3  # Around a burst.


class MemoryCopier:
    """The `Copier` of a CPU, which is done at once: another thread would find no idle core.

    It keeps the GIL throughout, since taking that back costs more than a piece does.
    """

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._pieces = {
            name: [piece.view(-1).numpy().data for piece in blocks.pieces]
            for name, blocks in groups.items()
        }
        self._ended: dict[int, float] = {}

    def start(self, copy: Copy) -> None:
        started, blocks = time.perf_counter(), self._groups[copy.group]
        for index, host in zip(copy.device, copy.host, strict=True):
            block, first = blocks.view(host), 0
            for piece, width in zip(self._pieces[copy.group], blocks.widths, strict=True):
                if copy.to_host:
                    block[first : first + width] = piece[index * width : (index + 1) * width]
                else:
                    piece[index * width : (index + 1) * width] = block[first : first + width]
                first += width
        self._ended[copy.number] = time.perf_counter() - started

    def fence(self) -> None:
        """No copy is ever under way."""

    def poll(self) -> dict[int, float]:
        ended, self._ended = self._ended, {}
        return ended


@dataclass
class _Pending:
    """A copy that has not ended."""

    number: int
    after: torch.cuda.Event  # The steps before it.
    parts: Iterator[int]  # Each is enqueued as it is taken, and is its number of calls.
    seconds: float = 0.0


@dataclass(frozen=True)
class _Burst:
    """Parts of a copy that were enqueued together, between two events."""

    copy: _Pending
    start: torch.cuda.Event
    end: torch.cuda.Event
    calls: int
    is_last: bool


class StreamCopier:
    """The `Copier` of a GPU, with a stream of its own.

    A long copy is enqueued in bursts as `poll` sees earlier ones end, so no call takes long.
    """

    def __init__(self, groups: Groups, device: torch.device) -> None:
        self._groups = groups
        self._device = device
        with torch.cuda.device(device):
            self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._waiting: deque[_Pending] = deque()
        self._bursts: deque[_Burst] = deque()

    def start(self, copy: Copy) -> None:
        with torch.cuda.device(self._device):
            after = _event()
            after.record()
        self._waiting.append(_Pending(copy.number, after, self._parts(copy)))
        self._feed()

    def fence(self) -> None:
        while self._waiting:
            self._enqueue_burst()
        if self._bursts:
            with torch.cuda.device(self._device):
                self._bursts[-1].end.wait()

    def poll(self) -> dict[int, float]:
        ended = {}
        while self._bursts and self._bursts[0].end.query():  # type: ignore[no-untyped-call]
            burst = self._bursts.popleft()
            burst.copy.seconds += burst.start.elapsed_time(burst.end) / 1e3
            if burst.is_last:
                ended[burst.copy.number] = burst.copy.seconds
        self._feed()
        return ended

    def _feed(self) -> None:
        while self._waiting and sum(burst.calls for burst in self._bursts) < _CALLS_AHEAD:
            self._enqueue_burst()

    def _enqueue_burst(self) -> None:
        copy, calls = self._waiting[0], 0
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            start, end = _event(), _event()
            copy.after.wait()
            start.record()
            while calls < _CALLS_IN_A_BURST and (more := next(copy.parts, 0)):
                calls += more
            end.record()
        if is_last := calls < _CALLS_IN_A_BURST:
            self._waiting.popleft()
        self._bursts.append(_Burst(copy, start, end, calls + _EVENT_CALLS, is_last))

    def _parts(self, copy: Copy) -> Iterator[int]:
        blocks = self._groups[copy.group]
        for index, host in zip(copy.device, copy.host, strict=True):
            (block,) = blocks.runs([host])
            parts = block[0].split_with_sizes(blocks.widths)
            for piece, part in zip(blocks.pieces, parts, strict=True):
                move(piece[index], part, copy.to_host)
            yield len(blocks.pieces)


def _event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]


def move(device: Tensor, host: Tensor, to_host: bool) -> None:
    """Both are contiguous, so the copy engine does this alone."""
    target, source = (host, device) if to_host else (device, host)
    target.copy_(source, non_blocking=True)
