"""Integer products, against the reference's exact products with the same packed weights."""

import pytest
import torch

from tailrace.kernels.interface.experts import NO_EXPERT, Clamped, Expert, ExpertShape
from tailrace.kernels.interface.packed import CODINGS, PACKINGS, Packed, Packing, quantize_matrix
from tests.kernels.native_backends import ARM, REFERENCE, arm_cases, every_isa, native, noise

every_scheme = pytest.mark.parametrize("scheme", ["int8", "int4"])


def packed(scheme, outputs, inputs, seed=1):
    return quantize_matrix(noise(outputs, inputs, seed=seed) / inputs**0.5, scheme)


def assert_near(actual, expected, share=0.02):
    """Rounded activations are off by about a hundredth of their size."""
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= share * expected.norm()


@every_isa
@every_scheme
@pytest.mark.parametrize(("outputs", "inputs"), [(3, 1), (17, 31), (64, 64), (70, 133)])
def test_products_are_near_the_reference(isa, scheme, outputs, inputs):
    gate, up = packed(scheme, outputs, inputs), packed(scheme, outputs, inputs, seed=2)
    bias = noise(outputs, seed=3)
    for build in (lambda b: b.linear(gate, bias), lambda b: b.gated_linear(gate, up)):
        ours, theirs = build(native(isa)), build(REFERENCE)
        for rows in (1, 2, 7, 29):
            x = noise(rows, inputs + 3, seed=rows)[:, 3:]
            assert_near(ours(x), theirs(x), share=0.03)


@every_isa
@every_scheme
def test_activations_that_need_no_rounding_give_exact_products(isa, scheme):
    weight = packed(scheme, 37, 96)
    x = torch.cat([torch.eye(96), -3 * torch.eye(96), torch.zeros(1, 96)])
    torch.testing.assert_close(native(isa).linear(weight)(x), x @ weight.unpack().T)


@every_isa
@every_scheme
def test_no_sum_overflows_when_activations_line_up_with_the_weights(isa, scheme):
    runs = (torch.arange(32) < torch.arange(1, 33)[:, None]).float()
    strided = (torch.arange(32) % 8 == 0) & (torch.arange(32) < 16 * torch.arange(1, 3)[:, None])
    rows = torch.cat([runs, runs.flip(1), strided.float(), noise(60, 32), noise(60, 32).sign()])
    rows = torch.cat([rows, -rows])
    weight = quantize_matrix(rows, scheme)
    errors = native(isa).linear(weight)(rows) - rows @ weight.unpack().T
    assert (errors.abs() <= 0.02 * torch.outer(rows.norm(dim=1), rows.norm(dim=1))).all()


@every_isa
@every_scheme
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_an_outlier_coarsens_only_its_own_group(isa, scheme, size):
    weight, x = noise(40, 96, seed=1), noise(3, 96) * size
    weight[:, 32:64], x[:, 40] = 0, 1e4 * size
    weight = quantize_matrix(weight, scheme)
    assert_near(native(isa).linear(weight)(x) / size, REFERENCE.linear(weight)(x) / size)


@every_isa
@every_scheme
def test_a_row_does_not_depend_on_its_batch_or_the_threads(isa, scheme):
    gate, up = packed(scheme, 21, 3300), packed(scheme, 21, 3300, seed=2)
    x = noise(61, 3300)  # More than one block of rows.
    whole = native(isa).gated_linear(gate, up)(x)
    alone = native(isa, threads=1).gated_linear(gate, up)
    for rows in (slice(0, 1), slice(60, 61), slice(3, 5), slice(29, 34), slice(40, 57)):
        assert torch.equal(alone(x[rows]), whole[rows])


@every_isa
@every_scheme
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_and_no_other(isa, scheme, poison):
    linear, x = native(isa).linear(packed(scheme, 20, 40)), noise(80, 40)
    clean = linear(x)
    x[::2].diagonal().fill_(poison)
    spoiled = linear(x)
    assert not spoiled[::2].isfinite().any()
    assert torch.equal(spoiled[1::2], clean[1::2])


@every_isa
@every_scheme
def test_one_packed_vocabulary_embeds_and_scores(isa, scheme):
    table = packed(scheme, 75, 45)
    ours, theirs = native(isa, torch.bfloat16).vocabulary(table), REFERENCE.vocabulary(table)
    tokens, given = torch.arange(-2, 75), noise(2, 45)
    assert torch.equal(ours.embed(tokens, given), theirs.embed(tokens, given))
    assert_near(ours.logits(given), theirs.logits(given))


@every_isa
@every_scheme
@pytest.mark.parametrize("clamped", [None, Clamped(1.5, 1.7)])
def test_packed_experts_are_near_the_reference_in_any_batch(isa, scheme, clamped):
    shape = ExpertShape(45, 70, clamped is not None, clamped, PACKINGS[scheme])
    ours, theirs = native(isa).expert_bank(shape, 4), REFERENCE.expert_bank(shape, 4)
    for seed, slot in enumerate([2, 0, 1, 2, 3]):
        sizes = list(enumerate([(70, 45), (70, 45), (45, 70)], start=3 * seed))
        biases = tuple(noise(size[0], seed=i) for i, size in sizes) if shape.bias else None
        expert = Expert(*(packed(scheme, *size, seed=i) for i, size in sizes), biases)
        ours.load(slot, expert)
        theirs.load(slot, expert)
    x = noise(9, 45)
    slots = torch.tensor([[2, 0]] * 7 + [[1, NO_EXPERT], [0, 3]], dtype=torch.int32)
    actual = ours(x, slots, torch.zeros(9, 2, 45))
    assert_near(actual, theirs(x, slots, torch.zeros(9, 2, 45)), share=0.03)
    assert torch.equal(ours(x[:1], slots[:1]), actual[:1])


@every_isa
@every_scheme
def test_an_expert_takes_its_packed_size(isa, scheme):
    shape = ExpertShape(64, 96, packing=PACKINGS[scheme])
    bits = CODINGS[shape.packing.codes].bits + 0.5
    assert native(isa).expert_bytes(shape) == REFERENCE.expert_bytes(shape) == 3 * 64 * 12 * bits


def test_packings_that_the_kernels_cannot_serve_are_refused():
    backend, weight = native("portable"), packed("int8", 32, 32)
    narrow = Packing("int8", 8, torch.bfloat16)
    with pytest.raises(ValueError, match="use --kernels reference"):
        backend.linear(Packed.empty(narrow, 32, 32, backend.device))
    for packing in (Packing("fp4", 32, torch.half, has_zeros=True), Packing("fp8", 32, torch.int8)):
        with pytest.raises(ValueError, match="use --kernels reference"):
            backend.expert_bank(ExpertShape(32, 32, packing=packing), 1)
    with pytest.raises(ValueError, match="packed alike"):
        backend.gated_linear(weight, packed("int4", 32, 32))
    bank = backend.expert_bank(ExpertShape(32, 32, packing=weight.packing), 1)
    with pytest.raises(ValueError, match="down must have the bank's packing"):
        bank.load(0, Expert(weight, weight, noise(32, 32)))


@every_scheme
@arm_cases(
    (test_products_are_near_the_reference, 70, 133),
    (test_activations_that_need_no_rounding_give_exact_products,),
    (test_no_sum_overflows_when_activations_line_up_with_the_weights,),
    (test_a_value_that_is_not_finite_spoils_its_own_row_and_no_other, torch.inf),
    (test_one_packed_vocabulary_embeds_and_scores,),
    (test_packed_experts_are_near_the_reference_in_any_batch, Clamped(1.5, 1.7)),
)
def test_on_arm(check, arguments, scheme):
    check(ARM, scheme, *arguments)
