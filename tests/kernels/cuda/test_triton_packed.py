"""Triton's products with packed weights, against the reference's."""

import itertools
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda import linear
from tailrace.kernels.cuda.experts import BASIC_PLAN, PLAN, GroupedExpertBank
from tailrace.kernels.cuda.linear import PackedEmbedding, PackedLinear
from tailrace.kernels.interface.experts import NO_EXPERT, Clamped, Expert, ExpertShape
from tailrace.kernels.interface.packed import (
    CODINGS,
    GROUPS,
    PACKINGS,
    Packed,
    Packing,
    quantize_matrix,
)
from tests.kernels.cuda.triton_operands import Operands, checks

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
CODES = ("int8", "int4", "fp8", "fp4")
SCALES = (torch.bfloat16, torch.float16, torch.float32, E4M3, E8M0)
# Each kind of code meets each kind of scale and each size of group, with and without the rest.
EVERY = [
    Packing(
        codes,
        GROUPS[(i + j) % len(GROUPS)],
        scales,
        has_zeros=codes.startswith("int") and j % 2 == 0,
        has_row_scales=j % 3 == 0,
    )
    for (i, codes), (j, scales) in itertools.product(enumerate(CODES), enumerate(SCALES))
]
AWQ = Packing("int4", 128, torch.float16, has_zeros=True)
FP8 = Packing("fp8", 64, torch.float32)
MXFP4 = Packing("fp4", 32, E8M0)
NVFP4 = Packing("fp4", 16, E4M3, has_row_scales=True)
PUBLISHED = [AWQ, FP8, MXFP4, NVFP4, PACKINGS["int8"]]


def name(value):
    if not isinstance(value, Packing):
        return None
    return f"{value.codes}-{value.group}-{str(value.scale_dtype).removeprefix('torch.')}"


def random_packed(on, packing, outputs, inputs):
    """Of every finite code, in the padding too. Products with it are of about 1."""
    codes = on.integers(0, 256, outputs, packing.code_bytes(inputs)).to(torch.uint8)
    if packing.codes == "fp8":
        codes[codes & 127 == 127] = 0
    spread = CODINGS[packing.codes].decode(codes).float().std() * inputs**0.5
    scales = on.wide(outputs, packing.groups(inputs)).div(4).exp()
    zeros = on.integers(-8, 8, *scales.shape).to(torch.int8) if packing.has_zeros else None
    rows = on.wide(outputs, 1) / spread if packing.has_row_scales else None
    scales = scales if packing.has_row_scales else scales / spread
    return Packed(packing, inputs, codes, scales.to(packing.scale_dtype), zeros, rows)


def at(on, dtype):
    return Operands(on.device, dtype)


@checks("_embed")
@pytest.mark.parametrize("packing", EVERY, ids=name)
def test_rows_are_the_unpacked_weights(on, packing):
    weight, tokens = random_packed(on, packing, 9, 275), on.integers(0, 9, 7)
    actual = PackedEmbedding(weight, torch.float32).embed(tokens)
    torch.testing.assert_close(actual, weight.unpack()[tokens], atol=0, rtol=1e-6)


@pytest.mark.parametrize(("dtype", "stored"), [(E4M3, range(127)), (E8M0, range(240))], ids=str)
def test_scales_of_one_byte_are_read_exactly(on, dtype, stored):
    scales = torch.tensor([stored], dtype=torch.uint8).view(dtype)
    codes = torch.full((1, 8 * len(stored)), 0xF4, dtype=torch.uint8)
    weight = Packed(Packing("fp4", 16, dtype), 16 * len(stored), codes, scales)
    table = PackedEmbedding(weight.to(on.device), torch.float32)
    assert torch.equal(table.embed(on.integers(0, 1, 1)).cpu(), weight.unpack())


def test_zeros_may_lie_at_either_end_of_the_codes(on):
    weight = random_packed(on, Packing("int8", 16, torch.float32, has_zeros=True), 1, 32)
    weight.zeros.copy_(torch.tensor([-128, 127]))
    actual = PackedEmbedding(weight, torch.float32).embed(on.integers(0, 1, 1))
    assert torch.equal(actual, weight.unpack())


@checks("_product")
@pytest.mark.parametrize("tokens", [1, 19, 70, 131])  # Of each tile.
@pytest.mark.parametrize("packing", PUBLISHED, ids=name)
def test_linear_equals_the_reference(on, packing, tokens):
    weight, x = random_packed(on, packing, 37, 75), on.view(tokens, 75)
    bias = on.wide(37).to(on.dtype) if tokens % 2 else None
    on.assert_close(PackedLinear(weight, bias)(x), on.reference.linear(weight, bias)(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("packing", PUBLISHED, ids=name)
def test_gated_linear_equals_the_reference(on, packing, dtype):
    on = at(on, dtype)
    gate, up = (random_packed(on, packing, 35, 150) for _ in range(2))
    x = on.view(3, 150)
    on.assert_close(PackedLinear.of_gate(gate, up)(x), on.reference.gated_linear(gate, up)(x))


@checks("_product", "_sum_parts")
@pytest.mark.parametrize(
    ("packing", "tokens", "inputs", "gated"),
    [(AWQ, 5, 800, False), (NVFP4, 1, 530, True), (FP8, 33, 2050, False)],
    ids=name,
)
def test_long_rows_are_summed_in_parts(on, packing, tokens, inputs, gated):
    on = at(on, torch.float16) if on.dtype == torch.float32 else on  # In half as many steps.
    weight, up = (random_packed(on, packing, 67, inputs) for _ in range(2))
    x, bias = on.view(tokens, inputs), on.wide(67).to(on.dtype)
    ours = PackedLinear.of_gate(weight, up) if gated else PackedLinear(weight, bias)
    theirs = on.reference.gated_linear(weight, up) if gated else on.reference.linear(weight, bias)
    on.assert_close(ours(x), theirs(x))


def test_tiles_in_bands_cover_the_result(on, monkeypatch):
    monkeypatch.setattr(linear, "_BAND", 2)
    weight, x = random_packed(on, MXFP4, 140, 32)[3:], on.view(300, 32)
    on.assert_close(PackedLinear(weight)(x), on.reference.linear(weight)(x))


@pytest.mark.parametrize("power", [-40, 40])
def test_scales_may_lie_outside_the_range_of_float16(on, power):
    on = at(on, torch.float16)
    weight, x = random_packed(on, replace(FP8, has_row_scales=True), 20, 64), on.view(3, 64)
    expected = on.reference.linear(weight)(x)
    weight.scales.mul_(2.0**power)
    weight.row_scales.div_(2.0**power)
    on.assert_close(PackedLinear(weight)(x), expected)


def test_a_token_that_is_not_finite_harms_no_other(on):
    weight, x = random_packed(on, AWQ, 20, 75), on.view(3, 75).contiguous()
    x[1] = torch.nan  # It follows the first token in memory, where that one's last tile ends.
    on.assert_close(PackedLinear(weight)(x), on.reference.linear(weight)(x))


@pytest.mark.parametrize("rows", [0, 3])
def test_vocabulary_takes_images_and_gives_float32_logits(on, rows):
    on = at(on, torch.float16) if on.dtype == torch.float32 else on
    weight, images, x = (
        quantize_matrix(on.wide(131, 70) / 8, "int8"),
        on.wide(2, 70),
        on.view(rows, 70),
    )
    ours, theirs = PackedEmbedding(weight, on.dtype), on.reference.vocabulary(weight)
    tokens = torch.tensor([130, -2, 0, -1] * 3, device=on.device)
    assert torch.equal(ours.embed(tokens, images), theirs.embed(tokens, images))
    on.assert_close(ours.logits(x), theirs.logits(x))


def banks(on, shape, slots, filled, plan=PLAN):
    ours = GroupedExpertBank(shape, slots, on.device, on.dtype, plan)
    theirs = on.reference.expert_bank(shape, len(filled))
    sizes = [(shape.inner, shape.hidden)] * 2 + [(shape.hidden, shape.inner)]
    for index, slot in enumerate(filled):
        matrices = (random_packed(on, shape.packing, *size).to("cpu") for size in sizes)
        biases = tuple(on.wide(rows) for rows, _ in sizes) if shape.bias else None
        expert = Expert(*matrices, biases)
        ours.load(slot, expert)
        theirs.load(index, expert)
    return ours, theirs


@checks("_grouped_product")
@pytest.mark.parametrize(
    ("packing", "tokens", "clamped"),
    [(AWQ, 1, False), (NVFP4, 29, False), (MXFP4, 131, True), (FP8, 5, True)],
    ids=name,
)
def test_experts_equal_the_reference(on, packing, tokens, clamped):
    shape = ExpertShape(70, 37, clamped, Clamped(1.0, 1.702) if clamped else None, packing)
    ours, theirs = banks(on, shape, 2, range(2))
    x, slots = on.view(tokens, 70), on.integers(-2, 2, tokens, 3).clamp(min=NO_EXPERT).int()
    slots[0, 0] = 1
    out = x.new_full((tokens, 3, 70), torch.nan)
    on.assert_close(ours(x, slots, out.clone()), theirs(x, slots, out))


def test_few_picks_give_the_same_bits_unsorted(on):
    shape, x = ExpertShape(64, 32, packing=MXFP4), on.view(16, 64)
    slots = on.integers(NO_EXPERT, 6, 16, 4).clamp(max=1).int()  # One slot gets several tiles.
    results = []
    for plan in (PLAN, BASIC_PLAN):
        on.generator.manual_seed(1)
        bank, _ = banks(on, shape, 2, range(2), plan)
        results.append(bank(x, slots, x.new_zeros(16, 4, 64)))
    assert torch.equal(*results)
    assert torch.equal(results[0].any(-1), slots != NO_EXPERT)


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", [1, 32, 100, 2100])
@pytest.mark.parametrize("packing", PUBLISHED, ids=name)
def test_a_real_models_matrix_equals_the_reference_and_gives_the_same_bits_again(packing, tokens):
    on = Operands("cuda", torch.bfloat16)
    weight, x = random_packed(on, packing, 5120, 2880), on.view(tokens, 2880)
    ours = PackedLinear(weight)
    on.assert_close(ours(x), on.reference.linear(weight)(x))
    assert torch.equal(ours(x), ours(x))


@pytest.mark.cuda
def test_an_expert_past_two_gib_of_its_bank_is_found():
    on = Operands("cuda", torch.bfloat16)
    ours, theirs = banks(on, ExpertShape(2048, 1024, packing=FP8), 520, [519])
    x, slots = on.view(3, 2048), on.integers(0, 1, 3, 1).int()
    on.assert_close(ours(x, slots + 519), theirs(x, slots))
