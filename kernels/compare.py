"""Compares any back end with the reference, so that users can verify kernels on their hardware.

Each case is a small use of one kind of kernel, and yields the same results on every back end.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface.backend import (
    AttentionWeights,
    Backend,
    Convolution,
    Decay,
    ForwardBatch,
    ModelInputs,
)
from tailrace.kernels.interface.blocks import BLOCK_TYPES, from_blocks
from tailrace.kernels.interface.experts import Expert, ExpertShape, Router
from tailrace.kernels.interface.lora import NO_ADAPTER, LoraShape, LowRank
from tailrace.kernels.interface.packed import PACKINGS, Packed, quantize_matrix
from tailrace.kernels.interface.sampling import SamplerLimits
from tailrace.kernels.interface.state import (
    NOWHERE,
    Cache,
    Entries,
    HeadMatrices,
    LatentKV,
    PagedKV,
    Recurrent,
    SequenceMetadata,
    State,
)
from tailrace.kernels.reference.backend import ReferenceBackend
from tailrace.kernels.reference.sampling import HostSampler
from tailrace.kernels.reference.trial import trial

_HEAD = 64
_WIDTH = 128
_GGUF_WIDTH = 512  # Two of the largest blocks.
_EPS = 1e-6
_FULL = PagedKV(heads=4, kv_heads=2, head_dim=_HEAD, scale=0.125)
_WINDOWED = PagedKV(heads=4, kv_heads=2, head_dim=_HEAD, scale=0.125, window=5, sinks=True)
_HEADS = [4, 2, 2]  # Of queries, keys and values.
_DELTA_HEAD = 128  # The one size that FlashInfer's kernels take.
TOLERANCE = 0.03
"""A few roundings of bfloat16, or one of activations or cached keys to 8 bits."""


class RandomOperands:
    """Random values, which are the same for every back end because `rounding` holds them."""

    def __init__(self, backend: Backend, rounding: torch.dtype) -> None:
        self.backend = backend
        self._rounding = rounding
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *size: int, scale: float = 1.0) -> Tensor:
        """In float32, on the CPU."""
        return (scale * torch.randn(size, generator=self._generator)).to(self._rounding).float()

    def constant(self, *size: int, scale: float = 1.0) -> Tensor:
        return self.random(*size, scale=scale).to(self.backend.device)

    def weight(self, *size: int) -> Tensor:
        scale = size[-1] ** -0.5 if len(size) > 1 else 1.0
        return self.constant(*size, scale=scale).to(self.backend.dtype)

    def blocks(self, kind: str, outputs: int, inputs: int) -> Packed:
        """In one of GGUF's types. Every bit is random, but for the size of the scales."""
        packing, fields, _ = BLOCK_TYPES[kind]
        size = outputs, inputs // packing.group * sum(fields)
        matrix = from_blocks(kind, torch.randint(256, size, generator=self._generator).byte())
        for factors in (matrix.scales, matrix.minimums):
            if factors is not None:
                factors.copy_((self.random(*factors.shape).round() - 10).exp2())
        return matrix.to(self.backend.device)

    def activations(self, tokens: int, width: int) -> Tensor:
        """Looked up as embeddings, which gives them the dtype that the back end picks."""
        return self._embedded(self.constant(tokens, width))

    def coarse(self, tokens: int, width: int) -> Tensor:
        """`activations` that FP8 holds exactly, with a power of two as each row's scale."""
        values = self.random(tokens, width).clamp(-3.5, 3.5).to(torch.float8_e4m3fn).float()
        values[:, 0] = 3.5
        return self._embedded(values.to(self.backend.device))

    def cache(self, shape: State) -> Cache:
        cache = self.backend.allocate(shape, 3)
        if cache.data.is_floating_point():
            cache.data.fill_(torch.nan)  # What was never written must not be read.
        return cache

    def steps(self) -> list[list[SequenceMetadata]]:
        """Two prompts, of which one crosses a page, and then a token for each."""
        long, pages = self.backend.page_size + 2, [2, 0]
        return [
            [
                SequenceMetadata(0, long, pages, pages, NOWHERE, 0),
                SequenceMetadata(0, 3, [1], [1], NOWHERE, 1),
            ],
            [SequenceMetadata(3, 1, [1], [1], 1, 2), SequenceMetadata(long, 1, pages, pages, 0, 0)],
        ]

    def rope_table(self, width: int) -> Tensor:
        angles = self.constant(2 * self.backend.page_size, width // 2, scale=2.0)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def _embedded(self, rows: Tensor) -> Tensor:
        table = self.backend.vocabulary(rows.to(self.backend.dtype))
        return table.embed(torch.arange(len(rows), device=self.backend.device))


def _tokens(spans: Sequence[SequenceMetadata]) -> int:
    return sum(span.length for span in spans)


def _split_heads(x: Tensor, heads: list[int]) -> Sequence[Tensor]:
    return x.view(len(x), sum(heads), -1).split_with_sizes(heads, dim=1)


def _products(given: RandomOperands) -> Iterator[Tensor]:
    backend, x = given.backend, given.activations(5, _WIDTH)
    yield backend.linear(given.weight(48, _WIDTH), given.weight(48))(x)
    yield backend.gated_linear(given.weight(64, _WIDTH), given.weight(64, _WIDTH))(x)
    yield backend.vocabulary(given.weight(40, _WIDTH)).logits(x)


def _packed_products(given: RandomOperands) -> Iterator[Tensor]:
    backend = given.backend
    for scheme in PACKINGS:
        gate, up = (
            quantize_matrix(given.random(32, _WIDTH, scale=0.125), scheme).to(backend.device)
            for _ in range(2)
        )
        yield backend.gated_linear(gate, up)(given.coarse(1, _WIDTH))
        yield backend.linear(up)(given.coarse(19, _WIDTH))


def _gguf_products(given: RandomOperands) -> Iterator[Tensor]:
    """A GPU compiles kernels for each type, so these stand for the rest."""
    for kind in ("Q8_0", "Q4_K", "Q6_K", "MXFP4"):
        product = given.backend.linear(given.blocks(kind, 32, _GGUF_WIDTH))
        for tokens in (1, 19):
            yield product(given.activations(tokens, _GGUF_WIDTH))


def _norms(given: RandomOperands) -> Iterator[Tensor]:
    backend, (x, residual) = given.backend, (given.activations(3, _WIDTH) for _ in range(2))
    yield backend.rms_norm(x, given.weight(_WIDTH), _EPS)
    yield backend.rms_norm(x.view(3, -1, _HEAD), given.constant(_HEAD), _EPS)
    yield backend.add_rms_norm(x, residual, given.weight(_WIDTH), _EPS)
    yield residual


def _rope(given: RandomOperands) -> Iterator[Tensor]:
    positions = torch.tensor([7, 0, 20], device=given.backend.device)
    for turning in (_HEAD, _HEAD // 4):
        q, k = _split_heads(given.activations(3, 3 * _HEAD), [2, 1])
        given.backend.rope(q, k, positions, given.rope_table(turning))
        yield from (q, k)


def _attention(given: RandomOperands) -> Iterator[Tensor]:
    for shape in (_FULL, _WINDOWED):
        cache, sinks = given.cache(shape), given.constant(shape.heads) if shape.sinks else None
        for spans in given.steps():
            q, k, v = _split_heads(given.activations(_tokens(spans), sum(_HEADS) * _HEAD), _HEADS)
            yield given.backend.plan(spans, [cache]).attend(q, k, v, cache, sinks)


def _latent_attention(given: RandomOperands) -> Iterator[Tensor]:
    backend, heads, key, rope = given.backend, 2, 32, 16
    shape = LatentKV(heads, _HEAD, rope, scale=0.125)
    cache = given.cache(shape)
    attend = backend.latent_attention(shape, *(given.weight(heads, key, _HEAD) for _ in range(2)))
    for spans in given.steps():
        plan, tokens = backend.plan(spans, [cache]), _tokens(spans)
        latent, k_rope = given.activations(tokens, shape.width).tensor_split([_HEAD], dim=1)
        plan.append_latent(latent, k_rope, cache)
        queries = given.activations(tokens, heads * (key + rope)).view(tokens, heads, -1)
        q, q_rope = queries.tensor_split([key], dim=2)
        yield attend(q, q_rope, plan, Entries(cache))


def _experts(given: RandomOperands) -> Iterator[Tensor]:
    backend, count, inner = given.backend, 4, 32
    bank = backend.expert_bank(ExpertShape(_HEAD, inner), count)
    for slot in range(count):
        gate, up = given.weight(inner, _HEAD), given.weight(inner, _HEAD)
        bank.load(slot, Expert(gate, up, given.weight(_HEAD, inner)))
    routing = backend.route(given.activations(3, count), Router(count, top_k=2, normalize=True))
    yield from routing
    yield backend.mix_experts(bank(given.activations(3, _HEAD), routing.experts), routing)


def _adapters(given: RandomOperands) -> Iterator[Tensor]:
    backend, inputs, widths = given.backend, _WIDTH + 6, (_HEAD, 22)
    slots = torch.tensor([1, NO_ADAPTER, 0, 1, 1, 0, 1, 1], device=backend.device)
    bank = backend.lora_bank(LoraShape(inputs, widths, rank=16, slots=2))
    for slot, ranks in [(0, (16, 16)), (0, (5, 0)), (1, (16, 8))]:
        parts = zip(ranks, widths, strict=True)
        bank.load(
            slot,
            [LowRank(given.weight(r, inputs), given.weight(r, n)) if r else None for r, n in parts],
        )
    whole = backend.lora_bank(LoraShape(inputs, (sum(widths),), rank=None, slots=1))
    whole.load(0, [LowRank(given.weight(sum(widths), inputs))])
    for each, rows in [(bank, None), (whole, torch.tensor([5, 0, 1], device=backend.device))]:
        count = len(slots if rows is None else rows)
        out = given.activations(count, sum(widths))
        each(out, given.activations(count, inputs), slots, rows)
        yield out


def _delta_net(given: RandomOperands) -> Iterator[Tensor]:
    taps, heads = 4, 2
    window = given.cache(Recurrent.of_convolution(_HEAD, taps))
    state = given.cache(Recurrent.of_delta_rule(heads, _DELTA_HEAD, _DELTA_HEAD))
    convolution = Convolution(given.constant(taps, 1, _HEAD), silu=True)
    decay = Decay(given.constant(heads).exp() / 16, given.constant(heads))
    for spans in given.steps():
        plan, tokens = given.backend.plan(spans, [window, state]), _tokens(spans)
        yield plan.convolve(given.activations(tokens, _HEAD), convolution, window)
        q, k, v = _split_heads(given.activations(tokens, (2 + heads) * _DELTA_HEAD), [1, 1, heads])
        a, b = given.activations(tokens, 2 * heads).chunk(2, dim=1)
        yield plan.delta_rule(q, k, v, a, b, decay, state)


def _mamba(given: RandomOperands) -> Iterator[Tensor]:
    heads = 2
    state = given.cache(HeadMatrices((heads, _HEAD, _HEAD)))
    decay = Decay(given.constant(heads).exp() / 16, given.constant(heads))
    for spans in given.steps():
        plan, tokens = given.backend.plan(spans, [state]), _tokens(spans)
        x, b, c = _split_heads(given.activations(tokens, (heads + 2) * _HEAD), [heads, 1, 1])
        dt = given.activations(tokens, heads)
        y = plan.selective_scan(x, b, c, dt, decay, given.constant(heads), state)
        yield given.backend.rms_norm(y, given.constant(heads, _HEAD), _EPS)


def _sampling(given: RandomOperands) -> Iterator[Tensor]:
    backend, limits = given.backend, SamplerLimits(vocabulary=300, sequences=1, draws=6)
    # A GPU's sampler has kernels of its own, and `sample` is what it falls back on.
    for sampler in (backend.sampler(limits), HostSampler(backend.sample)):
        tokens, logprobs = trial(sampler, limits, backend.device)
        # So that a neighbour is as wrong as any other.
        yield functional.one_hot(tokens + 1, limits.vocabulary + 2)
        yield logprobs


def _replay(given: RandomOperands) -> Iterator[Tensor]:
    """A one-layer model through an executor, which on a GPU decodes by a CUDA graph."""
    backend, size = given.backend, 40
    vocabulary = backend.vocabulary(given.weight(size, _WIDTH))
    norm, table = given.weight(_WIDTH), given.rope_table(_HEAD)
    qkv = backend.linear(given.weight(sum(_HEADS) * _HEAD, _WIDTH))
    attend = backend.attention(_FULL, AttentionWeights(table))
    out = backend.linear(given.weight(_WIDTH, _FULL.heads * _HEAD))

    def forward(inputs: ModelInputs, caches: Sequence[Cache]) -> Tensor:
        x = backend.rms_norm(vocabulary.embed(inputs.tokens), norm, _EPS)
        q, k, v = _split_heads(qkv(x), _HEADS)
        x = out(attend(q, k, v, inputs, caches[0]))
        return vocabulary.logits(backend.select(x, inputs.rows))

    execute = backend.executor(forward, [given.cache(_FULL)], max_spans=2)
    for number, spans in enumerate(given.steps()):
        count = _tokens(spans)
        tokens = [(7 * index + number) % size for index in range(count)]
        yield execute(ForwardBatch(tokens, spans, [count - 2, count - 1]))


CASES: dict[str, Callable[[RandomOperands], Iterator[Tensor]]] = {
    "products": _products,
    "packed products": _packed_products,
    "GGUF products": _gguf_products,
    "norms": _norms,
    "RoPE": _rope,
    "latent attention": _latent_attention,
    "attention": _attention,
    "experts": _experts,
    "adapters": _adapters,
    "DeltaNet": _delta_net,
    "Mamba-2": _mamba,
    "sampling": _sampling,
    "replay": _replay,
}


def difference(backend: Backend, case: str) -> float:
    """The case's worst error, as a share of the largest value of its result. NaN is infinite."""
    reference = ReferenceBackend(torch.device("cpu"), torch.float32)
    actual, expected = (
        # Copied at once, since a result lasts only until the next call.
        [
            x.to("cpu", torch.float32, copy=True)
            for x in CASES[case](RandomOperands(each, backend.dtype))
        ]
        for each in (backend, reference)
    )
    return max(_error(*pair) for pair in zip(actual, expected, strict=True))


def _error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape or not actual.isfinite().all():
        return torch.inf
    return float((actual - expected).abs().max() / expected.abs().max())
