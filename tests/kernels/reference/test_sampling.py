import math
import random

import pytest
import torch

from tailrace.kernels.cpu.backend import instruction_sets
from tailrace.kernels.interface.sampling import NO_TOKEN, Draw
from tailrace.kernels.reference import sampling
from tests.kernels.native_backends import ARM, arm_cases, every_isa, native, noise

CHANCES = [0.1, 0.4, 0.05, 0.25, 0.2]
LOGITS = torch.tensor(CHANCES).log()


@pytest.fixture(params=["definition", "native"])
def sample(request):
    if request.param == "native":
        return native(instruction_sets()[0]).sample
    return sampling.sample


def keys(count):
    generator = random.Random(0)
    return [generator.getrandbits(64) for _ in range(count)]


def draw_many(sample, logits, count=600, **fields):
    fields.setdefault("temperature", 1.0)
    return sample(logits.expand(count, -1), [Draw(key, **fields) for key in keys(count)])


def test_greedy_takes_the_first_of_the_highest(sample):
    logits = torch.zeros(1, 700)
    logits[0, [301, 302, 650]] = 1
    assert sample(logits, [Draw(key=1)]) == [301]


@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, [chance**2 for chance in CHANCES]),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
    ],
)
def test_tokens_come_with_their_probabilities(sample, fields, weights):
    count = 8000
    tokens = draw_many(sample, LOGITS, count, **fields)
    for token, weight in enumerate(weights):
        chance = weight / sum(weights)
        spread = math.sqrt(count * chance * (1 - chance))
        assert abs(tokens.count(token) - count * chance) <= 4 * spread


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"top_k": 1}, {1}),
        ({"top_k": 3}, {1, 3, 4}),
        ({"top_k": 2**70}, {0, 1, 2, 3, 4}),
        ({"top_p": 0.0}, {1}),
        ({"top_p": 0.5}, {1, 3}),
        ({"top_p": 0.9}, {0, 1, 3, 4}),
        ({"top_k": 3, "top_p": 0.7}, {1, 3}),  # Of the three's mass, the best two hold 76%.
        ({"min_p": 0.45}, {1, 3, 4}),
        ({"min_p": 1.0}, {1}),
        ({"min_p": 0.45, "top_p": 0.7}, {1, 3, 4}),  # Min-p does not shrink top-p's total.
        ({"min_p": 0.45, "temperature": 0.5}, {1}),
        ({"temperature": 1e-30}, {1}),
    ],
    ids=str,
)
def test_filters_keep_exactly_these_tokens(sample, fields, kept):
    assert set(draw_many(sample, LOGITS, **fields)) == kept


@pytest.mark.parametrize("fields", [{"top_k": 2}, {"top_p": 0.5}], ids=str)
def test_equal_logits_are_kept_together(sample, fields):
    assert set(draw_many(sample, torch.tensor([1.0, 2.0, 1.0, 0.0, 1.0]), **fields)) == {0, 1, 2, 4}


@pytest.mark.parametrize("fields", [{}, {"top_k": 3}, {"top_p": 0.999}], ids=str)
def test_a_masked_token_is_never_drawn(sample, fields):
    logits = torch.tensor([-torch.inf, 0, -torch.inf, 1, -torch.inf])
    assert set(draw_many(sample, logits, temperature=100.0, **fields)) == {1, 3}


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_an_unusable_row_gives_no_token_and_spares_the_others(sample, temperature):
    logits = noise(5, 300)
    draws = [Draw(key, temperature, top_p=0.9) for key in keys(5)]
    first, *_, last = sample(logits, draws)
    logits[1, 299], logits[2, 130], logits[3] = torch.nan, torch.inf, -torch.inf
    assert sample(logits, draws) == [first, NO_TOKEN, NO_TOKEN, NO_TOKEN, last]


def test_a_draw_depends_on_its_key_and_not_on_the_batch(sample):
    logits, draws = noise(40, 500), [Draw(key, 1.0, top_p=0.9) for key in keys(40)]
    alone = [sample(row[None], [draw])[0] for row, draw in zip(logits, draws, strict=True)]
    assert sample(logits, draws) == alone
    assert torch.equal(logits, noise(40, 500))


def test_every_bit_of_the_key_counts(sample):
    draws = [Draw(key, 1.0) for key in [0, *(1 << bit for bit in range(64))]]
    plain, *flipped = sample(torch.zeros(65, 4096), draws)
    assert plain not in flipped


def test_the_noise_that_logs_rely_on_does_not_change(sample):
    draws = [Draw(key, 1.0) for key in (0, 1, 2**32, 2**64 - 1)]
    assert sample(torch.zeros(4, 1000), draws) == [913, 912, 438, 620]


def test_no_rows_give_no_tokens(sample):
    assert sample(torch.empty(0, 9), []) == []


@every_isa
@pytest.mark.parametrize(("size", "rows"), [(1, 4), (17, 300), (1001, 300), (49152, 16)])
def test_native_draws_equal_the_definition(isa, size, rows):
    pick = random.Random(size).choice
    draws = [
        Draw(
            key,
            temperature=pick([0.0, 0.3, 0.8, 1.0, 5.0]),
            top_k=pick([0, 0, 1, 7, 50, size // 2, size - 1]),
            top_p=pick([1.0, 0.95, 0.5, 0.01]),
            min_p=pick([0.0, 0.0, 0.05]),
        )
        for key in keys(rows)
    ]
    logits = 3 * noise(rows, size)
    logits[::2] = logits[::2].round()
    logits[::3, 1::2] = -torch.inf
    assert native(isa).sample(logits, draws) == sampling.sample(logits, draws)


@arm_cases((test_native_draws_equal_the_definition, 1001, 60))
def test_on_arm(check, arguments):
    check(ARM, *arguments)
