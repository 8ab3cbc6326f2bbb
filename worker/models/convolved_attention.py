"""ZAYA's compressed convolutional attention, whose inputs also draw on the last few tokens."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tailrace.kernels.interface import Convolution, Inputs
from tailrace.kernels.state import Cache, PagedKV, Recurrent, State
from tailrace.worker.models.builder import Builder
from tailrace.worker.models.projection import Projection
from tailrace.worker.models.rope import Rope

_EPS = 1e-16  # Only keeps a head of zeros finite.


def convolved_state(shape: PagedKV, taps: tuple[int, int]) -> tuple[State, ...]:
    """`taps` are those of the depthwise convolution, and of the grouped one after it."""
    return (
        Recurrent.of_convolution((shape.heads + shape.kv_heads) * shape.head_dim, sum(taps) - 1),
        Recurrent.of_convolution(shape.kv_heads * shape.head_dim, 2),
        shape,
    )


class ConvolvedAttention:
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
        hidden, device = builder.config.hidden_size, builder.backend.device
        source = f"{name}.qkv_proj"
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        halves = {f"{source}.v_proj_{half}": keys // 2 for half in ("current", "delayed")}
        self._backend = builder.backend
        self._shape = shape
        self._table = builder.rope_table(rope)
        self._qk = builder.linear(
            Projection(f"{source}.q_proj", queries, hidden, bias=bias),
            Projection(f"{source}.k_proj", keys, hidden, bias=bias),
        )
        self._convolution = _folded(builder, source, queries + keys, shape.head_dim, taps)
        self._means = _means(shape).to(device)
        self._ones = torch.ones(shape.head_dim, device=device)
        temperatures = builder.constant(f"{name}.qk_norm.temp", shape.kv_heads)
        self._gains = torch.cat([temperatures.new_ones(shape.heads), temperatures]).diag()
        self._v = builder.linear(*(Projection(half, size, hidden) for half, size in halves.items()))
        # The bias comes after the delay, because it is what the first token gets.
        biases = [builder.constant(f"{half}.bias", size) for half, size in halves.items() if bias]
        self._delay = Convolution(_delay(keys).to(device), torch.cat(biases) if bias else None)
        self._output = builder.linear(Projection(f"{name}.o_proj", hidden, queries, bias=bias))

    def __call__(self, x: Tensor, inputs: Inputs, caches: Sequence[Cache]) -> Tensor:
        backend, plan, shape = self._backend, inputs.plan, self._shape
        qk_cache, v_cache, pages = caches
        heads = -1, shape.heads + shape.kv_heads, shape.head_dim
        plain = self._qk(x)
        convolved = plan.convolve(plain, self._convolution, qk_cache).view(heads)
        qk = backend.add(convolved, backend.mix_heads(plain.view(heads), self._means))
        qk = backend.mix_heads(backend.rms_norm(qk, self._ones, _EPS), self._gains)
        q, k = qk.split_with_sizes([shape.heads, shape.kv_heads], dim=1)
        v = plan.convolve(self._v(x), self._delay, v_cache).view(-1, *k.shape[1:])
        backend.rope(q, k, inputs.positions, self._table)
        return self._output(plan.run(q, k, v, pages))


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


def _delay(channels: int) -> Tensor:
    """Passes the first half of the channels, and takes the rest from the token before."""
    late = torch.arange(channels) >= channels // 2
    return torch.stack([late, ~late]).float()[:, None]
