"""A simulated GPU, behind `torch.cuda`, Triton's launches and FlashInfer's compiled modules.

It is one stream with a timeline. A launch returns at once, and its work follows all earlier work.
A product takes the time to read its weights, and nothing else takes any. Its tensors are torch's
meta tensors, which have no values: whatever the host reads from one is zero.

The host runs all of its Python, FlashInfer's `plan` and `run` included. It is spared the C++ under
them, such as FlashInfer's planner, and Triton's and the driver's work for each launch.
"""

import contextlib
import functools
import select
import sys
import threading
import time
import types
from collections import Counter
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

CUDA, META = torch.device("cuda", 0), torch.device("meta")
MEMORY = 80 * 2**30
PLAN_COPY = "copy within FlashInfer's plan"

_PRODUCTS = {"linear": 1, "mm": 1, "_narrow_product": 1}  # Which argument is the weight.
# Of a tensor's layout, and views of it. They are listed only to be answered sooner.
_DESCRIPTIONS = {"__get__", "dim", "size", "numel", "stride", "data_ptr", "view"}
_DESCRIPTIONS |= {"split_with_sizes", "is_contiguous", "storage_offset", "element_size"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty"}
_READS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__"}
_COMPARISONS = {"equal", "allclose"}
_SHAPED_BY_VALUES = {"nonzero", "unique", "masked_select", "bincount"}


class SimulatedDevice:
    """The stream's timeline, and counts of what the host has asked of it."""

    def __init__(self):
        self.weight_seconds = 0.0  # The time to read one weight.
        self.weights = 0  # Read so far.
        self.last_replayed = 0  # The weights that the latest graph read.
        self.busy = 0.0  # Seconds of work so far, done or not.
        self.ends = 0.0  # When that work will be done, by `time.perf_counter`.
        self.calls = Counter()  # Launches, copies and replays, by name.
        self.waits = Counter()  # By cause.
        self.spun = 0.0  # Seconds of CPU time that went on waiting.
        self.capturing = None

    def launch(self, name, weights=0):
        if self.capturing is not None:
            self.capturing.weights += weights
            return
        self.calls[name] += 1
        self.weights += weights
        if seconds := weights * self.weight_seconds:
            self.busy += seconds
            self.ends = max(self.ends, time.perf_counter()) + seconds

    def wait(self, cause, until=None):
        """Counts even if the work is over, since on another day it would not be."""
        if self.capturing is not None:
            raise RuntimeError(f"operation not permitted when stream is capturing: {cause}")
        self.waits[cause] += 1
        started = time.thread_time()
        # As CUDA does by default, it spins without the GIL. A core that slept would wake up cold.
        while time.perf_counter() < (self.ends if until is None else until):
            select.select((), (), (), 0)
        self.spun += time.thread_time() - started

    @contextlib.contextmanager
    def installed(self):
        """For this thread, and for those that it starts."""
        import flashinfer.jit.core
        from triton.runtime.jit import JITFunction

        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper

        def launch_triton(kernel, *args, **kwargs):
            name = kernel.fn.__name__
            self.launch(name, _weights(name, args))

        def plan(*args, plan=wrapper.plan, **kwargs):
            copies = self.calls["copy"]
            plan(*args, **kwargs)
            self.calls[PLAN_COPY] += self.calls["copy"] - copies
            self.calls["copy"] = copies

        def load_module(spec):
            return _Module(self)

        def run_thread(thread, run=threading.Thread.run):
            with _Tensors(self):
                run(thread)

        _forget_modules()
        with (
            mock.patch.multiple(torch.cuda, **_Cuda(self).names()),
            mock.patch.object(torch, "Generator", _Generator),
            mock.patch.object(torch._C, "_host_emptyCache", _always(None), create=True),
            mock.patch.object(JITFunction, "run", launch_triton),
            mock.patch.object(flashinfer.jit.core.JitSpec, "build_and_load", load_module),
            mock.patch.object(wrapper, "plan", plan),
            mock.patch.object(threading.Thread, "run", run_thread),
            _Tensors(self),
        ):
            try:
                yield self
            finally:
                _forget_modules()


class _Generator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


class _Module:
    """Any of FlashInfer's compiled modules."""

    def __init__(self, device):
        self.device = device

    def plan(self, *args):
        self.device.launch("FlashInfer's plan")  # It ends with a copy from pinned memory.
        return [0] * 15

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args: self.device.launch(f"FlashInfer's {name}")


def _forget_modules():
    """FlashInfer caches its modules, and what it has learnt of the card."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "flashinfer":
            for value in list(vars(module).values()):
                if isinstance(value, functools._lru_cache_wrapper):
                    value.cache_clear()


class _Event:
    def __init__(self, stream, *args, **kwargs):
        self._stream = stream
        self._time = 0.0
        self._order = 0

    def record(self, stream=None):
        self._time = self._stream.device.ends
        self._order = self._stream.recorded = self._stream.recorded + 1

    def query(self):
        if done := time.perf_counter() >= self._time:
            self._stream.passed = max(self._stream.passed, self._order)
        return done

    def synchronize(self):
        """It is no wait if the host has already seen this event pass, or a later one."""
        if self._order > self._stream.passed:
            self._stream.device.wait("event", self._time)
            self._stream.passed = self._order

    def wait(self, stream=None):
        pass

    def elapsed_time(self, end):
        return 1e3 * (end._time - self._time)


class _Stream:
    cuda_stream = 0

    def __init__(self, device):
        self.device = device
        self.recorded = self.passed = 0  # Events are numbered in the order of their recording.

    def synchronize(self, device=None):
        self.device.wait("synchronize")
        self.passed = self.recorded

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass


class _Graph:
    def __init__(self, device):
        self.weights = 0
        self._device = device

    def capture_begin(self, *args, **kwargs):
        self._device.capturing = self

    def capture_end(self):
        self._device.capturing = None

    def replay(self):
        self._device.last_replayed = self.weights
        self._device.launch("replay", self.weights)


class _Cuda:
    """What takes the place of `torch.cuda`'s functions: an H100's answers."""

    def __init__(self, device):
        self._device = device
        self._stream = _Stream(device)

    def names(self):
        card = types.SimpleNamespace(
            name="simulated", major=9, minor=0, multi_processor_count=132, total_memory=MEMORY
        )
        card.shared_memory_per_multiprocessor = 228 * 2**10
        card.is_integrated = 0
        answers = {
            "is_available": True,
            "device_count": 1,
            "current_device": 0,
            "get_device_capability": (card.major, card.minor),
            "get_device_name": card.name,
            "get_device_properties": card,
            "mem_get_info": (MEMORY, MEMORY),
            "current_stream": self._stream,
            "Stream": self._stream,
            "device": contextlib.nullcontext(),
            "stream": contextlib.nullcontext(),
            "graph_pool_handle": (0, 1),
            **dict.fromkeys(("memory_reserved", "max_memory_reserved", "memory_allocated"), 0),
            **dict.fromkeys(("set_device", "empty_cache", "reset_peak_memory_stats")),
        }
        return {name: _always(answer) for name, answer in answers.items()} | {
            "synchronize": self._stream.synchronize,
            "is_current_stream_capturing": lambda: self._device.capturing is not None,
            "Event": functools.partial(_Event, self._stream),
            "CUDAGraph": functools.partial(_Graph, self._device),
            "graph": self._capture,
        }

    @contextlib.contextmanager
    def _capture(self, graph, **options):
        self._stream.synchronize()
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()


def _always(answer):
    return lambda *args, **kwargs: answer


class _Tensors(TorchFunctionMode):
    """Makes meta tensors pass for the device's, and counts what is done to them."""

    def __init__(self, device):
        super().__init__()
        self._device = device
        self._results = {}
        self._special = {
            torch.Tensor.device.__get__: lambda x: CUDA if x.is_meta else x.device,
            torch.Tensor.is_cuda.__get__: lambda x: x.is_meta,
            torch.Tensor.is_pinned: _is_pinned,
            torch.Tensor.pin_memory: lambda x: _pin(x.clone()),
            torch.Tensor.__len__: lambda x: x.shape[0],
            torch.Tensor.copy_: self._copy,
            torch.Tensor.to: self._to,
            torch.Tensor.cpu: lambda x: self._to(x, "cpu"),
        }

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if special := self._special.get(function):
            return special(*args, **kwargs)
        name = function.__name__
        if name in _DESCRIPTIONS:
            return function(*args, **kwargs)
        if kwargs.get("pin_memory"):
            return _pin(function(*args, **kwargs | {"pin_memory": False}))
        if _is_cuda(kwargs.get("device")):
            if name == "as_tensor" and hasattr(args[0], "__cuda_array_interface__"):
                size = args[0].__cuda_array_interface__["shape"]
                return torch.empty(size, dtype=torch.uint8, device=META)
            if name in ("tensor", "as_tensor"):
                return self._to(function(*args, **kwargs | {"device": None}), CUDA)
            kwargs = kwargs | {"device": META}
        elif not (args and _on_device(args[0])):
            return function(*args, **kwargs)
        return self._operate(function, name, args, kwargs)

    def _operate(self, function, name, args, kwargs):
        if name in _READS or name in _COMPARISONS:
            self._device.wait(name)
            return name in _COMPARISONS or function(_zeros(args[0]), *args[1:])
        if name in _SHAPED_BY_VALUES:
            self._device.wait(name)
        if name in ("__getitem__", "__setitem__"):
            self._check_index(args[1])
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if in_place or kwargs.get("out") is not None:
            result = kwargs.get("out", args[0])
        else:
            result = self._result(function, args, kwargs)
            first = result[0] if isinstance(result, tuple | list) and result else result
            is_new = _on_device(first) and first._base is None and first is not (*args, None)[0]
            if not is_new or name in _ALLOCATIONS:
                return result
        self._device.launch(name, _weights(name, args))
        return result

    def _result(self, function, args, kwargs):
        """torch works out some results' shapes in Python, which takes longer than a launch."""
        if function.__name__ in ("__getitem__", *_ALLOCATIONS):
            return function(*args, **kwargs)
        key = function, _signature(args), _signature(tuple(kwargs.items()))
        if known := self._results.get(key):
            return torch.empty_strided(*known[:2], dtype=known[2], device=META)
        result = function(*args, **kwargs)
        if _is_tensor(result) and result._base is None and result is not (*args, None)[0]:
            self._results[key] = result.shape, result.stride(), result.dtype
        return result

    def _check_index(self, index):
        for part in index if isinstance(index, tuple) else (index,):
            if isinstance(part, list | range) or (_is_tensor(part) and not part.is_meta):
                self._device.wait("index on the host")

    def _to(self, x, *args, **kwargs):
        place, dtype, non_blocking, _ = torch._C._nn._parse_to(
            *args, **{name: value for name, value in kwargs.items() if name != "copy"}
        )
        to_device = x.is_meta if place is None else place.type != "cpu"
        if to_device != x.is_meta:
            place = META if to_device else None
            target = torch.zeros(x.shape, dtype=dtype or x.dtype, device=place)
            if non_blocking and not to_device:
                _pin(target)  # As torch does.
            return self._copy(target, x, non_blocking)
        result = x.to(dtype or x.dtype, copy=kwargs.get("copy", False))
        if to_device and result is not x:
            self._device.launch("to")
        return result

    def _copy(self, target, source, non_blocking=False):
        if not (target.is_meta or source.is_meta):
            return target.copy_(source)
        self._device.launch("copy")
        if not target.is_meta:
            target.zero_()
        if target.is_meta != source.is_meta:
            if not _is_pinned(source if target.is_meta else target):
                self._device.wait("pageable copy")
            elif not non_blocking:
                self._device.wait("blocking copy")
        return target


def _pin(x):
    x.untyped_storage().pinned = True
    return x


def _is_pinned(x):
    return hasattr(x.untyped_storage(), "pinned")


def _weights(name, args):
    return args[_PRODUCTS[name]].numel() if name in _PRODUCTS else 0


def _is_cuda(place):
    return place is not None and torch.device(place).type == "cuda"


def _is_tensor(x):
    return isinstance(x, torch.Tensor)


def _on_device(x):
    if isinstance(x, tuple | list):
        return bool(x) and _on_device(x[0])
    return _is_tensor(x) and x.is_meta


def _zeros(x):
    return torch.zeros(x.shape, dtype=x.dtype)


def _signature(x):
    if _is_tensor(x):
        return x.shape, x.stride(), x.dtype
    return tuple(map(_signature, x)) if isinstance(x, tuple | list) else repr(x)
