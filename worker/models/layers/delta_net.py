"""Gated DeltaNet, which keeps a state of fixed size where attention keeps every past token."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

import torch
from msgspec import Meta
from torch import Tensor

from tailrace.kernels.interface.backend import Convolution, Decay, ModelInputs
from tailrace.kernels.interface.state import Cache, Recurrent, State
from tailrace.worker.models.config.model import FULL, ModelConfig, invalid
from tailrace.worker.models.config.parallel import config_share, head_share
from tailrace.worker.models.layers.builder import Builder, Projection, RMSNorm
from tailrace.worker.utils.files import Count

LINEAR = "linear_attention"


class DeltaNetConfig(ModelConfig, frozen=True, kw_only=True):
    """The config of a model in which some layers are DeltaNet, and the rest attention."""

    known_layer_types: ClassVar[tuple[str, ...]] = (FULL, LINEAR)
    split_fields: ClassVar[tuple[str, ...]] = (
        *ModelConfig.split_fields,
        "linear_num_key_heads",
        "linear_num_value_heads",
    )

    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Annotated[int, Meta(gt=1)] = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32

    @property
    def key_width(self) -> int:
        return self.linear_num_key_heads * self.linear_key_head_dim

    @property
    def value_width(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def channels(self) -> int:
        """Queries, keys and values, which go through the convolution side by side."""
        return 2 * self.key_width + self.value_width

    def default_layer_type(self, index: int) -> str:
        return LINEAR if (index + 1) % self.full_attention_interval else FULL

    def layer_state(self, index: int) -> tuple[State, ...]:
        if self.layer_type(index) != LINEAR:
            return super().layer_state(index)
        return (
            Recurrent.of_convolution(self.channels, self.linear_conv_kernel_dim),
            Recurrent.of_delta_rule(
                self.linear_num_value_heads, self.linear_key_head_dim, self.linear_value_head_dim
            ),
        )

    def check(self) -> None:
        super().check()
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise invalid(
                f"linear_num_key_heads ({self.linear_num_key_heads}) must divide "
                f"linear_num_value_heads ({self.linear_num_value_heads})"
            )


class DeltaNet:
    """A Gated DeltaNet layer. `projections` give q, k, v, the output's gate, `b` and `a`."""

    def __init__(
        self, config: DeltaNetConfig, builder: Builder, name: str, projections: Sequence[Projection]
    ) -> None:
        heads, taps = config.linear_num_value_heads, config.linear_conv_kernel_dim
        ranks, keys = builder.ranks, config.key_width
        self._config = config_share(config, ranks.size)
        # A key head goes with the value heads that it serves.
        projections = [part.share(ranks, config.linear_num_key_heads) for part in projections]
        self._backend = backend = builder.backend
        self._project = builder.linear(*projections[:-2])
        # They are few rows, and an error in a decay compounds over every later token.
        self._rates = builder.linear(*projections[-2:], exact=True)
        filters = builder.constant(f"{name}.conv1d.weight", config.channels, 1, taps)
        parts = filters.split_with_sizes([keys, keys, config.value_width])
        filters = torch.cat([part.chunk(ranks.size)[ranks.rank] for part in parts])
        self._convolution = Convolution(filters.permute(2, 1, 0).contiguous(), silu=True)
        self._decay = Decay(
            rate=builder.of_heads(f"{name}.A_log", heads).exp(),
            bias=builder.of_heads(f"{name}.dt_bias", heads),
        )
        # Unlike the other norms of these models, this one is not centered.
        scale = builder.constant(f"{name}.norm.weight", config.linear_value_head_dim)
        self._norm = RMSNorm(backend, scale, config.rms_norm_eps)
        own = head_share(ranks, heads, config.linear_value_head_dim)
        self._output = builder.linear(
            Projection(f"{name}.out_proj", config.hidden_size, config.value_width, columns=own)
        )

    def __call__(self, x: Tensor, inputs: ModelInputs, caches: Sequence[Cache]) -> Tensor:
        config, (recent, memory) = self._config, caches
        qkv, gate = self._project(x).split_with_sizes([config.channels, config.value_width], dim=1)
        b, a = self._rates(x).chunk(2, dim=1)
        qkv = inputs.plan.convolve(qkv, self._convolution, recent)
        qk, v = qkv.split_with_sizes([2 * config.key_width, config.value_width], dim=1)
        q, k = torch.unflatten(qk, 1, (2, -1, config.linear_key_head_dim)).unbind(1)
        v = torch.unflatten(v, 1, (-1, config.linear_value_head_dim))
        recalled = inputs.plan.delta_rule(q, k, v, a, b, self._decay, memory)
        return self._output(self._backend.gate(self._norm(recalled).flatten(1), gate, "silu"))
