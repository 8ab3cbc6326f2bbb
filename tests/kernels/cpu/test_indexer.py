import pytest
import torch

from tailrace.kernels.interface.state import NO_ENTRY, SequenceMetadata
from tailrace.kernels.reference.latent import cached_entries
from tests.kernels.indexer import indexing
from tests.kernels.native_backends import ARM, arm_cases, every_dtype, every_isa, native, noise

PARTS = [(1100, 3), (0, 50), (61, 1)]


def with_activations(operands):
    return operands._replace(q=operands.q.float(), weights=operands.weights.float())


@pytest.mark.parametrize("stride", [1, 4])
def test_reference_keeps_the_best_that_a_token_sees_and_the_first_of_equals(stride):
    operands, count, ties = indexing([(0, 60)], 2, 3, stride), 7, 0
    keys, _ = cached_entries(operands.spans[0], operands.cache, 16)
    for position, chosen in enumerate(operands.expected(count).tolist()):
        products = operands.q[position] @ keys[: (position + 1) // stride].T
        scores = (operands.weights[position] @ products.relu()).tolist()
        order = sorted(range(len(scores)), key=lambda entry: (-scores[entry], entry))
        assert chosen == (sorted(order[:count]) + [NO_ENTRY] * count)[:count]
        ties += len(order) > count and scores[order[count]] == scores[order[count - 1]]
    assert ties > 5


@pytest.mark.parametrize(("heads", "width", "stride"), [(35, 21, 1), (2, 3, 4), (32, 16, 32)])
@every_isa
@every_dtype
def test_choice_equals_the_reference(isa, dtype, heads, width, stride):
    operands = with_activations(indexing(PARTS, heads, width, stride, dtype))
    assert torch.equal(operands.chosen_by(native(isa, dtype), 9), operands.expected(9))


@every_isa
def test_nan_is_chosen_first_and_leaves_every_choice_in_range(isa):
    operands = indexing(PARTS, 4, 8)
    operands.spoil_key(0, 700)
    operands.q[-1] = torch.nan
    chosen = operands.chosen_by(native(isa), 5)
    assert torch.equal(chosen, operands.expected(5))
    assert 700 in chosen[0]
    assert chosen[-1].tolist() == [0, 1, 2, 3, 4]


def test_tokens_that_take_turns_choose_as_they_would_alone():
    operands = indexing([(9000, 500)], 4, 8)._replace(q=noise(500, 4, 8))
    backend, [span] = native("portable"), operands.spans
    together = operands.chosen_by(backend, 64)
    for token in (0, 240, 499):
        own = span._replace(start=span.start + token, length=1)
        alone = operands._make([[own], *(x[token, None] for x in operands[1:3]), operands.cache])
        assert torch.equal(alone.chosen_by(native("portable", threads=1), 64)[0], together[token])


def test_page_outside_the_cache_is_refused():
    operands = indexing([(20, 1)], 2, 4)._replace(spans=[SequenceMetadata(20, 1, [0, 2])])
    with pytest.raises(ValueError, match="page 2 is out of range"):
        operands.chosen_by(native("portable"), 4)


@arm_cases((test_choice_equals_the_reference, torch.bfloat16, 18, 6, 4))
def test_on_arm(check, arguments):
    check(ARM, *arguments)
