"""Qwen3-Next and Qwen3.5, beyond the parity that test_families.py checks."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from structlog.testing import capture_logs

from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.state import NOWHERE, SequenceMetadata
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.interface import Capacity
from tailrace.worker.models.loader import load_model
from tests.support.checkpoints import tiny_checkpoint
from tests.worker.models.families.support import SEQUENCES, assert_same
from tests.worker.models.running import cpu_backend, expected_logits, our_logits, random_tokens


@pytest.fixture(scope="module")
def qwen3_5(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("qwen3_5"), "qwen3_5_text")


def executor(folder, backend, length):
    model = load_model(Checkpoint.open(str(folder)), backend, length)
    return model.executor(Capacity(pages=-(-length // backend.page_size), slots=1), 1)


def test_qwen3_next_config_as_published(tmp_path):
    kinds = ["linear_attention", "full_attention", "linear_attention"]
    tiny_checkpoint(tmp_path, "qwen3_next", layer_types=kinds, rope_theta=5e6)
    expected = expected_logits(tmp_path, SEQUENCES)
    fields = json.loads((tmp_path / "config.json").read_text())
    del fields["layer_types"], fields["rope_parameters"], fields["mlp_only_layers"]
    fields |= {
        "full_attention_interval": 2,
        "partial_rotary_factor": 0.25,
        "rope_scaling": None,
        "rope_theta": 5000000,
        "use_sliding_window": False,
    }
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert_same(our_logits(tmp_path, cpu_backend("reference"), SEQUENCES), expected)


def test_qwen3_5_weights_as_published_load_without_a_warning(tmp_path):
    from transformers import AutoModelForImageTextToText

    tiny_checkpoint(tmp_path, "qwen3_5_moe")
    expected = expected_logits(tmp_path, SEQUENCES)
    assert_same(our_logits(tmp_path, cpu_backend("reference"), SEQUENCES), expected)

    stacked = AutoModelForImageTextToText.from_pretrained(tmp_path).state_dict()
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in stacked
    tensors = {name: tensor.clone() for name, tensor in stacked.items()}
    save_file(tensors | {"mtp.fc.weight": torch.ones(64, 128)}, tmp_path / "model.safetensors")
    with capture_logs() as logs:
        assert_same(our_logits(tmp_path, cpu_backend("reference"), SEQUENCES), expected)
    assert not [entry for entry in logs if entry["log_level"] == "warning"]


@pytest.mark.parametrize("kernels", ["reference", "native"])
def test_given_embeddings_turn_by_time_row_and_column(qwen3_5, kernels):
    from transformers import AutoModelForCausalLM

    generator = torch.Generator().manual_seed(0)
    embeddings = torch.randn(20, 64, generator=generator)
    places = torch.randint(20, (20, 3), generator=generator)
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(qwen3_5)
        expected = model(inputs_embeds=embeddings[None], position_ids=places.T[:, None]).logits[0]
    step = ForwardBatch(
        tokens=[-1 - row for row in range(20)],
        spans=[SequenceMetadata(0, 20, [0, 1], target=0)],
        rows=list(range(20)),
        places=places.flatten().tolist(),
        embeddings=embeddings,
    )
    assert_same(executor(qwen3_5, cpu_backend(kernels), 64)(step), expected)


def test_long_prompt_in_bfloat16_stays_close_to_float32(tmp_path):
    length, chunk = 32768, 2048
    tiny_checkpoint(
        tmp_path,
        "qwen3_5_text",
        num_hidden_layers=2,
        layer_types=["linear_attention"] * 2,
        max_position_embeddings=length,
    )
    # One head of each layer forgets at once, and one never does.
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    for name in tensors:
        if name.endswith("A_log"):
            tensors[name] = torch.tensor([6.0, 0.0, -5.0, -30.0])
    save_file(tensors, tmp_path / "model.safetensors")
    (tokens,) = random_tokens(length)

    def logits(dtype):
        execute = executor(tmp_path, cpu_backend("native", dtype), length)
        for start in range(0, length, chunk):
            span = SequenceMetadata(start, chunk, [], source=0 if start else NOWHERE, target=0)
            last = execute(ForwardBatch(tokens[start : start + chunk], [span], list(range(chunk))))
            assert last.isfinite().all()
        return last.clone()

    narrow, wide = logits(torch.bfloat16), logits(torch.float32)
    assert (narrow - wide).norm() < 0.05 * wide.norm()


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"linear_num_key_heads": 3}, "must divide linear_num_value_heads"),
        ({"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim"),
        ({"layer_types": ["linear_attention"]}, "must name all 3 layers"),
        ({"partial_rotary_factor": 0.1}, "whole pairs"),
        ({"rope_parameters": {"mrope_section": [4, 4]}}, "mrope_section"),
        ({"text_config": "large"}, "text_config"),
    ],
)
def test_faulty_config_is_named(qwen3_5, overrides, cause):
    with pytest.raises(SetupError, match=cause):
        Checkpoint.open(str(qwen3_5), overrides=overrides)
