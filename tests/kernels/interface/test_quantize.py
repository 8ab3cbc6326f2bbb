import pytest
import torch

from tailrace.kernels.interface.packed import PACKINGS, RUN, quantize_matrix
from tests.kernels.native_backends import noise

every_scheme = pytest.mark.parametrize("scheme", PACKINGS)


@pytest.mark.parametrize(("scheme", "share"), [("fp8", 0.03), ("int8", 0.007), ("int4", 0.09)])
@pytest.mark.parametrize("inputs", [1, 31, 33, 200])
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_weights_of_any_width_and_size_come_back_close(scheme, share, inputs, size):
    weight = noise(40, inputs)
    errors = quantize_matrix(weight * size, scheme).unpack() / size - weight
    assert errors.norm() < share * weight.norm()


def test_the_search_beats_scaling_each_group_by_its_extreme():
    weight = noise(500, 32)
    scales = weight.gather(1, weight.abs().argmax(1, keepdim=True)) / -8
    plain = (weight / scales).round().clamp(-8, 7) * scales
    searched = quantize_matrix(weight, "int4").unpack()
    assert (searched - weight).square().sum() < 0.92 * (plain - weight).square().sum()


def test_codes_of_8_bits_keep_their_promised_length():
    weight = torch.cat([noise(500, 32), noise(500, 32).sign() * noise(500, 1, seed=1)])
    packed = quantize_matrix(weight, "int8")
    lengths = packed.codes.view(torch.int8).float().view(-1, RUN).norm(dim=1)
    assert lengths.max() <= packed.packing.max_norm


@every_scheme
def test_a_row_is_rounded_alike_whatever_its_neighbours_strides_and_dtype(scheme):
    weight = noise(9, 40_000, dtype=torch.bfloat16)  # More than is rounded at a time.
    part = weight.bfloat16().T.contiguous().T[5:8]
    assert torch.equal(
        quantize_matrix(part, scheme).unpack(), quantize_matrix(weight, scheme).unpack()[5:8]
    )


@every_scheme
def test_zeros_stay_zero_and_faults_stay_visible(scheme):
    weight = torch.zeros(3, 64)
    weight[1, 40], weight[2, 40] = torch.nan, torch.inf
    unpacked = quantize_matrix(weight, scheme).unpack()
    assert not unpacked[0].any()
    assert PACKINGS[scheme].uniform_rows or not unpacked[:, :32].any()
    assert not unpacked[1:, 40].isfinite().any()


@pytest.mark.parametrize("shape", [(4,), (0, 4), (2, 3, 4)])
def test_only_matrices_are_quantized(shape):
    with pytest.raises(ValueError, match="cannot quantise weights of shape"):
        quantize_matrix(torch.ones(shape), "int8")
