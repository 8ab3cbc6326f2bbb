"""Products of float32 activations with weights that stay packed as a checkpoint had them."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tailrace.kernels.interface.experts import NO_EXPERT, Clamped, Expert, ExpertShape
from tailrace.kernels.interface.packed import Packed, Packing, quantize_matrix
from tests.kernels.native_backends import ARM, REFERENCE, arm_cases, every_isa, native, noise

PACKINGS = {
    "awq": Packing("int4", 128, torch.float16, has_zeros=True),
    "int4": Packing("int4", 32, torch.bfloat16),
    "int8": Packing("int8", 64, torch.float32, has_zeros=True, has_row_scales=True),
    "fp8": Packing("fp8", 128, torch.float32),
    "mxfp4": Packing("fp4", 32, torch.float8_e8m0fnu),
    "nvfp4": Packing("fp4", 16, torch.float8_e4m3fn, has_row_scales=True),
}
every_packing = pytest.mark.parametrize("packing", PACKINGS.values(), ids=PACKINGS)


def packed(packing, outputs, inputs, seed=1):
    """Any finite codes and any zeros, with scales that keep products near 1."""
    seeded = torch.Generator().manual_seed(seed)
    weight = Packed.empty(packing, outputs, inputs, REFERENCE.device)
    weight.codes.random_(generator=seeded)
    if packing.codes == "fp8":
        weight.codes[weight.codes % 128 == 127] = 0
    if weight.zeros is not None:
        weight.zeros.random_(-128, 128, generator=seeded)
    if weight.row_scales is not None:
        weight.row_scales.uniform_(0.5, 2, generator=seeded)
    size = 100 if packing.has_zeros or packing.codes == "fp8" else 4
    scales = torch.rand(weight.scales.shape, generator=seeded) + 0.5
    weight.scales.copy_(scales / size / inputs**0.5)
    return weight


def assert_near(actual, expected):
    assert_close(actual, expected, rtol=1e-5, atol=2e-5)


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@every_isa
@every_packing
def test_every_code_and_scale_has_its_exact_value(isa, packing):
    weight = packed(packing, 256, 19)
    # Every sign and exponent: subnormal, infinite and NaN scales are among them.
    weight.scales.view(torch.uint8)[:, packing.scale_dtype.itemsize - 1] = torch.arange(256)
    if packing.scale_dtype == torch.float16:
        weight.scales[:3, 0] = torch.tensor([0, torch.inf, -torch.inf])
    rows = native(isa).vocabulary(weight).embed(torch.arange(256))
    assert_same(rows, weight.unpack())


@every_isa
@every_packing
def test_no_weight_or_activation_is_rounded_even_beside_bfloat16(isa, packing):
    weight, x = packed(packing, 35, 40), torch.eye(40)
    linear = native(isa, torch.bfloat16).linear(weight)
    assert_same(linear(x), weight.unpack().T)
    assert_same(torch.cat([linear(row[None]) for row in x]), weight.unpack().T)
    assert_near(linear(noise(9, 40)), noise(9, 40) @ weight.unpack().T)


@every_isa
@every_packing
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (150, 48), (37, 403)])
def test_products_match_the_reference_and_are_the_same_in_any_batch(isa, packing, outputs, inputs):
    gate, up = packed(packing, outputs, inputs), packed(packing, outputs, inputs, seed=2)
    bias, x = noise(outputs, seed=3), noise(19, inputs + 3)[:, 3:]
    for build in (lambda b: b.linear(gate, bias), lambda b: b.gated_linear(gate, up)):
        whole, alone = build(native(isa))(x), build(native(isa, threads=1))
        assert_near(whole, build(REFERENCE)(x))
        for rows in (0, 1, 2, 3, 4, 5, 7):
            assert torch.equal(alone(x[rows : 2 * rows]), whole[rows : 2 * rows])


@every_isa
def test_many_rows_are_taken_in_blocks(isa):
    weight, x = packed(PACKINGS["mxfp4"], 40, 32), noise(530, 32)
    assert_near(native(isa).linear(weight)(x), x @ weight.unpack().T)


@every_isa
@pytest.mark.parametrize("rows", [2, 12])
def test_nan_spoils_only_its_own_row_or_column(isa, rows):
    weight, x = packed(PACKINGS["fp8"], 20, 21), noise(rows, 21)
    weight.codes[3, 5], weight.codes[17, 20], x[1, 0] = 0x7F, 0xFF, torch.nan
    assert_close(native(isa).linear(weight)(x), x @ weight.unpack().T, equal_nan=True)


@every_isa
@every_packing
def test_a_vocabulary_embeds_and_scores(isa, packing):
    table = packed(packing, 45, 300)
    ours, theirs = native(isa).vocabulary(table), REFERENCE.vocabulary(table)
    tokens, given = torch.arange(-2, 45, 2), noise(2, 300)
    assert torch.equal(ours.embed(tokens, given), theirs.embed(tokens, given))
    assert_near(ours.logits(given), theirs.logits(given))


@every_isa
@every_packing
def test_experts_match_the_reference_in_any_batch(isa, packing):
    clamped = Clamped(1.5, 1.7) if packing.codes == "fp4" else None
    shape = ExpertShape(45, 70, clamped is not None, clamped, packing)
    ours, theirs = native(isa).expert_bank(shape, 3), REFERENCE.expert_bank(shape, 3)
    for seed, slot in enumerate([2, 0, 1, 2]):
        sizes = list(enumerate([(70, 45), (70, 45), (45, 70)], start=3 * seed))
        biases = tuple(noise(size[0], seed=i) for i, size in sizes) if shape.bias else None
        expert = Expert(*(packed(packing, *size, seed=i) for i, size in sizes), biases)
        ours.load(slot, expert)
        theirs.load(slot, expert)
    x = noise(9, 45)
    slots = torch.tensor([[2, 0]] * 7 + [[1, NO_EXPERT], [0, 1]], dtype=torch.int32)
    actual = ours(x, slots, torch.zeros(9, 2, 45))
    assert_near(actual, theirs(x, slots, torch.zeros(9, 2, 45)))
    assert torch.equal(ours(x[:1], slots[:1]), actual[:1])


@every_isa
@every_packing
def test_an_expert_takes_its_packed_size(isa, packing):
    size = 2 * packing.nbytes(160, 96) + packing.nbytes(96, 160)
    assert native(isa).expert_bytes(ExpertShape(96, 160, packing=packing)) == size


@every_isa
@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_quantized_weights_that_were_cut_inside_a_group_are_multiplied_exactly(isa, scheme):
    weight, x = quantize_matrix(noise(20, 96) / 8, scheme).columns(48, 90), noise(3, 42, seed=1)
    assert_near(native(isa).linear(weight)(x), x @ weight.unpack().T)


def test_parts_may_have_any_strides():
    weight = packed(PACKINGS["int8"], 40, 64)[::2]
    weight = replace(weight, scales=weight.scales.T.contiguous().T)
    weight = replace(weight, row_scales=torch.tensor(0.7).expand(20, 1))
    assert_same(native("portable").vocabulary(weight).embed(torch.arange(20)), weight.unpack())


@every_packing
@arm_cases(
    (test_every_code_and_scale_has_its_exact_value,),
    (test_products_match_the_reference_and_are_the_same_in_any_batch, 37, 150),
)
def test_on_arm(check, arguments, packing):
    check(ARM, packing, *arguments)
