"""FlashInfer and CUDA graphs on a CPU, as strict as the real ones or more.

Each call is bound against the installed FlashInfer's signature, and takes its defaults from there.
A graph replays the recorded operations on the recorded memory, and runs no Python of the caller's.
"""

import contextlib
import inspect
import itertools
import math
import sys
import types

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tailrace.kernels.cuda.decode import Chunks, DecodeAttention
from tests.kernels.cuda import (
    flashinfer_delta_stand_in,
    flashinfer_mla_stand_in,
    triton_interpreter,
)

# Few and small, since the interpreter runs a warm-up for each.
SIZES = {"BATCH_SIZES": (1, 4, 8), "PROMPT_SIZES": (40,)}


def bind(function, args, kwargs, known):
    """The call's arguments by name. One that the stand-in does not model fails the test."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    assert set(bound.arguments) <= {"self", *known.split()}
    bound.apply_defaults()
    return types.SimpleNamespace(**{k: v for k, v in bound.arguments.items() if k != "self"})


def assert_int32(*tensors):
    assert all(x.dtype == torch.int32 and x.ndim == 1 and x.is_contiguous() for x in tensors)


def assert_vectors(*tensors):
    """The kernels read 16 bytes of a half-precision type at a time."""
    for x in tensors:
        assert x.dtype == tensors[0].dtype != torch.float32
        assert x.stride(-1) == 1
        assert x.numel()
        assert not any(n % 8 for n in (x.storage_offset(), x.shape[-1], *x.stride()[:-1]))


class Device:
    """The queue of work that a GPU would run."""

    def __init__(self):
        self.capability = (9, 0)
        self.capturing = None
        self.in_graph = False
        self.stream = "default"
        self.replays = 0
        self.stalls = 0  # Waits for all of the queue.
        self.delta_kernels = []  # Those of FlashInfer's that ran.
        self.sms = 132
        self.attention = []  # The back end of each of FlashInfer's attention kernels that ran.

    def launch(self, kernel):
        with _disable_current_modes():
            if self.capturing is None:
                kernel()
            else:
                self.capturing.append(kernel)

    @contextlib.contextmanager
    def on_stream(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    def synchronize(self, device=None):
        assert self.capturing is None
        self.stalls += 1


class Event:
    """All work is over once it is launched."""

    def __init__(self, enable_timing=False):
        pass

    def record(self):
        assert self.device.capturing is None

    synchronize = wait = record

    def query(self):
        return True

    def elapsed_time(self, end):
        return 1.0


class Recorder(TorchDispatchMode):
    def __init__(self, kernels):
        super().__init__()
        self.kernels = kernels

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in operation.tags or "lift_fresh" in operation.name():
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operation(*args, **kwargs or {})

        def again():
            fresh = operation(*args, **kwargs or {})
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.kernels.append(again)
        return result


class Graph:
    real = torch.cuda.CUDAGraph

    def __init__(self):
        self.kernels = []

    def capture_begin(self, **options):
        inspect.signature(self.real.capture_begin).bind(self, **options)
        assert self.device.stream != "default"
        assert self.device.capturing is None
        self.device.capturing, self.device.in_graph = self.kernels, True
        self.recorder = Recorder(self.kernels).__enter__()

    def capture_end(self):
        self.recorder.__exit__(None, None, None)
        self.device.capturing, self.device.in_graph = None, False

    def replay(self):
        assert self.device.capturing is None
        self.device.replays += 1
        for kernel in self.kernels:
            kernel()


class Prefill:
    TABLES = ("qo_indptr", "paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len")

    def __init__(self, device, real, *args, **kwargs):
        known = "float_workspace_buffer kv_layout backend"
        options = bind(real.__init__, (self, *args), kwargs, known)
        assert device.capturing is None
        assert options.kv_layout == "NHD"
        assert options.backend in ("fa2", "fa3"), "only these are known to mask stale slots"
        assert options.backend == "fa2" or device.capability == (9, 0)
        self.device, self.real, self.options = device, real, options

    def plan(self, *args, **kwargs):
        known = """num_qo_heads num_kv_heads head_dim_qk page_size causal sm_scale window_left
            q_data_type kv_data_type use_token_head_sf disable_split_kv"""
        call = bind(self.real.plan, (self, *args), kwargs, " ".join([known, *self.TABLES]))
        assert self.device.capturing is None, "plan cannot be captured"
        assert call.q_data_type in (torch.float16, torch.bfloat16)
        assert call.use_token_head_sf == (call.kv_data_type == torch.float8_e4m3fn)
        assert call.causal or call.window_left < 0 or call.disable_split_kv, "it would drop keys"
        assert call.head_dim_qk in (64, 128, 256, 512)
        tables = [getattr(call, name) for name in self.TABLES]
        assert_int32(*tables)
        assert call.qo_indptr[0] == 0
        if self.options.backend == "fa3":
            assert call.kv_data_type == call.q_data_type
            assert call.head_dim_qk < 512
        self.planned = call
        self.tables = [x if x is call.paged_kv_indices else x.clone() for x in tables]

    def run(self, *args, **kwargs):
        known = "q paged_kv_cache out lse return_lse kv_cache_sf"
        call = bind(self.real.run, (self, *args), kwargs, known)
        q, cache, out, plan = call.q, call.paged_kv_cache, call.out, self.planned
        assert not self.device.in_graph
        assert (q.dtype, cache.dtype) == (plan.q_data_type, plan.kv_data_type)
        with _disable_current_modes():
            assert q.shape == (plan.qo_indptr[-1], plan.num_qo_heads, plan.head_dim_qk) == out.shape
        assert_vectors(q, out)
        assert out.is_contiguous()
        assert call.return_lse == (call.lse is not None)
        assert call.lse is None or (call.lse.shape, call.lse.dtype) == (q.shape[:2], torch.float32)
        assert call.lse_base == "log2"
        assert cache.shape[1:] == (2, plan.page_size, plan.num_kv_heads, plan.head_dim_qk)
        assert plan.use_token_head_sf == (call.kv_cache_sf is not None)

        def kernel():
            self.device.attention.append(self.options.backend)
            pages = cache if call.kv_cache_sf is None else scaled(cache, call.kv_cache_sf)
            out[:], lse = paged_attention(
                q, pages, *self.tables, plan.causal, plan.sm_scale, plan.window_left
            )
            if call.lse is not None:
                call.lse[:] = lse

        self.device.launch(kernel)
        return (out, call.lse) if call.return_lse else out


def decode(attention, chunks, q, cache, out, log2_mass):
    """What our own kernel makes of its table, in a small part of the interpreter's time."""
    shape, page_size = cache.shape, cache.data.shape[2]
    pages = cache.data if cache.scales is None else scaled(cache.data, cache.scales.unbind(1))
    table = attention._table.view(-1, len(Chunks._fields))[:chunks]
    for index, chunk in enumerate(itertools.starmap(Chunks, table.tolist())):
        if chunk.tokens and index == chunk.first:
            last, slot = divmod(chunk.position + chunk.tokens - 1, page_size)
            lists = [0, chunk.tokens], [chunk.pages, chunk.pages + last + 1], [slot + 1]
            queries, listed, fill = (torch.tensor(x, dtype=torch.int32) for x in lists)
            rows, left = slice(chunk.token, chunk.token + chunk.tokens), (shape.window or 0) - 1
            out[rows], lse = paged_attention(
                q[rows], pages, queries, listed, attention._pages, fill, True, shape.scale, left
            )
            if log2_mass is not None:
                log2_mass[rows] = lse


def scaled(cache, scales):
    assert all(x.dtype == torch.float32 and x.shape == cache[:, 0, ..., 0].shape for x in scales)
    return cache.float().nan_to_num(480) * torch.stack(scales, dim=1)[..., None]


def paged_attention(q, cache, qo_indptr, indptr, indices, last_page_len, causal, scale, left=-1):
    """The output, and the base-2 logarithm of each softmax's sum."""
    assert_int32(qo_indptr, indptr, indices, last_page_len)
    assert qo_indptr[-1] == len(q)
    page_size, group = cache.shape[2], q.shape[1] // cache.shape[3]
    outputs, sums = [], []
    for (first, last), (begin, end), fill in zip(
        itertools.pairwise(qo_indptr.tolist()),
        itertools.pairwise(indptr.tolist()),
        last_page_len.tolist(),
        strict=True,
    ):
        assert 1 <= fill <= page_size
        assert (indices[begin:end] >= 0).all()
        length = (end - begin - 1) * page_size + fill
        slots = cache[indices[begin:end]].transpose(0, 1).flatten(1, 2)[:, :length]
        keys, values = slots.float().repeat_interleave(group, dim=2)
        scores = torch.einsum("qhd,khd->hqk", q[first:last].float(), keys) * scale
        if causal:  # The last query sees the last key.
            future = torch.ones(last - first, length).triu(length - (last - first) + 1).bool()
            scores = scores.masked_fill(future, -torch.inf)
        if left >= 0:
            passed = (
                torch.ones(last - first, length).tril(length - (last - first) - left - 1).bool()
            )
            scores = scores.masked_fill(passed, -torch.inf)
        sums.append(scores.logsumexp(dim=-1).T / math.log(2))
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), values))
    return torch.cat(outputs), torch.cat(sums)


def install(monkeypatch, sizes=SIZES):
    """Put the stand-ins in place of `flashinfer` and of what it needs from `torch.cuda`."""
    import flashinfer as real

    device = Device()
    for name, value in (sizes or {}).items():
        monkeypatch.setattr(f"tailrace.kernels.cuda.graphs.{name}", value)
    real_capture = inspect.signature(torch.cuda.graph)

    @contextlib.contextmanager
    def capture(graph, **options):
        real_capture.bind(graph, **options)
        device.synchronize()
        before, device.stream = device.stream, "capture"
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()
        device.stream = before  # As in torch, only if the capture ended well.

    library = types.ModuleType("flashinfer")
    library.BatchPrefillWithPagedKVCacheWrapper = lambda *args, **kwargs: Prefill(
        device, real.BatchPrefillWithPagedKVCacheWrapper, *args, **kwargs
    )
    flashinfer_delta_stand_in.install(monkeypatch, real, device, bind)
    flashinfer_mla_stand_in.install(monkeypatch, real, library, device, bind)
    monkeypatch.setitem(sys.modules, "flashinfer", library)
    monkeypatch.setattr("tailrace.kernels.cuda.attention._WORKSPACE_BYTES", 2**21)  # Unused here.
    monkeypatch.setattr(torch.cuda, "Event", type("Event", (Event,), {"device": device}))
    monkeypatch.setattr(
        torch.cuda,
        "get_device_properties",
        lambda _=None: types.SimpleNamespace(
            multi_processor_count=device.sms, shared_memory_per_multiprocessor=0
        ),
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: device.capability)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    triton_interpreter.install(monkeypatch, device.launch)
    monkeypatch.setattr(
        DecodeAttention,
        "launch",
        lambda self, tile, *operands: device.launch(lambda: decode(self, *operands)),
    )
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "synchronize", device.synchronize)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: device.stream)
    monkeypatch.setattr(torch.cuda, "stream", device.on_stream)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "Stream", object)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("CUDAGraph", (Graph,), {"device": device}))
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    return device
