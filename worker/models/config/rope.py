"""Rotary position embeddings: one class for each `rope_type`."""

import math
from typing import Annotated

import torch
from msgspec import Meta, Struct
from torch import Tensor

from tailrace.worker.utils.files import Count, Positive


class Rope(Struct, frozen=True, kw_only=True):
    """The parameters of plain RoPE, and the table of angles that follows from them."""

    rope_theta: Annotated[float, Meta(gt=1)] = 10000.0
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0

    def width(self, head_dim: int) -> int:
        """How many of a head's elements turn."""
        return int(head_dim * self.partial_rotary_factor)

    def frequencies(self, width: int) -> Tensor:
        """Radians per position, for each pair of a head's elements."""
        return 1.0 / self.rope_theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)

    def speeds(self, head_dim: int) -> Tensor:
        """The `frequencies` of the pairs that turn."""
        return self.frequencies(self.width(head_dim))

    def order(self, head_dim: int) -> Tensor:
        """A head's stored elements, in the order in which `Backend.rope` pairs them rightly."""
        return torch.arange(head_dim)

    def amplitude(self) -> float:
        return 1.0

    def logit_gain(self) -> float:
        """A factor of latent attention's whole logits, beside the `amplitude` of what turns."""
        return 1.0

    def reach(self, declared: int) -> int:
        """The longest sequence, given the config's `max_position_embeddings`."""
        return declared

    def table(self, head_dim: int, positions: int) -> Tensor:
        """Cosines, then sines, as `Backend.rope` takes them."""
        # In float32, rounding and all, because that is what the models were trained on.
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), self.speeds(head_dim))
        return torch.cat([angles.cos(), angles.sin_()], dim=-1).mul_(self.amplitude())


class ProportionalRope(Rope, frozen=True, kw_only=True):
    """The RoPE of a whole head, of which only the fastest pairs turn."""

    factor: Positive = 1.0

    def width(self, head_dim: int) -> int:
        return super().width(head_dim) // 2 * 2

    def speeds(self, head_dim: int) -> Tensor:
        return self.frequencies(head_dim)[: self.width(head_dim) // 2] / self.factor

    def order(self, head_dim: int) -> Tensor:
        """With those pairs in front, the table needs no columns for the others."""
        halves, turning = torch.arange(head_dim).view(2, -1), self.width(head_dim) // 2
        return torch.cat([halves[:, :turning].flatten(), halves[:, turning:].flatten()])


class _PerPair(Rope, frozen=True, kw_only=True):
    """How a GGUF file holds Llama 3's scaling: as what it does to each frequency."""

    divisors: tuple[Positive, ...]

    def frequencies(self, width: int) -> Tensor:
        return super().frequencies(width) / torch.tensor(self.divisors)


class _Scaled(Rope, frozen=True, kw_only=True):
    factor: Positive

    def slowed_share(self, plain: Tensor) -> Tensor:
        """How far, from 0 to 1, each frequency moves to its quotient by `factor`."""
        return torch.ones_like(plain)

    def frequencies(self, width: int) -> Tensor:
        plain = super().frequencies(width)
        share = self.slowed_share(plain)
        return plain / self.factor * share + plain * (1 - share)


class _Llama3(_Scaled, frozen=True, kw_only=True):
    original_max_position_embeddings: Count
    low_freq_factor: Positive
    high_freq_factor: Positive

    def slowed_share(self, plain: Tensor) -> Tensor:
        turns = plain * self.original_max_position_embeddings / math.tau
        return 1 - _ramp(turns, self.low_freq_factor, self.high_freq_factor)


class _Yarn(_Scaled, frozen=True, kw_only=True):
    original_max_position_embeddings: Count
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None
    attn_factor: Positive = 1.0  # Unlike the last, it multiplies what `factor` implies.
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    def slowed_share(self, plain: Tensor) -> Tensor:
        pairs = len(plain)
        first, last = (
            pairs
            * math.log(self.original_max_position_embeddings / turns / math.tau, self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        return _ramp(torch.arange(pairs), max(first, 0), min(last, 2 * pairs - 1))

    def amplitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        gain = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return self.attn_factor * (1 + gain * self.mscale) / (1 + gain * self.mscale_all_dim)
        return self.attn_factor * (1 + gain)

    def logit_gain(self) -> float:
        return (1 + 0.1 * math.log(max(self.factor, 1)) * self.mscale_all_dim) ** 2

    def reach(self, declared: int) -> int:
        # Model cards tell users to switch YaRN on and leave the declared length as it is.
        return max(declared, int(self.original_max_position_embeddings * self.factor))


def _ramp(x: Tensor, start: float, end: float) -> Tensor:
    return ((x - start) / (end - start or 0.001)).clamp(0, 1)


ROPE_TYPES: dict[str, type[Rope]] = {
    "default": Rope,
    "linear": _Scaled,
    "llama3": _Llama3,
    "per_pair": _PerPair,
    "yarn": _Yarn,
}
