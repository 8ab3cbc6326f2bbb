"""Attention, convolution, DeltaNet and Mamba-2 in torch, and the layout of KV pages."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface.backend import (
    AttentionWeights,
    Backend,
    Convolution,
    Decay,
    ModelInputs,
)
from tailrace.kernels.interface.packed import round_to_fp8
from tailrace.kernels.interface.state import NOWHERE, Cache, Entries, PagedKV, SequenceMetadata
from tailrace.kernels.reference import compressor
from tailrace.kernels.reference.indexer import choose_for_span
from tailrace.kernels.reference.latent import append_entries, attend_to_entries, joined

FP8 = torch.float8_e4m3fn
_HEAD_MULTIPLE = 16
_LARGEST = 127
_SMALLEST_TOP = 1e-20  # Spares a head of zeros a division by zero.
_SCALE_BYTES = torch.float32.itemsize
_CHUNK = 64


def allocate_pages(
    shape: PagedKV, pages: int, page_size: int, dtype: torch.dtype, device: torch.device
) -> Cache:
    """`[pages, 2, page_size, kv_heads, width]`: keys, then values.

    In 8 bits each head has a float32 scale of its own, so nothing overflows, and a checkpoint's
    `k_scale` and `v_scale` have no use. In int8 the scale follows the head, which is padded. In FP8
    the scales lie apart, which keeps the heads aligned for a GPU. There only the scale marks a head
    that is not finite: FlashInfer reads the code of NaN as 480.
    """
    heads = pages, 2, page_size, shape.kv_heads
    width = _padded(shape.head_dim) + _SCALE_BYTES if dtype == torch.int8 else shape.head_dim
    scales = torch.empty(heads, dtype=torch.float32, device=device) if dtype == FP8 else None
    return Cache(shape, torch.empty(*heads, width, dtype=dtype, device=device), scales)


def append(k: Tensor, v: Tensor, cache: Cache, slots: Tensor) -> None:
    """Writes each token's key and value to its slot, which is `page * page_size + offset`."""
    place = _place(cache, slots)
    stored = torch.stack(to_bytes(k, v) if cache.data.dtype == torch.int8 else (k, v), dim=1)
    if cache.scales is not None:
        stored, scales = round_to_fp8(stored)
        cache.scales[place] = scales.squeeze(-1)
    cache.data[place] = stored


def cached(cache: Cache, slots: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and values in these slots, in the dtype and head size of `like`."""
    place = _place(cache, slots)
    stored = cache.data[place]
    if cache.scales is not None:
        stored = (stored.float() * cache.scales[place][..., None]).to(like.dtype)
    keys, values = stored.unbind(1)
    return from_bytes(keys, values, like) if stored.dtype == torch.int8 else (keys, values)


def _place(cache: Cache, slots: Tensor) -> tuple[Tensor, slice, Tensor]:
    page_size = cache.data.shape[2]
    return slots // page_size, slice(None), slots % page_size


def to_bytes(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Keys are rotated first, which spreads their few large elements over all the others."""
    keys, values = (
        functional.pad(x.float(), (0, _padded(x.shape[-1]) - x.shape[-1])) for x in (keys, values)
    )
    return _round(_rotate(keys)), _round(values)


def from_bytes(keys: Tensor, values: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """In the dtype and head size of `like`."""
    keys = _rotate(_widen(keys))
    keys, values = keys / _rotation_size(keys), _widen(values)
    return keys[..., : like.shape[-1]].to(like.dtype), values[..., : like.shape[-1]].to(like.dtype)


def _padded(head_dim: int) -> int:
    return head_dim + -head_dim % _HEAD_MULTIPLE


def _round(x: Tensor) -> Tensor:
    scale = x.abs().amax(-1, keepdim=True).clamp(min=_SMALLEST_TOP) / _LARGEST
    codes = (x / scale).nan_to_num(0).round().to(torch.int8)
    return torch.cat([codes, scale.view(torch.int8)], dim=-1)


def _widen(stored: Tensor) -> Tensor:
    return stored[..., :-_SCALE_BYTES] * stored[..., -_SCALE_BYTES:].view(torch.float32)


def _rotation_size(x: Tensor) -> int:
    """The largest power of two that divides the head."""
    return x.shape[-1] & -x.shape[-1]


def _rotate(x: Tensor) -> Tensor:
    """The Hadamard transform of each run of `_rotation_size`. Done twice, it multiplies by that."""
    size, matrix = _rotation_size(x), x.new_ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(x.new_tensor([[1, 1], [1, -1]]), matrix)
    return (x.reshape(-1, size) @ matrix).view(x.shape)


@dataclass(frozen=True)
class SeparateAttention:
    """The `SelfAttention` that calls a back end's operations one by one."""

    backend: Backend
    weights: AttentionWeights

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, inputs: ModelInputs, cache: Cache
    ) -> Tensor:
        q, k = self.rotate(q, k, positions_for(self.weights, inputs))
        return inputs.plan.attend(q, k, v, cache, self.weights.sinks)

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The queries and keys after their norms and RoPE."""
        table, axes, norms, _ = self.weights
        if norms is not None:
            q = self.backend.rms_norm(q, norms.q, norms.eps)
            k = self.backend.rms_norm(k, norms.k, norms.eps)
        if table is not None:
            self.backend.rope(q, k, positions, table, axes)
        return q, k


def positions_for(weights: AttentionWeights, inputs: ModelInputs) -> Tensor:
    return inputs.positions if weights.axes is None else inputs.places


class ReferenceMetadata:
    """The reference's `AttentionMetadata`. `images` is what `ForwardBatch.images` gives."""

    def __init__(
        self,
        spans: Sequence[SequenceMetadata],
        page_size: int,
        device: torch.device,
        images: Mapping[int, Sequence[range]] | None = None,
    ) -> None:
        self._spans = spans
        self._images = images or {}
        self._page_size = page_size
        self._device = device
        self._histories: dict[PagedKV, list[tuple[Tensor, Tensor]]] = {}

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Cache, sinks: Tensor | None = None
    ) -> Tensor:
        shape = cache.shape
        assert isinstance(shape, PagedKV)
        if shape not in self._histories:
            self._histories[shape] = [self._history(i, shape) for i in range(len(self._spans))]
        parts = list(zip(self._split(q), self._histories[shape], strict=True))
        # All spans append first, because one may read a page that another fills in the same step.
        append(k, v, cache, torch.cat([slots[-span.length :] for (span, _), (slots, _) in parts]))
        outputs = [
            _attend(queries, *cached(cache, slots, like=q), visible, shape.scale, sinks)
            for (_, (queries,)), (slots, visible) in parts
        ]
        return torch.cat(outputs)

    def append_latent(self, latent: Tensor, rope: Tensor | None, cache: Cache) -> None:
        for span, (new,) in self._split(joined(latent, rope)):
            append_entries(span, new, cache, self._page_size)

    def choose_entries(self, q: Tensor, weights: Tensor, cache: Cache, count: int) -> Tensor:
        chosen = [
            choose_for_span(span, queries, own, cache, count, self._page_size)
            for span, (queries, own) in self._split(q, weights)
        ]
        return torch.cat(chosen)

    def attend_latent(
        self,
        q: Tensor,
        q_rope: Tensor | None,
        sources: Sequence[Entries],
        sinks: Tensor | None = None,
    ) -> Tensor:
        outputs = []
        rows = torch.arange(len(q), device=self._device)
        for span, (queries, own) in self._split(joined(q, q_rope), rows):
            parts = [Entries(cache, x if x is None else x[own]) for cache, x in sources]
            outputs.append(attend_to_entries(span, queries, parts, sinks, self._page_size))
        return torch.cat(outputs)

    def compress(
        self, values: Tensor, gates: Tensor, bias: Tensor, positions: Tensor, cache: Cache
    ) -> Tensor:
        slots = (torch.tensor(x, device=self._device) for x in slot_columns(self._spans))
        return compressor.compress(values, gates, bias, positions, cache.data, *slots)

    def convolve(self, x: Tensor, convolution: Convolution, cache: Cache) -> Tensor:
        weight = convolution.weight.permute(2, 1, 0)
        groups = len(weight) // weight.shape[1]
        outputs = []
        for span, (new,) in self._split(x.float()):
            inputs = torch.cat([_source(span, cache), new])
            cache.data[span.target] = inputs[span.length :]
            outputs.append(functional.conv1d(inputs.T, weight, convolution.bias, groups=groups).T)
        out = torch.cat(outputs)
        return (functional.silu(out) if convolution.silu else out).to(x.dtype)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, decay: Decay, cache: Cache
    ) -> Tensor:
        q, k = (_unit(x.float()).repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
        log_decay = -decay.rate * functional.softplus(a.float() + decay.bias)
        columns = (q * q.shape[-1] ** -0.5, k, v.float(), log_decay, b.float().sigmoid())
        return self._in_chunks(_delta_chunk, cache, *columns).to(v.dtype)

    def selective_scan(
        self, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, decay: Decay, skip: Tensor, cache: Cache
    ) -> Tensor:
        q, k = (y.float().repeat_interleave(x.shape[1] // y.shape[1], 1) for y in (c, b))
        step = functional.softplus(dt.float() + decay.bias)
        out = self._in_chunks(_decay_chunk, cache, q, k, x * step[..., None], -decay.rate * step)
        return (out + skip[:, None] * x[: len(out)]).to(x.dtype)

    def _in_chunks(
        self, advance: Callable[..., tuple[Tensor, Tensor]], cache: Cache, *columns: Tensor
    ) -> Tensor:
        """`advance` takes a state and a chunk of each column, and gives outputs and a new state."""
        outputs = []
        for span, parts in self._split(*columns):
            state = _source(span, cache)
            for first in range(0, span.length, _CHUNK):
                chunk = (x[first : first + _CHUNK].transpose(0, 1) for x in parts)
                out, state = advance(state, *chunk)
                outputs.append(out.transpose(0, 1))
            cache.data[span.target] = state
        return torch.cat(outputs)

    def _split(self, *columns: Tensor) -> Iterator[tuple[SequenceMetadata, list[Tensor]]]:
        first = 0
        for span in self._spans:
            yield span, [x[first : first + span.length] for x in columns]
            first += span.length

    def _history(self, index: int, shape: PagedKV) -> tuple[Tensor, Tensor]:
        """The slot of each position in reach, and which of them each new token sees."""
        span = self._spans[index]
        end = span.start + span.length
        position = torch.arange(span.first_visible(shape), end, device=self._device)
        pages = torch.tensor(span.table(shape), device=self._device)[position // self._page_size]
        age = position[-span.length :, None] - position
        slots = pages * self._page_size + position % self._page_size
        visible = age >= 0
        for image in self._images.get(index, ()) if shape.bidirectional else ():
            visible[image.start - span.start : image.stop - span.start] = position < image.stop
        return slots, visible & (age < (shape.window or end))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    dtype, mask = q.dtype, visible
    if sinks is not None:  # One more key and value of zeros, whose logit comes from the mask.
        q, k, v = q.float(), *(functional.pad(x.float(), (0, 0, 0, 0, 0, 1)) for x in (k, v))
        hidden = torch.where(visible, 0.0, -torch.inf).expand(len(sinks), -1, -1)
        mask = torch.cat([hidden, sinks[:, None, None].expand(-1, len(q), 1)], dim=-1)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    attended = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return attended[0].transpose(0, 1).flatten(1).to(dtype)


def slot_columns(spans: Sequence[SequenceMetadata]) -> list[list[int]]:
    """Where each span's tokens begin, each token's span, and the sources and targets."""
    return [
        list(accumulate((span.length for span in spans), initial=0)),
        [index for index, span in enumerate(spans) for _ in range(span.length)],
        [span.source for span in spans],
        [span.target for span in spans],
    ]


def _source(span: SequenceMetadata, cache: Cache) -> Tensor:
    return torch.zeros_like(cache.data[0]) if span.source == NOWHERE else cache.data[span.source]


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _delta_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Heads come first. Each token's update depends on those before it: a triangular system."""
    between, since_start = _decays(log_decay)
    updates = torch.linalg.solve_triangular(
        beta[..., None] * (k @ k.mT) * between,
        beta[..., None] * (v - since_start * (k @ state)),
        upper=False,
        unitriangular=True,
    )
    return _decay_chunk(state, q, k, updates, log_decay)


def _decay_chunk(
    state: Tensor, q: Tensor, k: Tensor, updates: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """Heads come first. For each token, the state decays and gains `outer(k, update)`."""
    between, since_start = _decays(log_decay)
    out = since_start * (q @ state) + ((q @ k.mT) * between) @ updates
    return out, since_start[:, -1:] * state + (k * between[:, -1, :, None]).mT @ updates


def _decays(log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """What each token still has of each token before it, and of the state before them all."""
    # Sums of what lies between two tokens. A difference of running sums would lose precision.
    between = log_decay[..., None].expand(-1, -1, log_decay.shape[1]).tril(-1).cumsum(1)
    return between.exp().tril(), log_decay.cumsum(1).exp()[..., None]


def attend_within(
    lengths: list[int], q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None
) -> Tensor:
    """The `EncoderAttention` of sequences with these lengths."""
    results = []
    for parts in zip(*(x.split_with_sizes(lengths) for x in (q, k, v)), strict=True):
        queries, keys, values = (part.transpose(0, 1)[None] for part in parts)
        mask = None
        if bias is not None:
            positions = torch.arange(len(parts[0]), device=q.device)
            mask = bias[:, bias.shape[1] // 2 + positions - positions[:, None]].to(q.dtype)
        attended = functional.scaled_dot_product_attention(queries, keys, values, mask)
        results.append(attended[0].transpose(0, 1).flatten(1))
    return torch.cat(results)
