import pytest
import torch
from torch.testing import assert_close

from tailrace.kernels.interface.experts import (
    NO_EXPERT,
    Clamped,
    Expert,
    ExpertShape,
    Router,
    Routing,
)
from tests.kernels.native_backends import (
    ARM,
    REFERENCE,
    arm_cases,
    every_dtype,
    every_isa,
    native,
    noise,
    rounds_activations,
)

ODD = ExpertShape(33, 21, bias=True, clamped=Clamped(limit=1.0, alpha=1.702))
SHAPES = [ExpertShape(1, 1), ExpertShape(64, 32), ExpertShape(7, 50, bias=True), ODD]
SHAPES += [ExpertShape(35, 19, gated=False)]


def expert(shape, seed, dtype=torch.float32):
    sizes = [(shape.inner, shape.hidden)] * 2 + [(shape.hidden, shape.inner)]
    matrices = [noise(*size, seed=3 * seed + i, dtype=dtype) / 4 for i, size in enumerate(sizes)]
    biases = tuple(matrix[:, 0] * 2 for matrix in matrices)
    return Expert(
        matrices[0] if shape.gated else None, *matrices[1:], biases if shape.bias else None
    )


def bank_of(backend, shape, experts):
    bank = backend.expert_bank(shape, len(experts))
    for slot, weights in enumerate(experts):
        bank.load(slot, weights)
    return bank


def picks(tokens, top_k, experts):
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(NO_EXPERT, experts, (tokens, top_k), generator=seeded).int()


@every_isa
@every_dtype
@pytest.mark.parametrize("shape", SHAPES, ids=lambda s: f"{s.hidden}-{s.inner}")
def test_a_bank_matches_the_reference_and_skips_rows_of_no_expert(isa, dtype, shape):
    backend, experts = native(isa, dtype), [expert(shape, seed, dtype) for seed in range(5)]
    bank, reference = bank_of(backend, shape, experts), bank_of(REFERENCE, shape, experts)
    tolerance = 0.1 if rounds_activations(backend) else 1e-4
    for tokens in (0, 1, 4, 45):
        x, slots = noise(tokens, shape.hidden + 1, dtype=dtype)[:, 1:], picks(tokens, 3, 5)
        outs = torch.full((2, tokens, 3, shape.hidden), 7.0)
        assert_close(bank(x, slots, outs[0]), reference(x, slots, outs[1]), atol=tolerance, rtol=0)


@every_isa
@every_dtype
def test_a_row_is_the_same_bit_for_bit_in_any_slot_and_company(isa, dtype):
    experts = [expert(ODD, seed) for seed in range(4)]
    x, slots = noise(19, ODD.hidden), picks(19, 2, 4).abs()
    together = bank_of(native(isa, dtype), ODD, experts)(x, slots)
    small, apart = native(isa, dtype, threads=1).expert_bank(ODD, 1), torch.empty_like(together)
    for number, weights in enumerate(experts):
        small.load(0, weights)
        for t in range(len(x)):
            small(x[t, None], (slots[t, None] == number).int() - 1, apart[t, None])
    assert torch.equal(apart, together)


def test_a_long_prompt_is_taken_in_waves():
    shape = ExpertShape(1, 4096)
    bank = bank_of(native("portable"), shape, [expert(shape, seed) for seed in range(3)])
    x, slots = noise(600, 1), picks(600, 2, 3).abs()
    halves = [bank(x[part], slots[part]) for part in (slice(300), slice(300, None))]
    assert torch.equal(bank(x, slots), torch.cat(halves))


@every_dtype
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_an_expert_loads_from_any_dtype_and_strides(dtype, stored):
    shape, backend = ExpertShape(33, 21), native("portable", dtype)
    fused, down = noise(33, 42).to(stored), noise(33, 22, seed=1).to(stored)
    views = Expert(fused[:, 0::2].T, fused[:, 1::2].T, down[:, 1:])
    plain = Expert(*(matrix.to(dtype).contiguous() for matrix in views[:3]))
    out = bank_of(backend, shape, [views, plain])(noise(1, 33), torch.tensor([[0, 1]]).int())
    assert torch.equal(out[0, 0], out[0, 1])


def test_every_float16_is_widened_exactly():
    weight = torch.arange(-(2**15), 2**15).short().view(torch.float16)[:, None]
    rows = native("portable").vocabulary(weight).embed(torch.arange(len(weight)))
    assert_close(rows, weight.float(), atol=0, rtol=0, equal_nan=True)


@every_isa
@pytest.mark.parametrize(
    ("width", "router"),
    [
        (1, Router(1, 1, normalize=False)),
        (5, Router(5, 5, normalize=True)),
        (17, Router(16, 1, normalize=False, bias=noise(17, seed=1) / 20)),
        (131, Router(120, 10, normalize=True)),
        (9, Router(8, 3, normalize=True, held=range(2, 6))),
    ],
)
def test_routing_matches_the_reference_with_ties_and_nan(isa, width, router):
    logits = noise(60, width + 1)[:, 1:]
    logits[:20].round_()
    logits[20, 0] = torch.nan
    assert_close(native(isa).route(logits, router), REFERENCE.route(logits, router), equal_nan=True)


@every_isa
@pytest.mark.parametrize(
    ("scoring", "groups", "top_groups"),
    [("sigmoid", 1, 1), ("sigmoid", 7, 3), ("sigmoid", 21, 2), ("sqrtsoftplus", 1, 1)],
)
def test_other_scores_and_groups_match_the_reference(isa, scoring, groups, top_groups):
    logits, bias = noise(60, 42) * 3, noise(42, seed=1) / 4 - 1
    logits[0], logits[1] = -200, logits[1] - 12
    router = Router(42, 4, True, bias, None, noise(42), scoring, groups, top_groups)
    assert_close(native(isa).route(logits, router), REFERENCE.route(logits, router))
    assert native(isa).route(logits * torch.nan, router).experts.unique().tolist() == [0, 1, 2, 3]


@every_isa
@pytest.mark.parametrize("tokens", [1, 37])
def test_a_router_keeps_float32_in_a_bfloat16_model(isa, tokens):
    x, weight = noise(tokens, 71), noise(45, 71, seed=1)
    assert_close(native(isa, torch.bfloat16).float32_linear(weight)(x), x @ weight.T)


@every_isa
def test_mixing_ignores_what_lies_in_rows_of_no_expert(isa):
    routing, outputs = Routing(picks(30, 3, 2), noise(30, 3)), noise(30, 3, 37, seed=1)
    outputs[routing.experts == NO_EXPERT] = torch.nan
    assert_close(native(isa).mix_experts(outputs, routing), REFERENCE.mix_experts(outputs, routing))


@every_dtype
def test_a_slot_is_the_size_of_its_weights(dtype):
    assert native("portable", dtype).expert_bytes(SHAPES[1]) == 3 * 64 * 32 * dtype.itemsize


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda bank: bank(noise(1, 33), torch.tensor([[2]]).int()), "slot 2 is out of range"),
        (lambda bank: bank(noise(1, 33), torch.tensor([[-2]]).int()), "slot -2 is out of range"),
        (lambda bank: bank(noise(1, 33), picks(1, 2, 2), noise(1, 1, 33)), "out must be"),
        (lambda bank: bank.load(-1, expert(ODD, 0)), "slot -1 is out of range"),
        (lambda bank: bank.load(0, expert(SHAPES[1], 0)), r"gate must be \[21, 33\]"),
        (lambda bank: bank.load(0, expert(ODD, 0)._replace(biases=None)), "must have biases"),
    ],
)
def test_a_wrong_slot_or_shape_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(native("portable").expert_bank(ODD, 2))


@every_dtype
@arm_cases((test_a_bank_matches_the_reference_and_skips_rows_of_no_expert, ODD))
def test_in_each_dtype_on_arm(check, arguments, dtype):
    check(ARM, dtype, *arguments)


@arm_cases(
    (test_routing_matches_the_reference_with_ties_and_nan, 131, Router(120, 10, True)),
    (test_mixing_ignores_what_lies_in_rows_of_no_expert,),
)
def test_on_arm(check, arguments):
    check(ARM, *arguments)
