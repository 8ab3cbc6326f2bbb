from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.state import PagedKV, SequenceMetadata
from tests.kernels.cpu.support import (
    SHAPES,
    SMALL,
    assert_matches_reference,
    assert_sharing_changes_nothing,
    attend,
    run,
    sequences,
)
from tests.kernels.native_backends import (
    ARM,
    REFERENCE,
    arm_cases,
    every_dtype,
    every_isa,
    native,
)


@pytest.mark.parametrize("shape", SHAPES, ids=lambda s: f"{s.heads}-{s.kv_heads}-{s.head_dim}")
@every_isa
@every_dtype
def test_mixed_steps_match_the_reference(isa, dtype, shape):
    steps = [(1, 15, 0), (1, 1, 33), (1, 1, 94), (14, 0, 1), (1, 2, 1), (0, 1, 12)]
    assert_matches_reference(native(isa, dtype), shape, steps)


@every_isa
@every_dtype
def test_a_long_context_split_over_threads_matches_the_reference(isa, dtype):
    steps = [(767, 5), (1, 0), (1, 1), (248, 0), (11, 1), (1, 1)]
    assert_matches_reference(native(isa, dtype), SMALL, steps)


@pytest.mark.parametrize("window", [None, 150, 550])
@every_isa
def test_tokens_of_an_image_see_all_of_it_across_blocks_of_keys(isa, window):
    shape = replace(SMALL, window=window, bidirectional=True)
    [fused] = sequences(shape, [805], torch.float32)
    tokens = [1] * 200 + [-1] * 330 + [1] + [-1] * 259 + [1] * 10 + [-1] * 4 + [1]
    spans = [SequenceMetadata(0, 800, range(50), range(50)), SequenceMetadata(0, 5, [50], [50])]

    def attended(backend, embeddings):
        cache = backend.allocate(shape, 51)
        cache.data.fill_(torch.nan)
        plan = backend.inputs(ForwardBatch(tokens, spans, [], embeddings=embeddings), [cache]).plan
        return plan.attend(*fused.split([6, 2, 2], dim=1), cache)

    expected = attended(REFERENCE, torch.ones(1, 1))
    assert_close(attended(native(isa), torch.ones(1, 1)), expected, atol=1e-5, rtol=1e-5)
    causal = (attended(REFERENCE, None) - expected).abs().amax(1) < 1e-5
    assert causal.tolist() == [max(pair) > 0 for pair in zip(tokens, [*tokens[1:], 1], strict=True)]


@every_isa
@every_dtype
def test_scores_far_apart_do_not_overflow(isa, dtype):
    assert_matches_reference(native(isa, dtype), PagedKV(2, 1, 1, scale=64.0), [(300,), (1,)])


@pytest.mark.parametrize("window", [None, 150, 550])
@every_isa
@every_dtype
def test_result_does_not_depend_on_chunks_batch_or_threads(isa, dtype, window):
    shape = replace(SMALL, window=window)
    inputs = sequences(shape, [800, 30], dtype)
    [whole] = attend(native(isa, dtype, threads=1), shape, inputs[:1], [(800,)])
    steps = [(255, 3), (1, 1), (1, 0), (532, 20), (1, 0), (9, 5), (1, 1)]
    assert torch.equal(attend(native(isa, dtype), shape, inputs, steps)[0], whole)


@every_isa
@every_dtype
def test_nan_reaches_neither_other_sequences_nor_earlier_tokens(isa, dtype):
    backend, steps = native(isa, dtype), [(5, 20, 3), (1, 1, 1)]
    inputs = sequences(SMALL, [6, 21, 4], dtype)
    expected = attend(backend, SMALL, inputs, steps)
    inputs[1][7, SMALL.heads :] = torch.nan
    expected[1][7:] = torch.nan
    assert_close(attend(backend, SMALL, inputs, steps), expected, atol=0, rtol=0, equal_nan=True)


@every_isa
@every_dtype
def test_a_span_reads_a_page_that_a_later_span_fills_in_the_same_step(isa, dtype):
    backend = native(isa, dtype)
    [fused] = sequences(SMALL, [21], dtype)
    [expected] = attend(backend, SMALL, [fused], [(21,)])
    spans = [SequenceMetadata(16, 5, [1, 0]), SequenceMetadata(0, 16, [1])]
    attended = run(backend, backend.allocate(SMALL, 2), spans, fused.roll(5, 0))
    assert_close(attended, expected.roll(5, 0))


@every_isa
@every_dtype
def test_sequences_that_share_pages_get_what_each_would_alone(isa, dtype):
    assert_sharing_changes_nothing(native(isa, dtype))


@pytest.mark.parametrize("window", [None, 1, 2, 7, 16, 129, 260])
@every_isa
@every_dtype
def test_windows_and_sinks_match_the_reference(isa, dtype, window):
    shape = PagedKV(4, 2, 10, scale=0.3, window=window, sinks=window != 7)
    steps = [(1, 3), (140, 1), (1, 1), (255, 20), (1, 0), (3, 1), (1, 1)]
    assert_matches_reference(native(isa, dtype), shape, steps)


@every_isa
@every_dtype
def test_nan_leaves_with_the_window(isa, dtype):
    backend, shape, steps = native(isa, dtype), PagedKV(1, 1, 8, 0.3, window=5), [(30,), (1,)]
    inputs = sequences(shape, [31], dtype)
    expected = attend(backend, shape, inputs, steps)
    inputs[0][7, 1:] = torch.nan
    expected[0][7:12] = torch.nan
    assert_close(attend(backend, shape, inputs, steps), expected, atol=0, rtol=0, equal_nan=True)


@every_dtype
@arm_cases(
    (test_mixed_steps_match_the_reference, SHAPES[3]),
    (test_windows_and_sinks_match_the_reference, 16),
)
def test_on_arm(check, arguments, dtype):
    check(ARM, dtype, *arguments)
