"""Streams whose work runs only when a test says so, which shows any event that is missing."""

import contextlib
from collections import deque
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels.cuda import triton_interpreter


class Stream(deque):
    """Functions to call, and events to wait for."""

    def run(self):
        while self and (callable(self[0]) or self[0].query()):
            if callable(work := self.popleft()):
                work()


class Event:
    def __init__(self, streams, enable_timing=False):
        self._streams, self._timed, self._passed = streams, enable_timing, False

    def record(self):
        self._streams.current.append(partial(setattr, self, "_passed", True))

    def wait(self):
        self._streams.current.append(self)

    def query(self):
        return self._passed

    def elapsed_time(self, end):
        assert all(event._timed and event._passed for event in (self, end))
        return 1.0


class Streams(TorchDispatchMode):
    """`steps` is the default stream, on which only events and what a test appends are queued."""

    def __init__(self):
        super().__init__()
        self.steps = self.current = Stream()
        self.copies = Stream()
        self.moved = []  # The bytes of each copy on that stream.

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is not torch.ops.aten.copy_.default:
            return operation(*args, **kwargs or {})
        target, source, non_blocking = args
        assert non_blocking
        assert target.is_contiguous()
        assert source.is_contiguous()
        self.moved.append(target.nbytes)
        self.copies.append(partial(target.copy_, source))
        return target

    def launch(self, kernel):
        if self.current is self.copies:
            self.copies.append(kernel)
        else:
            kernel()

    @contextlib.contextmanager
    def on(self, stream):
        self.current = stream
        with self:
            yield
        self.current = self.steps


def install(monkeypatch):
    streams = Streams()
    triton_interpreter.install(monkeypatch, streams.launch)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: streams.copies)
    monkeypatch.setattr(torch.cuda, "stream", streams.on)
    monkeypatch.setattr(torch.cuda, "Event", partial(Event, streams))
    return streams
