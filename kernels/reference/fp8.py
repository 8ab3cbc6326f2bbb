"""What a card's 8-bit tensor cores compute: FP8 weights times activations rounded to FP8."""

from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface.backend import ExpertBank, ExpertShape, Linear
from tailrace.kernels.interface.packed import Matrix, packing_of, round_to_fp8
from tailrace.kernels.reference.backend import ReferenceBackend
from tailrace.kernels.reference.linear import ReferenceExpertBank, project


def project_rounded(x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    packing = packing_of(weight)
    if packing is None or not packing.takes_fp8_activations:
        return project(x, weight, bias)
    wide_bias = None if bias is None else bias.float()
    return project(round_to_fp8(x).unpack(), weight, wide_bias).to(x.dtype)


class Fp8ReferenceBackend(ReferenceBackend):
    """The reference, with activations rounded wherever such a card rounds them."""

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        return lambda x: project_rounded(x, weight, bias)

    def gated_linear(self, gate: Matrix, up: Matrix) -> Linear:
        return lambda x: functional.silu(project_rounded(x, gate)) * project_rounded(x, up)

    def expert_bank(self, shape: ExpertShape, slots: int) -> ExpertBank:
        return ReferenceExpertBank(shape, slots, self.device, self.dtype, project_rounded)
