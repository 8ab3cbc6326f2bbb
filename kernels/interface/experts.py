"""A mixture of experts: the rule that picks them, and the banks that hold them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from tailrace.kernels.interface.packed import Matrix, Packing

NO_EXPERT = -1

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]


@dataclass(frozen=True)
class Router:
    """A layer's rule for picking experts: the `top_k` highest of `scoring(logits) + bias`.

    Of equals, the first wins. A pick's weight is its score, without the bias. Logits past the
    first `experts` stand for skipping the layer, and give `NO_EXPERT`.

    Neighbouring logits may form `groups` of one size. Picks then come only from the `top_groups`
    whose two highest, with the bias, add up to the most.

    Where a device has only the experts `held`, they are numbered from the first of these. Any other
    pick is `NO_EXPERT`, and still counts when the weights are normalised.
    """

    experts: int
    top_k: int
    normalize: bool  # Makes the weights of the picks add up to one.
    bias: Tensor | None = None  # Float32.
    held: range | None = None
    scales: Tensor | None = None  # Float32. Each multiplies its expert's weight, at the very end.
    scoring: Scoring = "softmax"
    groups: int = 1
    top_groups: int = 1

    @property
    def local(self) -> range:
        return range(self.experts) if self.held is None else self.held


class Routing(NamedTuple):
    """The experts that each token picked, and their weights."""

    experts: Tensor  # `[tokens, top_k]`, int32, best first. In range even where logits are NaN.
    weights: Tensor  # `[tokens, top_k]`, float32.


class Clamped(NamedTuple):
    """The activation `g * sigmoid(alpha * g) * (u + shift)`, with `g` and `|u|` clamped."""

    limit: float
    alpha: float
    shift: float = 1.0


@dataclass(frozen=True)
class ExpertShape:
    """The sizes and format that all experts of a bank share."""

    hidden: int
    inner: int
    bias: bool = False
    clamped: Clamped | None = None  # In place of `silu(g) * u`.
    packing: Packing | tuple[Packing | None, ...] | None = None  # Of all three matrices, or each.
    gelu: bool = False  # `gelu_tanh` in place of `silu`.
    gated: bool = True  # Otherwise there is no gate and no bias, and the activation is `relu2`.

    @property
    def packings(self) -> tuple[Packing | None, ...]:
        """Of the gate, the up matrix and the down one."""
        return self.packing if isinstance(self.packing, tuple) else (self.packing,) * 3


class Expert(NamedTuple):
    """One expert's weights. `gate` and `up` are `[inner, hidden]`, `down` is `[hidden, inner]`."""

    gate: Matrix | None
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
