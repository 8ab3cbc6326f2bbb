"""Mamba-2, a state space layer, which keeps a state of fixed size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from msgspec import Meta
from torch import Tensor

from tailrace.kernels.interface.backend import Convolution, Decay, ModelInputs
from tailrace.kernels.interface.state import Cache, HeadMatrices, Recurrent, State
from tailrace.worker.models.config.model import FULL, ModelConfig, NotNative, invalid
from tailrace.worker.models.config.parallel import head_share
from tailrace.worker.models.layers.builder import Builder, Projection
from tailrace.worker.models.layers.delta_net import LINEAR

# transformers 5 writes infinity as an object.
TimeStepLimit = tuple[float, float | dict[str, Any]] | None
Taps = Annotated[int, Meta(gt=1)]


@dataclass(frozen=True)
class MambaShape:
    """The sizes of a model's Mamba-2 layers."""

    heads: int
    head_dim: int
    groups: int  # Of heads, which share B and C.
    state_size: int
    taps: int
    conv_bias: bool
    bias: bool  # Of the projections.

    @property
    def widths(self) -> list[int]:
        """Of x, B and C, which go through the convolution side by side."""
        return [self.heads * self.head_dim, *[self.groups * self.state_size] * 2]

    @property
    def state(self) -> tuple[State, ...]:
        return (
            Recurrent.of_convolution(sum(self.widths), self.taps),
            HeadMatrices((self.heads, self.state_size, self.head_dim)),
        )

    def check(self, activation: str, limit: TimeStepLimit) -> None:
        if self.heads % self.groups:
            raise invalid(f"Mamba's groups ({self.groups}) must divide its heads ({self.heads})")
        if activation not in ModelConfig.activations:
            raise NotNative(f"Activation {activation!r} is not supported; use a model with silu")
        least, most = limit or (0, math.inf)
        if least > 0 or (isinstance(most, float) and most < torch.finfo(torch.float32).max):
            raise NotNative("time_step_limit is not supported; use a model that sets no limit")


def layer_kind(name: str) -> str:
    """Of a layer that a config names as transformers 4 did, or as it does now."""
    return {"mamba": LINEAR, "attention": FULL}.get(name, name)


class Mamba:
    """A Mamba-2 layer. Where groups are fewer than ranks, neighbours repeat one's B and C."""

    def __init__(self, builder: Builder, name: str, shape: MambaShape) -> None:
        config, ranks, heads, groups = builder.config, builder.ranks, shape.heads, shape.groups
        hidden, widths, bias = config.hidden_size, shape.widths, shape.bias
        inner, channels = widths[0], sum(widths)
        self._shape = replace(
            shape, heads=heads // ranks.size, groups=len(head_share(ranks, groups))
        )
        self._backend = builder.backend
        whole = Projection(f"{name}.in_proj", inner + channels + heads, hidden, bias=bias)
        gate, x, b, c, dt = whole.split(inner, *widths, heads, groups=1)
        own = head_share(ranks, heads, shape.head_dim)
        own_groups = head_share(ranks, groups, shape.state_size)
        runs = own, own_groups, own_groups
        self._project = builder.linear(gate.take(own), *map(Projection.take, (x, b, c), runs))
        # They are few rows, and an error in a decay compounds over every later token.
        self._time_steps = builder.linear(dt.share(ranks, heads), exact=True)

        def of_channels(tensor: str, *size: int) -> Tensor:
            stored = builder.constant(f"{name}.conv1d.{tensor}", channels, *size)
            each = zip(stored.split_with_sizes(widths), runs, strict=True)
            return torch.cat([part[run.start : run.stop] for part, run in each])

        self._convolution = Convolution(
            of_channels("weight", 1, shape.taps).permute(2, 1, 0).contiguous(),
            of_channels("bias") if shape.conv_bias else None,
            silu=True,
        )
        self._decay = Decay(
            rate=builder.of_heads(f"{name}.A_log", heads).exp(),
            bias=builder.of_heads(f"{name}.dt_bias", heads),
        )
        self._skip = builder.of_heads(f"{name}.D", heads)
        scale = builder.constant(f"{name}.norm.weight", inner)[own.start : own.stop]
        self._norm = _GroupNorm(builder, scale, groups)
        self._output = builder.linear(
            Projection(f"{name}.out_proj", hidden, inner, bias=bias, columns=own)
        )

    def __call__(self, x: Tensor, inputs: ModelInputs, caches: Sequence[Cache]) -> Tensor:
        shape, (recent, memory) = self._shape, caches
        widths, groups = shape.widths, (shape.groups, -1)
        gate, xbc = self._project(x).split_with_sizes([widths[0], sum(widths)], dim=1)
        dt = self._time_steps(x)
        x, b, c = inputs.plan.convolve(xbc, self._convolution, recent).split_with_sizes(widths, 1)
        x = torch.unflatten(x, 1, (shape.heads, -1))
        b, c = (torch.unflatten(part, 1, groups) for part in (b, c))
        y = inputs.plan.selective_scan(x, b, c, dt, self._decay, self._skip, memory)
        return self._output(self._norm(self._backend.gate(y.flatten(1), gate, "silu")))


class _GroupNorm:
    """An RMS norm of each of `groups` runs of columns. `weight` is of this rank's columns."""

    def __init__(self, builder: Builder, weight: Tensor, groups: int) -> None:
        self._backend, self._ranks, self._groups = builder.backend, builder.ranks, groups
        self._own = head_share(builder.ranks, groups)
        self._weight = weight.view(len(self._own), -1)
        self._eps = builder.config.rms_norm_eps

    def __call__(self, x: Tensor) -> Tensor:
        if self._groups < self._ranks.size:
            self._backend.collective(self._across_ranks, x)
            return x
        groups = torch.unflatten(x, 1, self._weight.shape)
        return self._backend.rms_norm(groups, self._weight, self._eps).flatten(1)

    def _across_ranks(self, x: Tensor) -> None:
        wide, own = x.float(), self._own.start
        means = wide.new_zeros(len(x), self._groups)
        means[:, own] = wide.square().mean(1) * (self._groups / self._ranks.size)
        self._ranks.sum(means)
        x.copy_(wide * torch.rsqrt(means[:, own, None] + self._eps) * self._weight)
