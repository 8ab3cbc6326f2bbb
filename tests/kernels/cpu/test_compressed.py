"""The compressor, hyper-connections, and the other operations of DeepSeek V4."""

import pytest
import torch
from torch.testing import assert_close

from tailrace.kernels.interface.backend import HyperConnection
from tailrace.kernels.interface.experts import Router
from tailrace.kernels.interface.state import NOWHERE, Recurrent, SequenceMetadata
from tests.kernels.native_backends import ARM, REFERENCE, arm_cases, every_isa, native, noise
from tests.support import compression

ROUTER = Router(11, 3, True, held=range(2, 9), scales=noise(11), scoring="sqrtsoftplus")
TABLE = torch.tensor([[0, 10, 4], [3, 3, 8], [9, 2, 1]], dtype=torch.int32)


def compressed(backend, operands):
    def compress(spans, *arguments):
        return backend.plan(spans, arguments[-1:]).compress(*arguments)

    return compression.in_steps(backend, compress, *operands)


@pytest.mark.parametrize("size", compression.SIZES)
def test_reference_compresses_by_the_definition(size):
    operands = compression.operands(*size)
    rows, positions = compressed(REFERENCE, operands)
    assert_close(rows, compression.whole(*operands)[positions])


@every_isa
@pytest.mark.parametrize("size", compression.SIZES)
def test_entries_are_the_same_however_a_sequence_is_cut(isa, size):
    backend, operands = native(isa), compression.operands(*size)
    cache = backend.allocate(Recurrent.of_compressor(*size[1:]), 1)
    plan = backend.plan([SequenceMetadata(0, compression.LENGTH, (), (), NOWHERE, 0)], [cache])
    at_once = plan.compress(*operands, torch.arange(compression.LENGTH), cache)
    assert_close(at_once, compression.whole(*operands))
    rows, positions = compressed(backend, operands)
    assert torch.equal(rows, at_once[positions])


@pytest.mark.parametrize("kernels", ["reference", "native"])
def test_nan_stays_with_the_entries_that_take_it_in(kernels):
    values, gates, bias = compression.operands(4, 2, 8)
    gates[17] = torch.nan
    backend = REFERENCE if kernels == "reference" else native("portable")
    rows, positions = compressed(backend, (values, gates, bias))
    assert set(positions[rows.isnan().any(1)].tolist()) == {19, 23}


@every_isa
@pytest.mark.parametrize(("count", "width"), [(4, 64), (3, 37)])
def test_streams_collapse_and_expand_as_in_the_reference(isa, count, width):
    streams, logits = noise(5, count, width + 1)[..., 1:], count * (count + 2)
    products = 3 * noise(5, logits, seed=1)
    products[0, -1] = 300
    connection = HyperConnection(noise(logits, seed=2), noise(logits, seed=3), 1e-3, 1e-2, 3)
    x, mixing = REFERENCE.collapse_streams(streams, products, connection)
    assert_close(native(isa).collapse_streams(streams, products, connection), (x, mixing))
    expected = REFERENCE.expand_streams(x, streams, mixing)
    assert_close(native(isa).expand_streams(x, streams, mixing), expected)


@every_isa
def test_pairs_turn_as_in_the_reference_and_back(isa):
    angles, positions = noise(9, 11), torch.tensor([0, 2, 3, 11])
    table, before = torch.cat([angles.cos(), angles.sin()], dim=1), noise(4, 3, 30)
    ours, theirs = before.clone(), before.clone()
    native(isa).rope_pairs(ours[:, 1:], positions, table, lag=3)
    REFERENCE.rope_pairs(theirs[:, 1:], positions, table, lag=3)
    assert_close(ours, theirs)
    assert (ours != before).nonzero().amin(0).tolist() == [0, 1, 8]
    native(isa).rope_pairs(ours[:, 1:], positions, table, lag=3, inverse=True)
    assert_close(ours, before)


@every_isa
def test_tokens_take_the_experts_that_their_table_lists(isa):
    operands = noise(4, 11), torch.tensor([2, 0, 1, 2]), TABLE, ROUTER
    routing = native(isa).route_by_token(*operands)
    assert routing.experts.tolist() == [[-1, 0, -1], [-1, -1, 2], [1, 1, 6], [-1, 0, -1]]
    assert_close(routing, REFERENCE.route_by_token(*operands))


@pytest.mark.parametrize(("token", "shift", "message"), [(3, 0, "token 3"), (0, 1, "expert 11")])
def test_token_or_expert_out_of_range_is_named(token, shift, message):
    with pytest.raises(ValueError, match=message):
        native("portable").route_by_token(
            noise(1, 11), torch.tensor([token]), TABLE + shift, ROUTER
        )


@every_isa
def test_clamp_lets_nan_through(isa):
    x = noise(3, 21)
    x[1, 2] = torch.nan
    for low in (-0.5, -torch.inf):
        assert_close(native(isa).clamp(x, low, 0.5), x.clamp(low, 0.5), equal_nan=True)


@arm_cases(
    (test_entries_are_the_same_however_a_sequence_is_cut, (4, 2, 70)),
    (test_streams_collapse_and_expand_as_in_the_reference, 3, 37),
    (test_pairs_turn_as_in_the_reference_and_back,),
)
def test_on_arm(check, arguments):
    check(ARM, *arguments)
