import pytest
import torch

from tailrace.kernels.interface.packed import (
    CODINGS,
    PACKINGS,
    Packed,
    Packing,
    concatenate,
    quantize_matrix,
)
from tailrace.kernels.reference import linear
from tests.kernels.native_backends import REFERENCE, noise

every_scheme = pytest.mark.parametrize("scheme", PACKINGS)


@pytest.mark.parametrize(
    ("codes", "stored", "values"),
    [("int8", [1, 255, 128, 127], [1, -1, -128]), ("int4", [0x79, 0xF0], [1, -1, -8])],
)
def test_a_weight_is_its_code_times_its_groups_scale(codes, stored, values):
    packing = Packing(codes, 2, torch.float32, rounds_activations=False)
    scales = torch.tensor([[2.0, -0.5]])
    packed = Packed(packing, 3, torch.tensor([stored], dtype=torch.uint8), scales)
    assert packed.unpack().tolist() == [[2 * values[0], 2 * values[1], -0.5 * values[2]]]
    assert packed.nbytes == len(stored) + 8


def test_a_zero_and_a_rows_scale_apply_too():
    packing = Packing("int4", 2, torch.float16, has_zeros=True, has_row_scales=True)
    codes, scales = torch.tensor([[0x79]], dtype=torch.uint8), torch.tensor([[2.0]]).half()
    zeros, row_scales = torch.tensor([[-3]], dtype=torch.int8), torch.tensor([[0.25]])
    packed = Packed(packing, 2, codes, scales, zeros, row_scales)
    assert packed.unpack().tolist() == [[2.0, 1.0]]
    assert packed.nbytes == 1 + 2 + 1 + 4


def test_four_bit_floats_have_their_sign_in_the_highest_bit():
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -6])
    codes = CODINGS["fp4"].encode(values)
    assert codes.tolist() == [0x10, 0x32, 0x54, 0x76, 0xF9]
    assert torch.equal(CODINGS["fp4"].decode(codes), values)


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize(("start", "stop", "group"), [(0, 48, 32), (32, 90, 32), (48, 90, 16)])
def test_columns_are_cut_without_rounding(scheme, start, stop, group):
    packed = quantize_matrix(noise(3, 90), scheme)
    part = packed.columns(start, stop)
    assert part.packing.group == group
    assert torch.equal(part.unpack(), packed.unpack()[:, start:stop])
    with pytest.raises(ValueError, match="multiples of 16, not at 8"):
        packed.columns(8, stop)


@every_scheme
def test_rows_are_chosen_and_joined_without_unpacking(scheme):
    packed = quantize_matrix(noise(9, 40), scheme)
    joined = concatenate([packed[5:], packed[torch.tensor([3, 0])]])
    assert joined.shape == (6, 40)
    assert torch.equal(joined.unpack(), packed.unpack()[[5, 6, 7, 8, 3, 0]])


def test_matrices_that_differ_are_not_joined():
    weight = noise(2, 40)
    packed = quantize_matrix(weight, "int8")
    for pair in ([packed, weight], [weight, packed], [packed, quantize_matrix(weight, "int4")]):
        with pytest.raises(ValueError, match="a matrix must have"):
            concatenate(pair)
    with pytest.raises(ValueError, match=r"rows of \[40, 39\] inputs"):
        concatenate([packed, quantize_matrix(weight[:, 1:], "int8")])


def test_codes_and_scales_must_fit_the_packing():
    packed = quantize_matrix(noise(2, 40), "int8")
    with pytest.raises(ValueError, match=r"codes .* \[2, 96\], not torch.uint8 \[2, 64\]"):
        Packed(packed.packing, 65, packed.codes, packed.scales)
    with pytest.raises(ValueError, match=r"scales .* must be torch.bfloat16"):
        Packed(packed.packing, 40, packed.codes, packed.scales.float())


@every_scheme
def test_the_reference_multiplies_by_the_unpacked_weights_a_part_at_a_time(scheme, monkeypatch):
    monkeypatch.setattr(linear, "_UNPACKED_AT_ONCE", 4 * 40)
    packed, bias, x = quantize_matrix(noise(9, 40), scheme), noise(9, seed=1), noise(3, 40, seed=2)
    torch.testing.assert_close(REFERENCE.linear(packed, bias)(x), x @ packed.unpack().T + bias)
