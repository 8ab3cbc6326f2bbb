import random

import pytest

from tailrace.worker.engine.speculation.proposer import NgramProposer
from tests.worker.engine.support import sequence


def draft(proposer, asked, count=4):
    return proposer.propose({asked: count})[asked] if proposer.odds(asked) else None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("abcdefg-xbcQRST-abc", "defg"),  # The longest match.
        ("abWXYZ-abQRST+ab", "QRST"),  # The latest of equal ones.
        ("xyzxyzxy", "zxyz"),  # A loop.
        ("abcdef", None),
        ("a", None),
    ],
)
def test_draft_is_what_followed_the_best_match(text, expected):
    found = draft(NgramProposer(), sequence(text.encode()))
    assert (found and bytes(found).decode()) == expected


def test_ids_that_are_no_characters_match_like_any_other():
    ids = [0xD800, 0, 200_000, 0xDC00]
    assert draft(NgramProposer(), sequence([*ids, 5, *ids[:2]]), 3) == [*ids[2:], 5]


def test_copy_is_found_again_after_an_edit():
    proposer, asked = NgramProposer(), sequence(range(100))
    for token in [*range(40), 500, 41, 42]:
        proposer.odds(asked)
        asked.tokens.append(token)
    assert draft(proposer, asked) == [43, 44, 45, 46]


def test_odds_follow_how_a_sequence_has_behaved_even_with_nothing_drafted():
    proposer, rng = NgramProposer(), random.Random(0)
    prompt = rng.choices(range(12), k=200)
    copying, rambling = sequence(prompt), sequence(prompt)
    promised = {copying: 0.0, rambling: 0.0}
    for token in prompt[:150]:
        copying.tokens.append(token)
        rambling.tokens.append(rng.randrange(12))
        for asked in promised:
            promised[asked] += 0.05 * (sum(proposer.odds(asked)) - promised[asked])
    assert promised[copying] > 20
    assert promised[rambling] < 0.5
