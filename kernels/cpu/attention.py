"""The CPU's operations that mix a sequence's tokens: attention, convolution, DeltaNet, Mamba-2."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from tailrace.kernels.cpu.calls import (
    PAGE_SIZE,
    KernelCall,
    KernelRunner,
    Op,
    check,
    constant,
    encode_plan,
    optional,
)
from tailrace.kernels.cpu.indexer import choose_entries
from tailrace.kernels.cpu.latent import append_latent, attend_latent, entry_format
from tailrace.kernels.interface.backend import Convolution, Decay
from tailrace.kernels.interface.state import (
    Cache,
    Entries,
    HeadMatrices,
    LatentKV,
    PagedKV,
    Recurrent,
    SequenceMetadata,
    State,
)

_HEAD_MULTIPLE = 16  # The widest vector.
_SCALE_BYTES = 4  # For each key and value in 8 bits.
_SCAN_CHUNK, _KEY_MULTIPLE, _VALUE_MULTIPLE = 8, 16, 32
_WIDEST_WINDOW = 2**40  # Beyond any position, and far from overflow.


def page_format(shape: State, dtype: torch.dtype) -> tuple[tuple[int, ...], torch.dtype]:
    """The size and dtype of one page or slot. csrc/ops/pages.h and scan.h have their layouts."""
    if isinstance(shape, HeadMatrices):
        heads, keys, values = shape.size
        keys, values = keys + -keys % _KEY_MULTIPLE, values + -values % _VALUE_MULTIPLE
        return (heads, _KEY_MULTIPLE + _SCAN_CHUNK * (keys + values) + keys * values), torch.float32
    if isinstance(shape, Recurrent):
        return shape.size, torch.float32
    if isinstance(shape, LatentKV):
        return entry_format(shape), dtype
    window = 1 if shape.window is None else shape.window
    if min(shape.heads, shape.kv_heads, shape.head_dim, window) < 1 or shape.heads % shape.kv_heads:
        raise ValueError(f"the native kernels cannot serve {shape}")
    padded = shape.head_dim + -shape.head_dim % _HEAD_MULTIPLE
    scale = _SCALE_BYTES if dtype == torch.int8 else 0
    return (shape.kv_heads, 2 * PAGE_SIZE * (padded + scale)), dtype


class CpuMetadata:
    """The CPU's `AttentionMetadata`: a step's sequences as one table of integers."""

    def __init__(
        self,
        runner: KernelRunner,
        spans: Sequence[SequenceMetadata],
        images: Mapping[int, Sequence[range]] | None = None,
    ) -> None:
        self.table = torch.frombuffer(encode_plan(spans, images), dtype=torch.int64)
        self._runner = runner
        self._tokens = sum(span.length for span in spans)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Cache, sinks: Tensor | None = None
    ) -> Tensor:
        shape = cache.shape
        if not isinstance(shape, PagedKV):
            raise ValueError(f"attention needs a cache of pages, not of {shape}")
        check("q", q, (self._tokens, shape.heads, shape.head_dim))
        check("k", k, (self._tokens, shape.kv_heads, shape.head_dim))
        check("v", v, k.shape)
        fixed = [self._data(cache, shape), optional("sinks", sinks, shape.heads)]
        out = self._runner.output(*q.shape)
        window = min(shape.window or 0, _WIDEST_WINDOW)
        parameters = (shape.scale, window, _in_bytes(cache), shape.bidirectional)
        self._runner.submit(KernelCall(Op.ATTENTION, [out, q, k, v, self.table], fixed, parameters))
        return out.flatten(1)

    def append_latent(self, latent: Tensor, rope: Tensor | None, cache: Cache) -> None:
        append_latent(self._runner, self.table, self._tokens, latent, rope, cache)

    def choose_entries(self, q: Tensor, weights: Tensor, cache: Cache, count: int) -> Tensor:
        return choose_entries(self._runner, self.table, self._tokens, q, weights, cache, count)

    def attend_latent(
        self,
        q: Tensor,
        q_rope: Tensor | None,
        sources: Sequence[Entries],
        sinks: Tensor | None = None,
    ) -> Tensor:
        return attend_latent(self._runner, self.table, self._tokens, q, q_rope, sources, sinks)

    def compress(
        self, values: Tensor, gates: Tensor, bias: Tensor, positions: Tensor, cache: Cache
    ) -> Tensor:
        check("values", values, (self._tokens, None, None))
        check("gates", gates, values.shape)
        _, series, width = values.shape
        if 0 in (bias := constant("bias", bias, None, series, width)).shape:
            raise ValueError(f"the native kernels cannot compress with {list(bias.shape)}")
        slots = self._data(cache, Recurrent.of_compressor(series, width)).flatten(1)
        out = self._runner.output(self._tokens, width)
        self._runner.submit(
            KernelCall(Op.COMPRESS, [out, values, gates, self.table], [bias, slots])
        )
        return out

    def convolve(self, x: Tensor, convolution: Convolution, cache: Cache) -> Tensor:
        check("x", x, (self._tokens, None))
        weight = constant("weight", convolution.weight, None, None, x.shape[1])
        taps, group, channels = weight.shape
        if 0 in weight.shape or channels % group:
            raise ValueError(f"the native kernels cannot convolve with {list(weight.shape)}")
        slots = self._data(cache, Recurrent.of_convolution(channels, taps)).flatten(1)
        fixed = [weight, optional("bias", convolution.bias, channels), slots]
        out = self._runner.output(*x.shape)
        self._runner.submit(
            KernelCall(Op.CONVOLVE, [out, x, self.table], fixed, (convolution.silu,))
        )
        return out

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, decay: Decay, cache: Cache
    ) -> Tensor:
        fixed = self._scanned(q, k, v, a, decay, cache)
        check("b", b, a.shape)
        out = self._runner.output(*v.shape)
        self._runner.submit(KernelCall(Op.DELTA_RULE, [out, q, k, v, a, b, self.table], fixed))
        return out

    def selective_scan(
        self, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, decay: Decay, skip: Tensor, cache: Cache
    ) -> Tensor:
        fixed = self._scanned(c, b, x, dt, decay, cache)
        fixed.insert(0, constant("skip", skip, x.shape[1]))
        out = self._runner.output(*x.shape)
        self._runner.submit(KernelCall(Op.SELECTIVE_SCAN, [out, c, b, x, dt, self.table], fixed))
        return out

    def _scanned(
        self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, decay: Decay, cache: Cache
    ) -> list[Tensor]:
        """Checks what DeltaNet and Mamba-2 both take, and returns their fixed operands."""
        check("q", q, (self._tokens, None, None))
        check("k", k, q.shape)
        check("v", v, (self._tokens, None, None))
        (_, key_heads, key_dim), (_, heads, value_dim) = k.shape, v.shape
        if not key_heads or heads % key_heads:
            raise ValueError(f"{key_heads} key heads cannot serve {heads} value heads")
        check("a", a, (self._tokens, heads))
        slots = self._data(cache, HeadMatrices((heads, key_dim, value_dim)))
        return [constant("rate", decay.rate, heads), constant("bias", decay.bias, heads), slots]

    def _data(self, cache: Cache, shape: State) -> Tensor:
        size, dtype = page_format(shape, torch.int8 if _in_bytes(cache) else self._runner.dtype)
        check("the cache", cache.data, (None, *size), dtype)
        return cache.data


class CpuEncoderAttention:
    """The CPU's `EncoderAttention`."""

    def __init__(self, runner: KernelRunner, lengths: Sequence[int]) -> None:
        if min(lengths) < 1:
            raise ValueError(f"a sequence cannot have {min(lengths)} tokens")
        self._runner = runner
        self._starts = torch.tensor([0, *accumulate(lengths)])
        self._tokens, self._longest = sum(lengths), max(lengths)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        check("q", q, (self._tokens, None, None))
        check("k", k, q.shape)
        check("v", v, q.shape)
        if bias is not None:
            check("bias", bias, (q.shape[1], None))
            if bias.shape[1] < 2 * self._longest - 1:
                raise ValueError(f"a bias {bias.shape[1]} wide cannot span {self._longest} tokens")
        out = self._runner.output(*q.shape)
        self._runner.submit(KernelCall(Op.ENCODER_ATTENTION, [out, q, k, v], [self._starts, bias]))
        return out.flatten(1)


def _in_bytes(cache: Cache) -> bool:
    return cache.data.dtype == torch.int8
