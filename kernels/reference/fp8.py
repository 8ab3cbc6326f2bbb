"""What a card's 8-bit tensor cores compute: FP8 weights times activations rounded to FP8."""

from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface.backend import Linear
from tailrace.kernels.interface.experts import ExpertBank, ExpertShape
from tailrace.kernels.interface.packed import Matrix, packing_of, round_to_fp8
from tailrace.kernels.reference.backend import ReferenceBackend
from tailrace.kernels.reference.linear import ReferenceExpertBank, project


class Fp8ReferenceBackend(ReferenceBackend):
    """The reference, with activations rounded wherever such a card rounds them."""

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        return lambda x: self._project(x, weight, bias).to(x.dtype)

    def gated_linear(self, gate: Matrix, up: Matrix) -> Linear:
        by = self._project
        return lambda x: (functional.silu(by(x, gate)) * by(x, up)).to(x.dtype)

    def expert_bank(self, shape: ExpertShape, slots: int) -> ExpertBank:
        return ReferenceExpertBank(shape, slots, self.device, self.dtype, self._project)

    def _project(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        """Sums stay in float32 until they are activated: a last bit can decide the next code."""
        packing = packing_of(weight)
        if packing is None or not packing.takes_fp8_activations:
            return project(x, weight, bias)
        values = round_to_fp8(x.to(self.dtype)).unpack()
        return project(values, weight, None if bias is None else bias.float())
