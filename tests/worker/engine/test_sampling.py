import math

import pytest
import torch

from tests.worker.engine.support import draw, sequence


def test_penalties_and_bias_change_only_their_own_row():
    settings = [
        {"repetition_penalty": 2.0},
        {"presence_penalty": 0.5, "frequency_penalty": 1.0, "logit_bias": {2: 10, 3: -1}},
        {},
    ]
    sequences = [sequence([0], sampling=sampling) for sampling in settings]
    for generated in ([1, 2], [2]):
        for each in sequences:
            each.tokens += generated
        logits = torch.tensor([[4.0, -4.0, 2.0, 1.0]] * 3)
        drawn = draw(logits, sequences)
    assert logits.tolist() == [[2, -8, 1, 1], [4, -5.5, 9.5, 0], [4, -4, 2, 1]]
    assert [token for token, _ in drawn] == [0, 2, 0]


def test_scores_are_those_of_the_model_before_a_ban_or_bias():
    banning = sequence([0], banned=[0], logprobs=4, sampling={"logit_bias": {2: 50}})
    ((token, score),) = draw(torch.tensor([[0.5, 0.3, 0.2, 0.0]]).log(), [banning])
    assert (token, score.chosen.rank) == (2, 3)
    assert score.chosen.logprob == pytest.approx(math.log(0.2))
    assert [(top.token, top.rank) for top in score.top] == [(0, 1), (1, 2), (2, 3), (3, 4)]
    assert score.top[-1].logprob == -9999


def test_ban_holds_only_in_its_own_row_even_of_logits_that_are_a_view():
    logits = torch.tensor([[1.0, 2.0, 3.0, 9.0]] * 3)[:, :3]
    sequences = [sequence([0], banned=banned) for banned in ([2], [], [1, 2])]
    assert [token for token, _ in draw(logits, sequences)] == [1, 2, 0]


def test_vanishing_temperature_is_greedy():
    cold = sequence([0], sampling={"temperature": 1e-300})
    assert draw(torch.tensor([[0.0, 1.0, 0.5]]), [cold]) == [(1, None)]


def test_draws_of_a_stored_job_never_change():
    seeded = sequence([0], sampling={"temperature": 1.0, "seed": 2**64 - 1}, choice=1)
    for _ in range(6):
        seeded.tokens.append(draw(torch.zeros(1, 1000), [seeded])[0][0])
    assert seeded.tokens[1:] == [419, 699, 189, 115, 922, 913]
