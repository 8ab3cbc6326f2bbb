"""The native kernels on GGUF's block types, against the `gguf` package's own dequantization."""

from dataclasses import replace

import pytest
import torch

from tailrace.kernels.interface.blocks import BLOCK_TYPES
from tailrace.kernels.interface.experts import NO_EXPERT, Clamped
from tailrace.kernels.interface.packed import Packed
from tests.kernels.native_backends import (
    ARM,
    REFERENCE,
    arm_cases,
    every_dtype,
    every_isa,
    native,
    noise,
)
from tests.support.blocks import block_experts, block_matrix, every_block_type, with_values

ROUNDING = torch.bfloat16  # A back end of this dtype rounds activations.


def assert_near(actual, expected, dtype):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= (0.02 if dtype == ROUNDING else 1e-5) * expected.norm()


def whole_numbers(kind, rows, inputs):
    """Activations that rounding leaves as they are. Only some types centre a block's range."""
    low, high = (-127, 127) if BLOCK_TYPES[kind].packing.subgroup else (-90, 163)
    x = (noise(rows, inputs, seed=rows) * 50).round().clamp(low, high)
    x[:, 5::32], x[:, 22::32] = low, high
    return x


@every_isa
@every_block_type
def test_rows_are_the_files_own_values(isa, kind):
    (weight, values), tokens = with_values(kind, 35, 512), torch.tensor([34, 0, 17, 9])
    assert torch.equal(native(isa, ROUNDING).vocabulary(weight).embed(tokens), values[tokens])


@every_isa
@every_block_type
@every_dtype
def test_products_are_those_of_the_files_own_values(isa, kind, dtype):
    (weight, values), bias = with_values(kind, 35, 1280), noise(35)
    linear = native(isa, dtype).linear(weight, bias)
    for rows in (1, 3, 11):
        x = whole_numbers(kind, rows, 1280) if dtype == ROUNDING else noise(rows, 1280)
        assert_near(linear(x), x @ values.T + bias, torch.float32)


@every_isa
@every_block_type
def test_no_sum_overflows_at_the_ends_of_the_codes(isa, kind):
    weight = block_matrix(kind, 5, 256)
    weight.codes.copy_(torch.tensor([[0], [0x77], [0x7F], [0x80], [0xFF]]))
    x = torch.tensor([[127.0], [-127.0]]).repeat(1, 256)
    assert_near(native(isa, ROUNDING).linear(weight)(x), x @ weight.unpack().T, torch.float32)


@every_isa
@every_dtype
@pytest.mark.parametrize("kind", ["Q2_K", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4"])
@pytest.mark.parametrize(("start", "stop"), [(128, 512), (32, 77)])
def test_gated_columns_that_were_cut_are_near_the_reference(isa, dtype, kind, start, stop):
    gate, up = (block_matrix(kind, 21, 512, seed).columns(start, stop) for seed in (1, 2))
    x = noise(7, stop - start + 3)[:, 3:] / 8
    actual = native(isa, dtype).gated_linear(gate, up)(x)
    assert_near(actual, REFERENCE.gated_linear(gate, up)(x), dtype)


@every_isa
@every_dtype
@pytest.mark.parametrize("kind", ["Q8_0", "Q2_K", "Q5_K"])
def test_a_row_does_not_depend_on_its_batch_or_the_threads(isa, dtype, kind):
    weight, x = block_matrix(kind, 21, 1280), noise(101, 1280)
    whole = native(isa, dtype).linear(weight)(x)
    alone = native(isa, dtype, threads=1).linear(weight)
    for rows in (slice(0, 1), slice(3, 5), slice(29, 34), slice(84, 101)):
        assert torch.equal(alone(x[rows]), whole[rows])


@every_isa
@pytest.mark.parametrize("kind", ["Q5_0", "Q4_1"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_and_no_other(isa, kind, poison):
    linear, x = native(isa, ROUNDING).linear(block_matrix(kind, 20, 64)), noise(80, 64)
    x[1] = 0
    clean = linear(x)
    x[::2].diagonal().fill_(poison)
    spoiled = linear(x)
    assert not spoiled[::2].isfinite().any()
    assert torch.equal(spoiled[1::2], clean[1::2])


@every_isa
@every_dtype
@pytest.mark.parametrize(
    ("kinds", "options"),
    [
        (("Q4_K", "Q4_K", "Q6_K"), {}),
        (("MXFP4",) * 3, {"bias": True, "clamped": Clamped(1.5, 1.7)}),
        (("IQ4_XS", "Q5_1", None), {"bias": True, "gelu": True}),
        ((None, None, "Q3_K"), {}),
    ],
    ids=["down differs", "gpt-oss", "all differ", "only down packed"],
)
def test_experts_of_mixed_types_are_near_the_reference_in_any_batch(isa, dtype, kinds, options):
    shape, experts = block_experts(kinds, 256, 70, 3, **options)
    ours, theirs = native(isa, dtype).expert_bank(shape, 3), REFERENCE.expert_bank(shape, 3)
    for slot, expert in enumerate(experts):
        ours.load(slot, expert)
        theirs.load(slot, expert)
    x = noise(9, 256) / 8
    slots = torch.tensor([[2, 0]] * 8 + [[1, NO_EXPERT]], dtype=torch.int32)
    actual = ours(x, slots, torch.zeros(9, 2, 256))
    assert_near(actual, theirs(x, slots, torch.zeros(9, 2, 256)), dtype)
    assert torch.equal(ours(x[:1], slots[:1]), actual[:1])


@pytest.mark.parametrize("change", [{"group": 16}, {"group": 96}, {"subgroup": 16}], ids=str)
def test_a_packing_that_no_file_has_is_refused(change):
    packing = replace(BLOCK_TYPES["Q4_K"].packing, **change)
    with pytest.raises(ValueError, match="use --kernels reference"):
        native("portable").linear(Packed.empty(packing, 4, 768, torch.device("cpu")))


@arm_cases(
    *((test_products_are_those_of_the_files_own_values, kind, ROUNDING) for kind in BLOCK_TYPES),
    *((test_rows_are_the_files_own_values, kind) for kind in ("Q8_0", "Q2_K", "IQ4_XS", "MXFP4")),
    (test_products_are_those_of_the_files_own_values, "Q6_K", torch.float32),
    (test_no_sum_overflows_at_the_ends_of_the_codes, "Q8_0"),
)
def test_on_arm(check, arguments):
    check(ARM, *arguments)
