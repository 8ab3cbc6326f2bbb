"""Models that transformers has no code for, though they are made of layers that it has."""

import pytest
import torch

from tailrace.protocol.errors import SetupError
from tailrace.worker.models.checkpoint import Checkpoint
from tests.support.checkpoints import tiny_checkpoint
from tests.support.published import published_checkpoint
from tests.worker.models.families.support import SEQUENCES, assert_same
from tests.worker.models.running import (
    cpu_backend,
    edit_config,
    edit_weights,
    expected_logits,
    our_logits,
)


def test_mimo_is_qwen2_with_a_drafting_layer_that_stays_unread(tmp_path):
    expected = expected_logits(tiny_checkpoint(tmp_path, "qwen2"), SEQUENCES)
    with edit_config(tmp_path) as config:
        config |= {"architectures": ["MiMoForCausalLM"], "model_type": "mimo"}
        config |= {"attention_bias": True, "num_nextn_predict_layers": 1}
    with edit_weights(tmp_path) as tensors:
        tensors["model.mtp_layers.0.input_proj.weight"] = torch.ones(64, 128)
    assert_same(our_logits(tmp_path, cpu_backend("native"), SEQUENCES), expected)


def test_llama_nemotron_in_fp8_keeps_pages_only_for_the_layers_that_attend(tmp_path):
    plain, twin = tiny_checkpoint(tmp_path / "plain", "nemotron-nas"), tmp_path / "twin"
    folder = published_checkpoint(plain, tmp_path / "fp8", "fp8-tensors", twin)
    with edit_config(folder) as config:
        config |= {"intermediate_size": None, "num_key_value_heads": None}
    assert [x.kv_heads for x in Checkpoint.open(str(folder)).shapes] == [2, 1]
    actual = our_logits(folder, cpu_backend("native"), SEQUENCES)
    assert_same(actual, expected_logits(twin, SEQUENCES))


@pytest.mark.parametrize("change", [{"replace_with_linear": True}, {"window_length": 8}])
def test_llama_nemotron_with_another_kind_of_block_does_not_run_natively(tmp_path, change):
    with edit_config(tiny_checkpoint(tmp_path, "nemotron-nas")) as config:
        config["block_configs"][0]["attention"] |= change
    with pytest.raises(SetupError, match="linear, sparse, windowed"):
        Checkpoint.open(str(tmp_path))
