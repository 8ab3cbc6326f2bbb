"""The vocabulary of a mixture of experts: route, run the chosen experts, and mix their outputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from tailrace.kernels.packed import Matrix, Packing

NO_EXPERT = -1


@dataclass(frozen=True)
class Router:
    """Takes the softmax of a row of logits, and picks the `top_k` highest of that plus `bias`.

    Of equals, the first wins. A pick's weight is its probability, without the bias. Logits past
    the first `experts` stand for skipping the layer, and give `NO_EXPERT`.

    Where a device has only the experts `held`, they are numbered from the first of these. Any other
    pick is `NO_EXPERT`, and still counts when the weights are normalised.
    """

    experts: int
    top_k: int
    normalize: bool  # Makes the weights of the picks add up to one.
    bias: Tensor | None = None  # Float32.
    held: range | None = None

    @property
    def local(self) -> range:
        return range(self.experts) if self.held is None else self.held


class Routing(NamedTuple):
    experts: Tensor  # `[tokens, top_k]`, int32, best first. In range even where logits are NaN.
    weights: Tensor  # `[tokens, top_k]`, float32.


class Clamped(NamedTuple):
    """`g * sigmoid(alpha * g) * (u + 1)`, where the gate `g <= limit`, and `|u| <= limit`."""

    limit: float
    alpha: float


@dataclass(frozen=True)
class ExpertShape:
    hidden: int
    inner: int
    bias: bool = False
    clamped: Clamped | None = None  # In place of `silu(g) * u`.
    packing: Packing | None = None  # Of all three matrices.


class Expert(NamedTuple):
    """`gate` and `up` are `[inner, hidden]`, and `down` is `[hidden, inner]`."""

    gate: Matrix
    up: Matrix
    down: Matrix
    biases: tuple[Tensor, Tensor, Tensor] | None = None  # In the same order.


class ExpertBank(Protocol):
    """Slots on the device, each of which holds one expert in the back end's own format."""

    def load(self, slot: int, expert: Expert) -> None:
        """Copies from any device and any floating dtype. The packing must be the shape's."""

    def __call__(self, x: Tensor, slots: Tensor, out: Tensor | None = None) -> Tensor:
        """Row `[t, k]` of the result is what the expert in `slots[t, k]` makes of `x[t]`.

        Rows of `NO_EXPERT` are not written, so several calls can fill one `out`. A row does not
        depend on the slot that its expert is in, nor on the other experts of the call.
        """
