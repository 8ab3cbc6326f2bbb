"""Each Triton kernel against the reference. Those for packed weights have a file of their own."""

import random
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda import sample as sampler
from tailrace.kernels.cuda.elementwise import gate, rms_norm, rope
from tailrace.kernels.cuda.experts import GroupedExpertBank, group, mix, route
from tailrace.kernels.cuda.rounding import rounded
from tailrace.kernels.interface.experts import (
    NO_EXPERT,
    Clamped,
    Expert,
    ExpertShape,
    Router,
    Routing,
)
from tailrace.kernels.interface.packed import round_to_fp8
from tailrace.kernels.interface.sampling import NO_TOKEN, Draw
from tailrace.kernels.reference import sampling
from tests.kernels.cuda.triton_operands import checks


@pytest.mark.parametrize("size", [(19, 70), (5, 3, 24), (1, 2880), (0, 64)])
@checks("_rms_norm")
def test_norm_equals_the_reference(on, size):
    x, weight = on.view(*size), on.wide(size[-1])
    expected = on.reference.rms_norm(x, weight, 1e-3)
    on.assert_close(rms_norm(x, None, weight, 1e-3, on.dtype), expected)


@pytest.mark.parametrize("wide", [False, True])
def test_norm_adds_to_the_residual_in_place(on, wide):
    x, weight, ours = on.view(19, 70), on.wide(70), (on.wide if wide else on.view)(19, 70)
    theirs = ours.clone()
    expected = on.reference.add_rms_norm(x, theirs, weight, 1e-6)
    on.assert_close((rms_norm(x, ours, weight, 1e-6, on.dtype), ours), (expected, theirs))


def test_norms_twin_is_its_result_in_fp8(on):
    if on.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with 8-bit floats")
    out = rms_norm(on.view(19, 70), on.view(19, 70), on.wide(70), 1e-6, on.dtype, twin=True)
    expected = round_to_fp8(out).unpack()
    out.zero_()
    assert torch.equal(rounded(out).unpack(), expected)


@pytest.mark.parametrize(("half", "by_axis"), [(12, False), (5, False), (5, True)])
@checks("_rope")
def test_rope_equals_the_reference(on, half, by_axis):
    ours, table = on.view(7, 6, 24), on.wide(50, 2 * half)
    theirs, places = ours.clone(), on.integers(0, 50, 7, 3)
    positions, axes = (places, on.integers(0, 3, half)) if by_axis else (places[:, 1], None)
    rope(ours[:, :3], ours[:, 3:5], positions, table, axes)
    on.reference.rope(theirs[:, :3], theirs[:, 3:5], positions, table, axes)
    on.assert_close(ours, theirs)


@pytest.mark.parametrize("activation", ["silu", "sigmoid", "gelu", "gelu_tanh"])
@pytest.mark.parametrize(("size", "by"), [((19, 70), (19, 1)), ((5, 3, 24), (5, 3, 24))])
@checks("_gate")
def test_gate_equals_the_reference(on, activation, size, by):
    x, by = on.view(*size), on.view(*by) * 4
    on.assert_close(gate(x, by, activation), on.reference.gate(x, by, activation))


@pytest.mark.parametrize(
    ("width", "experts", "top_k", "normalize", "biased"),
    [(5, 5, 5, False, False), (130, 130, 3, True, False), (9, 8, 1, False, True)],
)
@checks("_route")
def test_routing_equals_the_reference_ties_included(on, width, experts, top_k, normalize, biased):
    logits = (on.view(37, width) * 2).round()
    router = Router(experts, top_k, normalize, on.wide(width) / 20 if biased else None)
    router = replace(router, scales=on.wide(width) if normalize else None)
    torch.testing.assert_close(route(logits, router), on.reference.route(logits, router))


@pytest.mark.parametrize("held", [range(3), range(3, 5), range(5, 8)], ids=str)
def test_routing_numbers_the_experts_held_and_skips_the_rest(on, held):
    logits, router = on.view(19, 9), Router(8, 3, True, held=held)
    torch.testing.assert_close(route(logits, router), on.reference.route(logits, router))


@pytest.mark.parametrize(
    ("scoring", "groups", "top_groups"),
    [("sigmoid", 1, 1), ("sigmoid", 7, 3), ("sqrtsoftplus", 1, 1)],
)
@checks("_route")
def test_routing_by_other_scores_and_groups_equals_the_reference(on, scoring, groups, top_groups):
    logits, bias = on.wide(9, 42) * 3, on.wide(42) / 4 - 1
    logits[0], logits[1] = -200, logits[1] - 12
    router = Router(42, 4, True, bias, None, on.wide(42), scoring, groups, top_groups)
    torch.testing.assert_close(route(logits, router), on.reference.route(logits, router))
    assert route(logits * torch.nan, router).experts.unique().tolist() == [0, 1, 2, 3]


def test_routing_of_nan_stays_in_range(on):
    routing = route(on.view(2, 5) * torch.nan, Router(5, 2, True))
    assert routing.experts.tolist() == [[0, 1]] * 2
    assert routing.weights.isnan().all()


@checks("_mix")
def test_mix_leaves_out_skipped_picks(on):
    outputs = on.view(19, 3, 70)
    routing = Routing(on.integers(NO_EXPERT, 3, 19, 3).int(), on.wide(19, 3))
    outputs[routing.experts == NO_EXPERT] = torch.nan
    on.assert_close(mix(outputs, routing), on.reference.mix_experts(outputs, routing))


@pytest.mark.parametrize(("picks", "used"), [(1, 9), (7, 9), (64, 1), (4200, 0), (4200, 9)])
@checks("_group")
def test_tiles_hold_each_pick_once_under_its_own_slot(on, picks, used):
    slots = on.integers(NO_EXPERT, used, picks).int()
    order, tiles = (x.tolist() for x in group(slots, 9, 16))
    found = [(pick, slot) for slot, first, end in tiles for pick in order[first:end][:16]]
    assert sorted(found) == [pair for pair in enumerate(slots.tolist()) if pair[1] != NO_EXPERT]


@pytest.mark.parametrize("picks", [5, 4200])
def test_tiles_hold_the_few_picks_that_this_card_serves(on, picks):
    slots = torch.full((picks,), NO_EXPERT, dtype=torch.int32)
    slots[1], slots[-2], slots[-1] = 7, 2, 7
    order, tiles = (x.tolist() for x in group(slots.to(on.device), 9, 16))
    found = [(slot, order[first:end]) for slot, first, end in tiles if first < end]
    assert found == [(2, [picks - 2]), (7, [1, picks - 1])]


def random_expert(on, shape):
    sizes = [(shape.inner, shape.hidden)] * 2 + [(shape.hidden, shape.inner)]
    biases = tuple(on.wide(size[0]) for size in sizes) if shape.bias else None
    gate, up, down = (on.wide(*size).cpu() / size[1] ** 0.5 for size in sizes)
    return Expert(gate if shape.gated else None, up, down, biases)


@pytest.mark.parametrize("tokens", [1, 29, 131])
@pytest.mark.parametrize(
    "shape",
    [
        ExpertShape(144, 48),
        ExpertShape(70, 37, True, Clamped(1.0, 1.702)),
        ExpertShape(40, 21, gated=False),
    ],
    ids=str,
)
@checks("_grouped_product")
def test_experts_equal_the_reference(on, shape, tokens):
    ours, theirs = (
        GroupedExpertBank(shape, 3, on.device, on.dtype),
        on.reference.expert_bank(shape, 3),
    )
    for slot in range(3):
        expert = random_expert(on, shape)
        ours.load(slot, expert)
        theirs.load(slot, expert)
    x, slots = on.view(tokens, shape.hidden), on.integers(NO_EXPERT, 3, tokens, 2).int()
    out = x.new_full((tokens, 2, shape.hidden), torch.nan)
    on.assert_close(ours(x, slots, out.clone()), theirs(x, slots, out))


def test_expert_gives_the_same_bits_in_any_slot_and_any_company(on):
    shape = ExpertShape(144, 48)
    whole, single = (GroupedExpertBank(shape, slots, on.device, on.dtype) for slots in (3, 1))
    x, slots = on.view(9, 144), on.integers(0, 3, 9, 2).int()
    out = None
    for slot in range(3):
        expert = random_expert(on, shape)
        whole.load(slot, expert)
        single.load(0, expert)
        out = single(x, torch.where(slots == slot, 0, NO_EXPERT).int(), out)
    assert torch.equal(out, whole(x, slots))


@checks("_sample")
def test_sampling_equals_its_definition(on, monkeypatch):
    rows, size = (512, 50257) if on.device.type == "cuda" else (48, 300)
    if size < sampler._BLOCK:
        monkeypatch.setattr(sampler, "_BLOCK", 256)
    rng = random.Random(0)
    draws = [
        Draw(
            rng.getrandbits(64),
            rng.choice([0.0, 1e-30, 0.7, 1.0, 2.0, 5.0]),
            rng.choice([0, 0, 1, 5, 40, 10**12]),
            rng.choice([1.0, 1.0, 0.9, 0.3, 0.0]),
            rng.choice([0.0, 0.0, 0.2]),
        )
        for _ in range(rows)
    ]
    logits = on.wide(rows, size) * 3
    logits[::2] = logits[::2].round()
    logits[::3, 9:] = -torch.inf
    assert sampler.sample(logits, draws) == sampling.sample(logits.cpu(), draws)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_row_with_no_valid_token_harms_no_other(on, temperature):
    logits = on.wide(4, 300)
    logits[0, 7], logits[1, 299], logits[2], logits[3, 5] = torch.nan, torch.inf, -torch.inf, 99
    draws = [Draw(1, temperature, 3, 0.5)] * 4
    assert sampler.sample(logits, draws) == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 5]
