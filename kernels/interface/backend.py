"""What a model may ask of a back end.

Activations are tensors with one row per token of the step. A back end picks their dtype, and may
record a step's calls and replay them. So between calls a model takes views (`view`, `split`,
slices) and does no arithmetic of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from tailrace.kernels.interface.copies import Copier, Groups
from tailrace.kernels.interface.experts import (
    ExpertBank,
    ExpertShape,
    Router,
    Routing,
)
from tailrace.kernels.interface.lora import LoraBank, LoraShape
from tailrace.kernels.interface.packed import Matrix
from tailrace.kernels.interface.sampling import Draw, SamplerLimits, TokenSampler
from tailrace.kernels.interface.state import (
    Cache,
    Entries,
    LatentKV,
    PagedKV,
    SequenceMetadata,
    State,
)

AXES = 3
"""A token's place has a time, a row and a column. They differ only inside an image."""

Activation = Literal["silu", "sigmoid", "gelu", "gelu_tanh", "relu2"]
"""`gelu_tanh` approximates GELU, and `relu2` is the square of ReLU."""


@dataclass
class ForwardBatch:
    """The tokens of one step, on the host: an `Executor`'s argument."""

    tokens: list[int]  # The spans' new tokens, end to end. `-1 - i` is row `i` of `embeddings`.
    spans: list[SequenceMetadata]
    rows: list[int]  # Indices into `tokens` whose logits are wanted, ascending. May be empty.
    places: list[int] | None = None  # `AXES` for each token. Unset, each is the token's position.
    embeddings: Tensor | None = None  # `[rows, hidden]`, float32, on the device: from images.
    # Tokens that the host has not seen yet, for a back end that `runs_ahead`: for an index into
    # `tokens`, which holds 0 there, the index into `sampled`. `NO_TOKEN` counts as 0.
    pending: dict[int, int] = field(default_factory=dict)
    sampled: Tensor | None = None  # `PendingTokens.on_device`.

    def images(self) -> dict[int, list[range]]:
        """The positions of each run of embeddings, by the index of its span.

        Where attention is `bidirectional`, such a run reaches to the end of its image.
        """
        images: dict[int, list[range]] = {}
        first = 0
        for index, span in enumerate(() if self.embeddings is None else self.spans):
            end = span.start
            for embedded, run in groupby(self.tokens[first : first + span.length], (0).__gt__):
                start, end = end, end + len(list(run))
                if embedded:
                    images.setdefault(index, []).append(range(start, end))
            first += span.length
        return images


class Linear(Protocol):
    """A projection, whose weights are in a format of the back end's own."""

    def __call__(self, x: Tensor) -> Tensor: ...


class EmbeddingTable(Protocol):
    """A `[tokens, hidden]` table. One copy serves as embedding and as output head if tied."""

    @property
    def precision(self) -> torch.dtype:
        """The dtype that logits are computed in, which holds them exactly."""

    def embed(self, tokens: Tensor, embeddings: Tensor | None = None) -> Tensor:
        """Token `-1 - i` takes row `i` of `embeddings`."""

    def logits(self, x: Tensor) -> Tensor:
        """Returns float32."""


class Convolution(NamedTuple):
    """The float32 weights of a causal convolution over tokens, with zeros before the first."""

    weight: Tensor  # `[taps, inputs of a group, channels]`. The last tap takes the current token.
    bias: Tensor | None = None
    silu: bool = False


class Decay(NamedTuple):
    """In float32. For each token, a head keeps `exp(-rate * softplus(a + bias))` of its state."""

    rate: Tensor
    bias: Tensor


class HyperConnection(NamedTuple):
    """How a block reads and writes `n` residual streams, which each token decides for itself.

    A token's `(n + 2) * n` logits are `products / rms(streams) * scale + bias`, in rows of `n`. The
    block reads the streams by `sigmoid(row 0) + eps`, and writes to them by `2 * sigmoid(row 1)`.
    The other rows' `softmax + eps` mixes the streams, once Sinkhorn's `iterations` have divided its
    rows (but for the first time) and then its columns by `sum + eps`.
    """

    scale: Tensor  # Float32, as is `bias`.
    bias: Tensor
    norm_eps: float
    eps: float
    iterations: int


class AttentionMetadata(Protocol):
    """Where a step's sequences keep their state, prepared once for all layers."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Cache, sinks: Tensor | None = None
    ) -> Tensor:
        """Append `k` and `v` to the cache, then attend causally over each span's pages.

        Takes `[tokens, heads, head_dim]` views, and returns `[tokens, heads * head_dim]`. `sinks`
        is float32, one for each head, and is given if the cache's shape says so.
        """

    def append_latent(self, latent: Tensor, rope: Tensor | None, cache: Cache) -> None:
        """Writes the entries that the step's tokens complete, from those tokens' rows.

        Takes `[tokens, latent]` and `[tokens, rope]` views, or no second one if it would be empty.
        """

    def choose_entries(self, q: Tensor, weights: Tensor, cache: Cache, count: int) -> Tensor:
        """An indexer's `Entries.chosen`: the `count` best of the entries that each token sees.

        Takes `[tokens, heads, width]` and `[tokens, heads]` views, and a cache of `LatentKV` with
        no window. An entry scores the sum over heads of `weight * relu(q @ entry)`, in float32. NaN
        counts as infinity, and of equals the first wins. A row ascends, and `NO_ENTRY` fills it up.
        """

    def attend_latent(
        self,
        q: Tensor,
        q_rope: Tensor | None,
        sources: Sequence[Entries],
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attends to what was appended to one cache, or to two under one softmax.

        Takes `[tokens, heads, latent]` and `[tokens, heads, rope]` views, and returns a tensor of
        the first's shape. Two caches differ only in their windows and strides. `sinks` are as in
        `attend`. A token that sees nothing gives zeros.
        """

    def compress(
        self, values: Tensor, gates: Tensor, bias: Tensor, positions: Tensor, cache: Cache
    ) -> Tensor:
        """Pools each run of `stride` tokens into the row of its last. The other rows are zeros.

        Takes `[tokens, series, width]` views and a float32 `[stride, series, width]`, and returns
        `[tokens, width]`. A token's last series goes to its own run, and the one before that to the
        next run. Each column is the mean of its values, weighed by the softmax of `gate + bias`.
        """

    def convolve(self, x: Tensor, convolution: Convolution, cache: Cache) -> Tensor:
        """Takes and returns `[tokens, channels]`."""

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, decay: Decay, cache: Cache
    ) -> Tensor:
        """Gated DeltaNet. Returns a tensor of `v`'s shape, `[tokens, value_heads, value_dim]`.

        `q` and `k` are `[tokens, key_heads, key_dim]`, each head serving neighbouring value heads,
        and are first divided by `sqrt(sum of squares + 1e-6)`. `a` and `b` are `[tokens,
        value_heads]`. For each token, the state `S` decays, gains `sigmoid(b) * outer(k, v - k S)`,
        and gives `q S / sqrt(key_dim)`.
        """

    def selective_scan(
        self, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, decay: Decay, skip: Tensor, cache: Cache
    ) -> Tensor:
        """Mamba-2. Returns a tensor of `x`'s shape, `[tokens, heads, head_dim]`.

        `b` and `c` are `[tokens, groups, state_size]`, each group serving neighbouring heads. `dt`
        is `[tokens, heads]`, and `skip` is float32, one for each head. For each token, the state
        `S` decays by `dt`, gains `softplus(dt + bias) * outer(b, x)`, and gives `c S + skip * x`.
        """


@dataclass(frozen=True)
class ModelInputs:
    """A `ForwardBatch` on the device. The tensors of indices are int64."""

    tokens: Tensor
    positions: Tensor
    rows: Tensor
    plan: AttentionMetadata
    places: Tensor  # `[tokens, AXES]`.
    embeddings: Tensor | None = None
    adapters: Tensor | None = None  # Each token's `SequenceMetadata.adapter`.


class HeadNorms(NamedTuple):
    """The RMS norms of each head of the queries and of the keys. Weights are `[head_dim]`."""

    q: Tensor
    k: Tensor
    eps: float


class AttentionWeights(NamedTuple):
    """What a layer's attention needs beside its projections. See `Backend.rope` and `attend`."""

    table: Tensor | None  # Without one, there is no RoPE.
    axes: Tensor | None = None
    norms: HeadNorms | None = None
    sinks: Tensor | None = None


class SelfAttention(Protocol):
    """Head norms, RoPE and `AttentionMetadata.attend`, in that order.

    Without norms, it may overwrite `q` and `k`.
    """

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, inputs: ModelInputs, cache: Cache
    ) -> Tensor: ...


class LatentHeads(Protocol):
    """`attend_latent` for heads whose keys and values are products of the latents.

    Takes `[tokens, heads, key]` and `[tokens, heads, rope]` views, and returns `[tokens, heads *
    value]`.
    """

    def __call__(
        self, q: Tensor, q_rope: Tensor, plan: AttentionMetadata, entries: Entries
    ) -> Tensor: ...


class EncoderAttention(Protocol):
    """Attention in which a token sees its whole sequence, scaled by `head_dim ** -0.5`.

    Takes `[tokens, heads, head_dim]` views, and returns `[tokens, heads * head_dim]`. `bias` is
    float32, `[heads, 2 * reach - 1]`, where no sequence is longer than `reach`. The logit of query
    `i` and key `j` gains its column `reach - 1 + j - i`.
    """

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor: ...


Forward = Callable[[ModelInputs, Sequence[Cache]], Tensor]
"""A model: returns float32 logits, one row for each of `ModelInputs.rows`."""

Executor = Callable[[ForwardBatch], Tensor]
"""Runs one step. The caller may overwrite the logits, which last until the next step."""

Agree = Callable[[bool], bool]
"""Every rank calls it, and learns whether all of them passed `True`."""


class Backend(Protocol):
    """The kernels of one kind of device: every operation that a model is written in.

    Weights are given on the device, in `dtype` or packed. The caller keeps no copy of them.
    """

    name: str
    device: torch.device
    dtype: torch.dtype
    page_size: int
    page_dtype: torch.dtype  # Of cached keys and values: `dtype`, int8 or float8_e4m3fn.
    unpacks: bool  # Whether it unpacks a packed matrix at every step, to multiply by it.
    runs_ahead: bool  # Whether a step's work goes on after its calls have returned.

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        """`x @ weight.T + bias`."""

    def float32_linear(self, weight: Tensor) -> Linear:
        """`x @ weight.T`, with weights, sums and result in float32: for a router's logits."""

    def gated_linear(self, gate: Matrix, up: Matrix) -> Linear:
        """`silu(x @ gate.T) * (x @ up.T)`. Both are packed alike, or neither is."""

    def head_linear(self, weight: Tensor) -> Linear:
        """`x[:, h] @ weight[h].T` for each head of a `[tokens, heads, inputs]` view."""

    def vocabulary(self, weight: Matrix) -> EmbeddingTable: ...

    def lora_bank(self, shape: LoraShape) -> LoraBank:
        """Its slots start empty."""

    def attention(self, shape: PagedKV, weights: AttentionWeights) -> SelfAttention:
        """For caches of that shape."""

    def latent_attention(self, shape: LatentKV, keys: Tensor, values: Tensor) -> LatentHeads:
        """The matrices are `[heads, key, latent]` and `[heads, value, latent]`."""

    def encoder_attention(self, lengths: Sequence[int]) -> EncoderAttention:
        """For one step, whose sequences lie end to end. None is empty. It cannot be replayed."""

    def add_layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        """Of `x + residual`, in `x`'s dtype. The weights are float32, and `residual` may be."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Normalise the last axis of `[tokens, width]` or of a `[tokens, heads, head_dim]` view.

        `weight` may have a row for each head. `x` and `weight` may be float32. The result has the
        dtype of other activations.
        """

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `x` to `residual` in place, and return the normalised sum. May overwrite `x`."""

    def rope(
        self, q: Tensor, k: Tensor, positions: Tensor, table: Tensor, axes: Tensor | None = None
    ) -> None:
        """Rotate `[tokens, heads, head_dim]` views in place.

        A row of `table` is float32 cosines, then as many sines, for one position. With `half` of
        each, element `i < half` of a head turns with element `i + half`; the rest stay. With
        `axes` (int64), `positions` are places, and element `i` follows their axis `axes[i]`.
        """

    def rope_pairs(
        self, x: Tensor, positions: Tensor, table: Tensor, lag: int = 0, inverse: bool = False
    ) -> None:
        """As `rope`, but each head's last elements turn, and each with its neighbour.

        The angles are those of `max(position - lag, 0)`.
        """

    def collapse_streams(
        self, streams: Tensor, products: Tensor, connection: HyperConnection
    ) -> tuple[Tensor, Tensor]:
        """What a block reads of `[tokens, n, width]`, and a float32 `[tokens, n + 1, n]` mixing."""

    def expand_streams(self, x: Tensor, streams: Tensor, mixing: Tensor) -> Tensor:
        """The streams after a block that gave `x`: `mixing[t].T @ [x[t], *streams[t]]`."""

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor: ...

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """Of two tensors of one shape, in the wider of their dtypes."""

    def add_embeddings(self, x: Tensor, inputs: ModelInputs, offset: int) -> None:
        """In place, token `-1 - i` gains row `i + offset` of the step's `embeddings`."""

    def affine(self, x: Tensor, scale: Tensor, shift: Tensor | None = None) -> Tensor:
        """`x * scale + shift`, in float32. The constants are float32, and shaped as a row."""

    def scale(self, x: Tensor, factor: float | Tensor) -> Tensor:
        """`x * factor`, in the dtype of `x`. A tensor is a float32 constant with no axes."""

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """`cap * tanh(x / cap)`. May overwrite `x`."""

    def activate(self, x: Tensor, activation: Activation) -> Tensor: ...

    def gate(self, x: Tensor, by: Tensor, activation: Activation) -> Tensor:
        """`x * activation(by)`. The last axis of `by` may have size one."""

    def mix_heads(self, x: Tensor, matrix: Tensor) -> Tensor:
        """`matrix @ x[t]` for `[tokens, heads, width]`. The matrix is float32, and square."""

    def route(self, logits: Tensor, router: Router) -> Routing: ...

    def route_by_token(
        self, logits: Tensor, tokens: Tensor, table: Tensor, router: Router
    ) -> Routing:
        """As `route`, but the picks are `table[tokens]`, which is int32, in their order there."""

    def expert_bytes(self, shape: ExpertShape) -> int:
        """The size of one slot of a bank."""

    def expert_bank(self, shape: ExpertShape, slots: int) -> ExpertBank:
        """On a CPU a slot takes no memory until it is loaded."""

    def mix_experts(self, outputs: Tensor, routing: Routing) -> Tensor:
        """The weighted sum over `k`, in order, of `outputs[t, k]`, but for those of `NO_EXPERT`."""

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        """`x[rows]`."""

    def select_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        """`x[:, columns]`. The indices are int64, and the same at every step."""

    def join_columns(self, parts: Sequence[Tensor]) -> Tensor:
        """`[tokens, width]` tensors of one dtype, side by side."""

    def blank(self, like: Tensor, width: int | None = None) -> Tensor:
        """Room for a collective's result: a tensor as `like`, or with `width` columns."""

    def collective(self, function: Callable[..., None], *operands: Tensor) -> None:
        """Calls `function(*operands)` at this point of every step, for ranks to exchange results.

        The operands are whole activations, not views. The function may change them in place with
        torch, but keeps none, and on a GPU does nothing that a graph cannot capture.
        """

    def page_bytes(self, shape: State) -> int:
        """The size of one page, or one slot, of one layer."""

    def allocate(self, shape: State, pages: int) -> Cache:
        """Reserve pages or slots `0..pages`. On a CPU one takes no memory until it is written."""

    def layout(self, shape: State) -> str:
        """Names the order of a block's bytes, for its shape and dtype. Ask after the first step.

        A block holds all that its tokens need, so any process with that layout can use it.
        """

    def copier(self, groups: Groups) -> Copier: ...

    def plan(
        self, spans: Sequence[SequenceMetadata], caches: Sequence[Cache]
    ) -> AttentionMetadata: ...

    def inputs(self, step: ForwardBatch, caches: Sequence[Cache]) -> ModelInputs:
        """For a model that must look at values between calls, and so cannot have an executor."""

    def executor(
        self, forward: Forward, caches: Sequence[Cache], max_spans: int, agree: Agree | None = None
    ) -> Executor:
        """Bind a model to its caches, for steps of up to `max_spans` sequences.

        A model that is split over ranks gives `agree`, since all must run a step in the same way.
        """

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        """One token, or `NO_TOKEN`, for each row. Leaves `logits` as they are."""

    def sampler(self, limits: SamplerLimits) -> TokenSampler: ...
