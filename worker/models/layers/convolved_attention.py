"""ZAYA's compressed convolutional attention, whose inputs also draw on the last few tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import AttentionWeights, Convolution, Linear, ModelInputs
from tailrace.kernels.interface.state import Cache, PagedKV, Recurrent, State
from tailrace.worker.models.config.parallel import head_share
from tailrace.worker.models.config.rope import Rope
from tailrace.worker.models.layers.builder import Builder, Projection

_EPS = 1e-16  # Only keeps a head of zeros finite.


def convolved_state(shape: PagedKV, taps: tuple[int, int]) -> tuple[State, ...]:
    """`taps` are those of the depthwise convolution, and of the grouped one after it."""
    return (
        Recurrent.of_convolution((shape.heads + shape.kv_heads) * shape.head_dim, sum(taps) - 1),
        Recurrent.of_convolution(shape.kv_heads * shape.head_dim, 2),
        shape,
    )


class ConvolvedAttention:
    """A `Mixer` that convolves queries and keys, and delays half of the values by a token."""

    def __init__(
        self,
        builder: Builder,
        name: str,
        shape: PagedKV,
        rope: Rope,
        *,
        taps: tuple[int, int],
        bias: bool,
    ) -> None:
        hidden, device, ranks = builder.config.hidden_size, builder.backend.device, builder.ranks
        source, width = f"{name}.qkv_proj", shape.head_dim
        queries, keys = shape.heads * width, shape.kv_heads * width
        own_q, own_k = (head_share(ranks, heads) for heads in (shape.heads, shape.kv_heads))
        self._backend = builder.backend
        self._heads, self._head_dim = [len(own_q), len(own_k)], width
        self._attend = builder.attention(shape, AttentionWeights(builder.rope_table(rope, shape)))
        # A key takes in the mean of all its queries, of which another rank may attend with some.
        group = shape.heads // shape.kv_heads
        lent = [x for x in range(own_k.start * group, own_k.stop * group) if x not in own_q]
        own = [*own_q, *(shape.heads + head for head in own_k)]
        q = Projection(f"{source}.q_proj", queries, hidden, bias=bias)
        self._qk = builder.linear(
            q.share(ranks, shape.heads),
            Projection(f"{source}.k_proj", keys, hidden, bias=bias).share(ranks, shape.kv_heads),
            *(q.take(range(head * width, (head + 1) * width)) for head in lent),
        )
        self._convolution = _of_heads(_folded(builder, source, queries + keys, width, taps), own)
        self._means = _means(shape)[own + lent][:, own + lent].to(device)
        self._ones = torch.ones(width, device=device)
        temperatures = builder.of_heads(f"{name}.qk_norm.temp", shape.kv_heads)
        self._gains = torch.cat([temperatures.new_ones(len(own_q)), temperatures]).diag()
        channels = head_share(ranks, shape.kv_heads, width)
        self._v, self._delay = _values(builder, source, keys, channels, bias)
        columns = head_share(ranks, shape.heads, width)
        self._output = builder.linear(
            Projection(f"{name}.o_proj", hidden, queries, bias=bias, columns=columns)
        )

    def __call__(self, x: Tensor, inputs: ModelInputs, caches: Sequence[Cache]) -> Tensor:
        backend, plan, own = self._backend, inputs.plan, sum(self._heads)
        qk_cache, v_cache, pages = caches
        plain = self._qk(x).view(-1, len(self._means), self._head_dim)
        convolved = plan.convolve(plain[:, :own].flatten(1), self._convolution, qk_cache)
        means = backend.mix_heads(plain, self._means)[:, :own]
        qk = backend.add(convolved.view(-1, own, self._head_dim), means)
        qk = backend.mix_heads(backend.rms_norm(qk, self._ones, _EPS), self._gains)
        q, k = qk.split_with_sizes(self._heads, dim=1)
        v = plan.convolve(self._v(x), self._delay, v_cache).view(-1, *k.shape[1:])
        return self._output(self._attend(q, k, v, inputs, pages))


def _values(
    builder: Builder, name: str, channels: int, own: range, bias: bool
) -> tuple[Linear, Convolution]:
    """Of the channels `own`. The first half of all are this token's, the rest the one's before."""
    half, hidden = channels // 2, builder.config.hidden_size
    names = f"{name}.v_proj_current", f"{name}.v_proj_delayed"
    runs = range(own.start, min(own.stop, half)), range(max(own.start - half, 0), own.stop - half)
    builder.skip(*(f"{x}.weight" for x in names))  # A rank may have nothing of one.
    halves = [Projection(x, half, hidden, bias=bias) for x in names]
    parts = (x.take(run) for x, run in zip(halves, runs, strict=True) if run)
    project = builder.linear(*parts, biased=False)
    late = torch.arange(own.start, own.stop, device=builder.backend.device) >= half
    delay = torch.stack([late, ~late]).float()[:, None]
    if (biases := builder.bias(*halves)) is None:
        return project, Convolution(delay)
    # The bias comes after the delay, because it is what the first token gets.
    return project, Convolution(delay, biases[own.start : own.stop].float().clone())


def _of_heads(convolution: Convolution, heads: list[int]) -> Convolution:
    weight, bias, _ = convolution
    assert bias is not None
    channels = torch.arange(len(bias)).view(-1, weight.shape[1])[heads].flatten()
    return Convolution(weight[..., channels].contiguous(), bias[channels])


def _folded(
    builder: Builder, name: str, channels: int, width: int, taps: tuple[int, int]
) -> Convolution:
    """Two convolutions with nothing between them are one. Each head is a group."""
    first = builder.constant(f"{name}.conv_qk_depthwise.weight", channels, 1, taps[0])
    first_bias = builder.constant(f"{name}.conv_qk_depthwise.bias", channels)
    second = builder.constant(f"{name}.conv_qk_grouped.weight", channels, width, taps[1])
    second_bias = builder.constant(f"{name}.conv_qk_grouped.bias", channels)
    second = second.view(-1, width, width, taps[1])  # Head, output, input, tap.
    weight = second.new_zeros(*second.shape[:3], sum(taps) - 1)
    for tap in range(taps[0]):
        weight[..., tap : tap + taps[1]] += second * first[:, 0, tap].view(-1, 1, width, 1)
    bias = second_bias + (second * first_bias.view(-1, 1, width, 1)).sum((2, 3)).flatten()
    return Convolution(weight.flatten(0, 1).permute(2, 1, 0).contiguous(), bias)


def _means(shape: PagedKV) -> Tensor:
    """Averages each query with its key, and each key with the mean of its queries."""
    group = shape.heads // shape.kv_heads
    key_of_query = torch.eye(shape.kv_heads).repeat_interleave(group, dim=0)
    matrix = torch.eye(shape.heads + shape.kv_heads)
    matrix[: shape.heads, shape.heads :] = key_of_query
    matrix[shape.heads :, : shape.heads] = key_of_query.T / group
    return matrix / 2
