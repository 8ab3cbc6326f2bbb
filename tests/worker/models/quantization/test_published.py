"""The layouts of the large models' releases, against transformers on the dequantized weights."""

import pytest
import torch

from tailrace.worker.models.checkpoint import Checkpoint
from tests.support.published import LAYOUTS, published_checkpoint
from tests.worker.models.running import (
    cpu_backend,
    edit_weights,
    expected_logits,
    our_logits,
    random_tokens,
)

SEQUENCES = random_tokens(21)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_release_gives_the_logits_of_its_dequantized_weights(plain, tmp_path, layout):
    folder = published_checkpoint(plain("qwen3_5_moe"), tmp_path / "a", layout, tmp_path / "twin")
    assert Checkpoint.open(str(folder)).weights.packed
    actual = our_logits(folder, cpu_backend("native"), SEQUENCES)
    expected = expected_logits(tmp_path / "twin", SEQUENCES)
    torch.testing.assert_close(actual, expected, atol=5e-4, rtol=0)


def test_drafting_layer_may_keep_the_fp8_blocks_of_the_release_that_was_converted(plain, tmp_path):
    folder = published_checkpoint(plain("llama"), tmp_path / "a", "nvfp4", tmp_path / "twin")
    expected = our_logits(folder, cpu_backend("native"), SEQUENCES)
    with edit_weights(folder) as tensors:
        name = "model.layers.1.mlp.up_proj.weight"
        tensors[name] = torch.zeros(256, 256).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.ones(2, 2)
    overrides = {"num_nextn_predict_layers": 1}
    actual = our_logits(folder, cpu_backend("native"), SEQUENCES, overrides=overrides)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
