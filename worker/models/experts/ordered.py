"""Runs experts in activation order on kernels that know of no order."""

from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import Backend
from tailrace.kernels.interface.experts import Expert, ExpertShape
from tailrace.worker.models.quantization.columns import Reordered, Weight
from tailrace.worker.models.quantization.matrix import unsupported


class StoredExpert(NamedTuple):
    """An `Expert` whose matrices may each take their inputs in an order of their own."""

    gate: Weight | None
    up: Weight
    down: Weight
    biases: tuple[Tensor, Tensor, Tensor] | None = None


class ReorderingBank:
    """A back end's `ExpertBank`, which hands each expert its inputs in that expert's order.

    The order of `down` costs nothing, as the rows of `gate` and `up` are stored in it.
    """

    def __init__(self, backend: Backend, shape: ExpertShape, slots: int) -> None:
        self._backend = backend
        self._bank = backend.expert_bank(shape, slots)
        self._slots = slots
        self._hidden = shape.hidden
        self._orders: Tensor | None = None  # `[slots, hidden]`, once any expert has had one.

    def load(self, slot: int, expert: StoredExpert) -> None:
        gate, up, down, biases = expert
        if isinstance(down, Reordered):
            assert biases is None
            gate = None if gate is None else gate[down.order]
            up, down = up[down.order], down.matrix
        unchanged = torch.arange(self._hidden)
        order, other = (
            x.order.cpu() if isinstance(x, Reordered) else unchanged for x in (up, gate)
        )
        if gate is not None and order is not other and not torch.equal(order, other):
            raise unsupported("an expert's gate and up projections in different orders")
        if self._orders is None and order is not unchanged:
            self._orders = unchanged.repeat(self._slots, 1).to(self._backend.device)
        if self._orders is not None:
            self._orders[slot] = order
        gate = gate.matrix if isinstance(gate, Reordered) else gate
        up = up.matrix if isinstance(up, Reordered) else up
        self._bank.load(slot, Expert(gate, up, down, biases))

    def __call__(self, x: Tensor, slots: Tensor, out: Tensor | None = None) -> Tensor:
        if self._orders is None:
            return self._bank(x, slots, out)
        whole = self._backend.blank(x, slots.shape[1] * x.shape[1]) if out is None else out
        self._backend.collective(self._run_each_pick, whole, x, slots)
        return whole.view(*slots.shape, x.shape[1])

    def _run_each_pick(self, out: Tensor, x: Tensor, slots: Tensor) -> None:
        """As a token of its own. A pick of no expert is not run, so any order will do for it."""
        assert self._orders is not None
        hidden, orders = x.shape[1], self._orders[slots.clamp(0, self._slots - 1)]
        inputs = x[:, None].expand_as(orders).gather(2, orders)
        self._bank(inputs.view(-1, hidden), slots.reshape(-1, 1), out.view(-1, 1, hidden))
