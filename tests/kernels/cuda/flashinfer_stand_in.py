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

from tests.kernels.cuda import flashinfer_delta_stand_in, triton_interpreter

PLAIN_DECODE_GROUPS = (1, 2, 3, 4, 6, 8, 16)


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
        self.stream = "default"
        self.replays = 0
        self.stalls = 0  # Waits for all of the queue.
        self.delta_kernels = []  # Those of FlashInfer's that ran.
        self.copying = set()  # Wrappers whose pinned buffer is still being read.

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
        self.copying.clear()


class Event:
    def __init__(self, device):
        self.device, self.after = device, set()

    def record(self):
        self.after = set(self.device.copying)

    def synchronize(self):
        assert self.device.capturing is None
        self.device.copying -= self.after
        self.after = set()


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


class Wrapper:
    def __init__(self, device, real, options):
        assert options.kv_layout == "NHD"
        assert options.backend == "fa2", "only these kernels are known to mask stale slots"
        assert not options.float_workspace_buffer.any()
        self.device, self.real = device, real
        self.planned = None

    def start_plan(self, call, head_dim):
        assert self.device.capturing is None, "plan cannot be captured"
        assert self not in self.device.copying, "planned again without synchronising"
        assert head_dim in (64, 128, 256, 512)
        assert call.q_data_type in (torch.float16, torch.bfloat16)
        self.device.copying.add(self)
        self.planned, self.head_dim = call, head_dim

    def run(self, *args, **kwargs):
        call = bind(self.real.run, (self, *args), kwargs, "q paged_kv_cache return_lse")
        q, cache, plan = call.q, call.paged_kv_cache, self.planned
        assert (q.dtype, cache.dtype) == (plan.q_data_type, plan.kv_data_type or plan.q_data_type)
        assert q.shape[1:] == (plan.num_qo_heads, self.head_dim)
        assert_vectors(q)
        assert getattr(call, "lse_base", "log2") == "log2"
        assert cache.shape[1:] == (2, plan.page_size, plan.num_kv_heads, self.head_dim)
        # A launch fixes the addresses of the tables, not their contents.
        tables, causal, scale = self.tables, self.causal, plan.sm_scale or self.head_dim**-0.5
        with _disable_current_modes():
            out = torch.full(q.shape, torch.nan, dtype=q.dtype)
            lse = torch.full(q.shape[:2], torch.nan)

        def kernel():
            results = paged_attention(q, cache, *tables, causal, scale, plan.window_left)
            out[:], lse[:] = results

        self.device.launch(kernel)
        return (out, lse) if call.return_lse else out


class Prefill(Wrapper):
    def __init__(self, device, real, *args, **kwargs):
        known = "float_workspace_buffer kv_layout backend"
        super().__init__(device, real, bind(real.__init__, (self, *args), kwargs, known))

    def plan(self, *args, **kwargs):
        tables = "qo_indptr paged_kv_indptr paged_kv_indices paged_kv_last_page_len"
        rest = "num_qo_heads num_kv_heads head_dim_qk page_size causal sm_scale"
        known = f"{tables} {rest} window_left q_data_type kv_data_type"
        call = bind(self.real.plan, (self, *args), kwargs, known)
        self.start_plan(call, call.head_dim_qk)
        self.tables = [getattr(call, name).clone() for name in tables.split()]
        self.causal = call.causal


class Decode(Wrapper):
    causal = False

    def __init__(self, device, real, *args, **kwargs):
        buffers = "paged_kv_indptr_buffer paged_kv_indices_buffer paged_kv_last_page_len_buffer"
        known = (
            f"float_workspace_buffer kv_layout backend use_tensor_cores use_cuda_graph {buffers}"
        )
        self.options = bind(real.__init__, (self, *args), kwargs, known)
        super().__init__(device, real, self.options)
        self.buffers = [getattr(self.options, name) for name in buffers.split()]

    def plan(self, *args, **kwargs):
        tables = "indptr indices last_page_len"
        rest = "num_qo_heads num_kv_heads head_dim page_size sm_scale q_data_type kv_data_type"
        # The public method takes any keyword, and passes it on.
        call = bind(self.real._plan_impl, (self, *args), kwargs, f"{tables} {rest} window_left")
        self.start_plan(call, call.head_dim)
        group = call.num_qo_heads // call.num_kv_heads
        assert self.options.use_tensor_cores or group in PLAIN_DECODE_GROUPS
        pages = [getattr(call, name).clone() for name in tables.split()]
        assert_int32(*pages)
        if self.options.use_cuda_graph:
            assert len(call.last_page_len) == len(self.buffers[2]) == len(self.buffers[0]) - 1
            for buffer, table in zip(self.buffers, pages, strict=True):
                buffer[: len(table)] = table
            pages = self.buffers
        self.tables = [torch.arange(len(call.indptr), dtype=torch.int32), *pages]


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


def append(call):
    assert_int32(
        call.batch_indices, call.positions, call.kv_indices, call.kv_indptr, call.kv_last_page_len
    )
    assert call.kv_layout == "NHD"
    assert len(call.kv_indptr) == len(call.kv_last_page_len) + 1
    assert len(call.append_key) == len(call.batch_indices) == len(call.positions)
    assert_vectors(call.append_key, call.append_value)
    cache, page_size = call.paged_kv_cache, call.paged_kv_cache.shape[2]
    entries = call.kv_indptr[call.batch_indices] + call.positions // page_size
    assert (entries < call.kv_indptr[call.batch_indices + 1]).all()
    pages, slots = call.kv_indices[entries], call.positions % page_size
    cache[pages, 0, slots], cache[pages, 1, slots] = call.append_key, call.append_value


def rmsnorm(call):
    assert_vectors(call.input, call.weight)
    assert call.backend == "cuda"
    assert call.input.ndim in (2, 3)
    return normalized(call.input.float(), call)


def gemma_rmsnorm(call):
    assert_vectors(call.input, call.weight)
    assert call.input.ndim == 2
    return normalized(call.input.float(), call, shift=1)


def fused_add_rmsnorm(call, shift=0):
    assert_vectors(call.input, call.residual, call.weight)
    assert call.input.ndim == 2
    assert call.input.shape == call.residual.shape
    total = call.input.float() + call.residual
    call.residual.copy_(total)
    call.input.copy_(normalized(total, call, shift))


def normalized(x, call, shift=0):
    assert call.weight.shape == x.shape[-1:]
    unit = x * (x.square().mean(-1, keepdim=True) + call.eps).rsqrt()
    return (unit * (call.weight.float() + shift)).to(call.input.dtype)


def silu_and_mul(call):
    assert call.input.is_contiguous()
    gate, up = call.input.chunk(2, dim=-1)
    assert_vectors(gate, up)
    return torch.nn.functional.silu(gate) * up


def rope(call):
    assert_vectors(call.query, call.key)
    assert call.is_neox
    assert call.positions.is_contiguous()
    assert call.cos_sin_cache.dtype == torch.float32
    turns = torch.complex(*call.cos_sin_cache[call.positions, None].chunk(2, dim=-1))
    width = call.cos_sin_cache.shape[1]
    assert width // 2 % max(8, call.head_size // 32) == 0, "its halves are whole vectors"
    for x in (call.query, call.key):
        heads = x.view(len(x), -1, call.head_size)[..., :width]
        turned = torch.complex(*heads.float().chunk(2, dim=-1)) * turns
        heads.copy_(torch.cat([turned.real, turned.imag], dim=-1))


def install(monkeypatch):
    """Put the stand-ins in place of `flashinfer` and of what it needs from `torch.cuda`."""
    import flashinfer as real

    device = Device()

    def append_paged_kv_cache(*args, **kwargs):
        known = " ".join(inspect.signature(real.append_paged_kv_cache).parameters)
        call = bind(real.append_paged_kv_cache, args, kwargs, known)
        device.launch(lambda: append(call))

    class Graph:
        def replay(self):
            device.replays += 1
            for kernel in self.kernels:
                kernel()

    real_capture = inspect.signature(torch.cuda.graph)

    @contextlib.contextmanager
    def capture(graph, **options):
        real_capture.bind(graph, **options)
        device.synchronize()
        device.capturing = graph.kernels = []
        before, device.stream = device.stream, "capture"
        try:
            with Recorder(graph.kernels):
                yield
        finally:
            device.capturing = None
        device.stream = before  # As in torch, only if the capture ended well.

    library = types.ModuleType("flashinfer")
    library.append_paged_kv_cache = append_paged_kv_cache
    library.rmsnorm = lambda *args, **kwargs: rmsnorm(
        bind(real.rmsnorm, args, kwargs, "input weight eps backend")
    )
    library.fused_add_rmsnorm = lambda *args, **kwargs: fused_add_rmsnorm(
        bind(real.fused_add_rmsnorm, args, kwargs, "input residual weight eps")
    )
    library.gemma_rmsnorm = lambda *args, **kwargs: gemma_rmsnorm(
        bind(real.gemma_rmsnorm, args, kwargs, "input weight eps")
    )
    library.gemma_fused_add_rmsnorm = lambda *args, **kwargs: fused_add_rmsnorm(
        bind(real.gemma_fused_add_rmsnorm, args, kwargs, "input residual weight eps"), shift=1
    )
    library.silu_and_mul = lambda *args, **kwargs: silu_and_mul(
        bind(real.silu_and_mul, args, kwargs, "input")
    )
    rope_arguments = "positions query key head_size cos_sin_cache"
    library.apply_rope_with_cos_sin_cache_inplace = lambda *args, **kwargs: rope(
        bind(real.apply_rope_with_cos_sin_cache_inplace, args, kwargs, rope_arguments)
    )
    library.BatchPrefillWithPagedKVCacheWrapper = lambda *args, **kwargs: Prefill(
        device, real.BatchPrefillWithPagedKVCacheWrapper, *args, **kwargs
    )
    library.BatchDecodeWithPagedKVCacheWrapper = lambda *args, **kwargs: Decode(
        device, real.BatchDecodeWithPagedKVCacheWrapper, *args, **kwargs
    )
    flashinfer_delta_stand_in.install(monkeypatch, real, device, bind)
    monkeypatch.setitem(sys.modules, "flashinfer", library)
    monkeypatch.setattr("tailrace.kernels.cuda.attention._WORKSPACE_BYTES", 16)  # Unused here.
    monkeypatch.setattr(torch.cuda, "Event", lambda: Event(device))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: device.capability)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    triton_interpreter.install(monkeypatch, device.launch)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "synchronize", device.synchronize)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: device.stream)
    monkeypatch.setattr(torch.cuda, "stream", device.on_stream)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    return device
