"""Picks the kernels for each packed matrix and each bank of experts."""

from collections.abc import Hashable, Mapping
from functools import partial

import torch
from torch import Tensor

from tailrace.kernels.cuda.experts import BASIC_PLAN, FP8_PLAN, PLAN, ExpertPlan, GroupedExpertBank
from tailrace.kernels.cuda.fp8 import CUBLAS_FROM, TILES, Fp8Linear
from tailrace.kernels.cuda.linear import PackedLinear, interleave
from tailrace.kernels.cuda.probing import PROBE_TOLERANCE, Comparison, passes
from tailrace.kernels.cuda.product import Tiles
from tailrace.kernels.interface.backend import Linear
from tailrace.kernels.interface.experts import NO_EXPERT, Expert, ExpertBank, ExpertShape
from tailrace.kernels.interface.packed import CODINGS, Matrix, Packed, Packing
from tailrace.kernels.reference.backend import ReferenceBackend
from tailrace.kernels.reference.fp8 import Fp8ReferenceBackend

_FP8_CAPABILITY = (8, 9)
_CUBLAS_FROM = {"FP8 products with cuBLAS": CUBLAS_FROM, "FP8 products": None}
_PROBE_SLOTS, _PROBE_PICKS = 2, 2
_ROUNDED_TWICE = 0.15  # A tolerance: an inner value may get the next code, an eighth away.


class MatrixKernels:
    """The fastest kernels that equal the reference on this card, for each shape and format.

    They are compared when the first such matrix is loaded, and at its own size: cuBLAS picks its
    kernel by the size, and Triton compiles one for each.
    """

    def __init__(
        self, device: torch.device, dtype: torch.dtype, capability: tuple[int, int]
    ) -> None:
        self.rounds_activations = False  # Whether any product so far does.
        self._device = device
        self._dtype = dtype
        self._has_fp8 = capability >= _FP8_CAPABILITY
        self._rounding = Fp8ReferenceBackend(device, dtype)
        self._generator = torch.Generator(device).manual_seed(0)
        self._chosen: dict[Hashable, str | None] = {}

    def linear(self, weight: Packed, bias: Tensor | None = None) -> Linear:
        return self._linear(weight, bias, self._rounding.linear(weight, bias), gated=False)

    def gated_linear(self, gate: Packed, up: Matrix) -> Linear:
        reference = self._rounding.gated_linear(gate, up)
        return self._linear(interleave(gate, up), None, reference, gated=True)

    def expert_bank(self, shape: ExpertShape, slots: int) -> ExpertBank:
        rounds = all(map(self._rounds, shape.packings))
        plans = {"FP8 experts": FP8_PLAN} if rounds else {}
        plans["tiles of experts"] = PLAN
        comparisons = {name: partial(self._run_experts, shape, x) for name, x in plans.items()}
        tolerance = _ROUNDED_TWICE if rounds else PROBE_TOLERANCE
        name = self._choose(shape, comparisons, tolerance)
        plan = BASIC_PLAN if name is None else plans[name]
        self.rounds_activations |= plan.fp8
        return GroupedExpertBank(shape, slots, self._device, self._dtype, plan)

    def _linear(
        self, weight: Packed, bias: Tensor | None, reference: Linear, *, gated: bool
    ) -> Linear:
        def build(name: str) -> Linear:
            return Fp8Linear(weight, bias, gated=gated, cublas_from=_CUBLAS_FROM[name])

        def run(name: str) -> tuple[list[Tensor], list[Tensor]]:
            counts = [*_in_each(TILES), 4 * CUBLAS_FROM]
            ours, inputs = build(name), [self._random(count, weight.inputs) for count in counts]
            return [ours(x) for x in inputs], [reference(x) for x in inputs]

        kind = weight.shape, weight.packing, gated, bias is None
        names = _CUBLAS_FROM if self._rounds(weight.packing) else {}
        if (name := self._choose(kind, {name: partial(run, name) for name in names})) is None:
            return PackedLinear(weight, bias, gated=gated)
        self.rounds_activations = True
        return build(name)

    def _rounds(self, packing: Packing | None) -> bool:
        return self._has_fp8 and packing is not None and packing.takes_fp8_activations

    def _choose(
        self,
        kind: Hashable,
        comparisons: Mapping[str, Comparison],
        tolerance: float = PROBE_TOLERANCE,
    ) -> str | None:
        """The first that passes."""
        if kind not in self._chosen:
            passing = (name for name, each in comparisons.items() if passes(name, each, tolerance))
            # Kernels run on the current device, which is set for each thread.
            with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
                self._chosen[kind] = next(passing, None)
        return self._chosen[kind]

    def _run_experts(
        self, shape: ExpertShape, plan: ExpertPlan
    ) -> tuple[list[Tensor], list[Tensor]]:
        reference = self._rounding if plan.fp8 else ReferenceBackend(self._device, self._dtype)
        ours = GroupedExpertBank(shape, _PROBE_SLOTS, self._device, self._dtype, plan)
        theirs = reference.expert_bank(shape, _PROBE_SLOTS)
        sizes = [(shape.inner, shape.hidden)] * 2 + [(shape.hidden, shape.inner)]
        for slot in range(_PROBE_SLOTS):
            gate, up, down = map(self._random_matrix, shape.packings, sizes)
            first, second, third = (self._random(outputs) for outputs, _ in sizes)
            biases = (first, second, third) if shape.bias else None
            expert = Expert(gate if shape.gated else None, up, down, biases)
            ours.load(slot, expert)
            theirs.load(slot, expert)
        actual, expected = [], []
        for tokens in (*_in_each(plan.tiles), plan.unsorted // _PROBE_PICKS + 1):
            x = self._random(tokens, shape.hidden)
            slots = self._integers(NO_EXPERT, _PROBE_SLOTS, tokens, _PROBE_PICKS).int()
            slots[0] = 1
            blank = x.new_zeros(*slots.shape, shape.hidden)
            actual.append(ours(x, slots, blank.clone()))
            expected.append(theirs(x, slots, blank))
        return actual, expected

    def _random_matrix(self, packing: Packing | None, size: tuple[int, int]) -> Matrix:
        """Products with it are of about 1."""
        outputs, inputs = size
        if packing is None:
            return self._random(outputs, inputs).mul(inputs**-0.5)
        matrix = Packed.empty(packing, outputs, inputs, self._device)
        matrix.codes.copy_(self._integers(0, 256, *matrix.codes.shape))
        if packing.codes == "fp8":
            matrix.codes.bitwise_and_(0xFE)  # Its NaN is odd.
        spread = CODINGS[packing.codes].decode(matrix.codes[0]).float().std() * inputs**0.5
        groups = 1 if packing.uniform_rows else packing.groups(inputs)
        matrix.scales.copy_(self._random(outputs, groups).float().div(4).exp() / spread)
        if matrix.zeros is not None:
            matrix.zeros.zero_()
        if matrix.row_scales is not None:
            matrix.row_scales.fill_(1)
        if matrix.minimums is not None:
            matrix.minimums.copy_(matrix.scales * -(2 ** (CODINGS[packing.codes].bits - 1) - 0.5))
        if matrix.subscales is not None:
            of_minimum = 1 << 4 * matrix.subscales.itemsize if packing.has_minimums else 0
            matrix.subscales.copy_(self._integers(0, 3, *matrix.subscales.shape) * (1 + of_minimum))
        return matrix

    def _random(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._generator, device=self._device).to(self._dtype)

    def _integers(self, low: int, high: int, *size: int) -> Tensor:
        return torch.randint(
            low, high, size, generator=self._generator, device=self._device, dtype=torch.int16
        )


def _in_each(tiles: Tiles) -> list[int]:
    """Numbers of tokens that leave a part of the last tile empty."""
    return [least + 2 for least in tiles]
