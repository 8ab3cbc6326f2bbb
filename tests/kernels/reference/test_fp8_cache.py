from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tailrace.kernels.interface.state import PagedKV
from tailrace.kernels.reference.backend import ReferenceBackend
from tests.kernels.cpu.support import SMALL, attend, sequences
from tests.kernels.native_backends import REFERENCE
from tests.support.checkpoints import tiny_checkpoint
from tests.worker.models.running import edit_weights, our_logits, random_tokens

IN_FP8 = ReferenceBackend(torch.device("cpu"), torch.float32, torch.float8_e4m3fn)


def test_a_page_takes_a_byte_for_each_element_and_four_for_each_head():
    shape = PagedKV(32, 8, 128, scale=0.1)
    page = IN_FP8.allocate(shape, 1)
    assert IN_FP8.page_bytes(shape) == page.data.nbytes + page.scales.nbytes == 2 * 16 * 8 * 132


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
@pytest.mark.parametrize("shape", [SMALL, replace(SMALL, window=21, sinks=True)])
def test_keys_and_values_of_any_size_are_rounded_to_a_few_percent(shape, size):
    inputs, steps = sequences(shape, [19, 38], torch.float32), [(1, 15), (1, 1), (17, 22)]
    for x in inputs:
        x[:, : shape.heads] /= size
        x[:, shape.heads :] *= size
    exact, rounded = (torch.cat(attend(each, shape, inputs, steps)) for each in (REFERENCE, IN_FP8))
    assert 0.01 < (rounded - exact).norm() / exact.norm() < 0.05


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("head", [1, 2], ids=["key", "value"])
def test_what_is_not_finite_spoils_the_tokens_after_it_and_no_other_sequence(poison, head):
    shape, steps = PagedKV(1, 1, 8, 0.3), [(8, 8), (1, 1)]
    inputs = sequences(shape, [9, 9], torch.float32)
    expected = attend(IN_FP8, shape, inputs, steps)
    inputs[0][7, head, 3] = poison
    spoilt, other = attend(IN_FP8, shape, inputs, steps)
    assert spoilt[7:].isnan().all()
    assert torch.equal(other, expected[1])


def test_a_checkpoints_own_scales_change_nothing(tmp_path):
    folder, tokens = tiny_checkpoint(tmp_path), random_tokens(9)
    expected = our_logits(folder, IN_FP8, tokens)
    with edit_weights(folder) as tensors:
        tensors |= {f"model.layers.0.self_attn.{x}_scale": torch.tensor(0.03) for x in "kv"}
    assert_close(our_logits(folder, IN_FP8, tokens), expected, atol=0, rtol=0)
