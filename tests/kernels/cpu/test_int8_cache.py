from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tailrace.kernels.interface.state import PagedKV
from tailrace.kernels.reference.backend import ReferenceBackend
from tests.kernels.cpu.support import (
    SHAPES,
    SMALL,
    assert_sharing_changes_nothing,
    attend,
    sequences,
)
from tests.kernels.native_backends import ARM, REFERENCE, arm_cases, every_isa, native

IN_BYTES = ReferenceBackend(torch.device("cpu"), torch.float32, torch.int8)


def test_a_large_element_in_every_key_costs_little_precision():
    shape, steps = PagedKV(2, 1, 64, scale=0.125), [(60,)]
    [fused] = sequences(shape, [60], torch.float32)
    fused[:, 2, 5] += 30
    [exact], [rounded] = (attend(each, shape, [fused], steps) for each in (REFERENCE, IN_BYTES))
    assert 0 < (rounded - exact).norm() / exact.norm() < 0.02


def test_a_page_takes_little_over_half_the_memory():
    shape = PagedKV(32, 8, 128, scale=0.1)
    for backend in (IN_BYTES, native("portable", int8_cache=True)):
        assert backend.page_bytes(shape) == backend.allocate(shape, 1).data.nbytes
        assert backend.page_bytes(shape) == 2 * 16 * 8 * (128 + 4)


@every_isa
@pytest.mark.parametrize("shape", [*SHAPES[:4], replace(SMALL, window=21, sinks=True)])
def test_native_matches_the_reference(isa, shape):
    steps = [(1, 15), (1, 1), (2, 118), (14, 1), (1, 3)]
    inputs = sequences(shape, [19, 138], torch.float32)
    # Sums of these are exact, so both round the same numbers.
    inputs = [(x * 64).round() / 64 for x in inputs]
    inputs[0][3] = 0
    actual = attend(native(isa, int8_cache=True), shape, inputs, steps)
    assert_close(actual, attend(IN_BYTES, shape, inputs, steps), atol=1e-5, rtol=1e-5)


@every_isa
def test_result_does_not_depend_on_chunks_batch_threads_or_dtype(isa):
    inputs = sequences(SMALL, [270, 9], torch.float32)
    [whole] = attend(native(isa, threads=1, int8_cache=True), SMALL, inputs[:1], [(270,)])
    steps = [(127, 3), (1, 1), (1, 0), (135, 4), (5, 0), (1, 1)]
    backend = native(isa, torch.bfloat16, int8_cache=True)
    assert torch.equal(attend(backend, SMALL, inputs, steps)[0], whole)


@every_isa
def test_sequences_that_share_pages_get_what_each_would_alone(isa):
    assert_sharing_changes_nothing(native(isa, int8_cache=True))


@every_isa
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("head", [1, 2], ids=["key", "value"])
def test_what_is_not_finite_spoils_only_the_tokens_that_see_it(isa, poison, head):
    backend, shape = native(isa, int8_cache=True), PagedKV(1, 1, 8, 0.3, window=5)
    inputs = sequences(shape, [31], torch.float32)
    expected = attend(backend, shape, inputs, [(30,), (1,)])
    inputs[0][7, head, 3] = poison
    expected[0][7:12] = torch.nan
    actual = attend(backend, shape, inputs, [(30,), (1,)])
    assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


@arm_cases((test_native_matches_the_reference, replace(SMALL, window=21, sinks=True)))
def test_on_arm(check, arguments):
    check(ARM, *arguments)
