"""Nemotron-H and Nemotron 3, in the shapes and layouts in which they are published."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from tailrace.kernels.cpu.backend import CpuBackend
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.checkpoint import Checkpoint, NativeCheckpoint
from tailrace.worker.models.config.parallel import check_size
from tailrace.worker.models.loader import load_model
from tests.support.checkpoints import tiny_checkpoint
from tests.support.published import published_checkpoint
from tests.support.quantized import quantized_checkpoint
from tests.worker.models.families.support import SEQUENCES, assert_same
from tests.worker.models.running import cpu_backend, expected_logits, our_logits

both_kernels = pytest.mark.parametrize("kernels", ["reference", "native"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("nemotron_h"), "nemotron_h")


@pytest.fixture(scope="module")
def expected(folder):
    return expected_logits(folder, SEQUENCES)


@both_kernels
@pytest.mark.parametrize(
    "config",
    [
        {"moe_latent_size": None, "n_group": 4, "topk_group": 2, "use_conv_bias": False},
        {"mlp_bias": True, "use_bias": True, "mamba_head_dim": 20, "layer_norm_epsilon": 0.1},
    ],
    ids=["as Nano", "with biases"],
)
def test_logits_equal_those_of_transformers(tmp_path, config, kernels):
    folder = tiny_checkpoint(tmp_path, "nemotron_h", **config)
    actual = our_logits(folder, cpu_backend(kernels), SEQUENCES)
    assert_same(actual, expected_logits(folder, SEQUENCES))


@pytest.mark.parametrize(
    "layers",
    [
        {"hybrid_override_pattern": "M-*ME", "time_step_limit": [0.0, float("inf")]},
        {"layers_block_type": ["mamba", "mlp", "attention", "mamba", "moe"]}
        | {"time_step_limit": [0, 1e308]},
    ],
    ids=["as Super", "as Ultra"],
)
def test_config_may_name_its_layers_as_each_release_does(folder, expected, tmp_path, layers):
    fields = json.loads((folder / "config.json").read_text())
    del fields["layers_block_type"]
    (tmp_path / "config.json").write_text(json.dumps(fields | layers))
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    assert isinstance(Checkpoint.open(str(tmp_path)), NativeCheckpoint)
    assert_same(our_logits(tmp_path, cpu_backend("native"), SEQUENCES), expected)


def test_drafting_layers_are_left_unread(folder, expected, tmp_path):
    tensors = load_file(folder / "model.safetensors")
    assert "backbone.layers.4.mixer.experts.0.up_proj.weight" in tensors  # As published.
    tensors["mtp.layers.0.eh_proj.weight"] = torch.full((64, 128), torch.nan)
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").symlink_to(folder / "config.json")
    assert_same(our_logits(tmp_path, cpu_backend("native"), SEQUENCES), expected)


def test_limit_on_time_steps_is_left_to_transformers(folder):
    checkpoint = Checkpoint.open(str(folder), overrides={"time_step_limit": [0.0, 0.5]})
    assert "time_step_limit" in checkpoint.reason


def test_ranks_must_share_the_groups_evenly(folder):
    config = Checkpoint.open(str(folder), overrides={"mamba_num_heads": 6, "n_groups": 3}).config
    with pytest.raises(SetupError, match=r"n_groups is 3, .*; use 1$"):
        check_size(config, 2)


@both_kernels
@pytest.mark.parametrize("layout", ["nvfp4", "fp8-tensors", "mixed-precision"])
def test_published_layout_gives_the_logits_of_its_weights(folder, tmp_path, layout, kernels):
    packed = published_checkpoint(folder, tmp_path / "packed", layout, tmp_path / "twin")
    actual = our_logits(packed, cpu_backend(kernels), SEQUENCES)
    assert_close(actual, expected_logits(tmp_path / "twin", SEQUENCES), atol=1e-3, rtol=0)


def test_experts_with_no_gate_may_be_in_activation_order(folder, tmp_path):
    twin, plain = tmp_path / "twin", r"lm_head|\.gate$|conv1d|embeddings|in_proj"
    packed = quantized_checkpoint(folder, tmp_path / "packed", "gptq-ordered", twin, plain)
    actual = our_logits(packed, cpu_backend("native"), SEQUENCES)
    assert_close(actual, expected_logits(twin, SEQUENCES), atol=1e-3, rtol=0)


@both_kernels
def test_expert_cache_holds_two_matrices_for_each_expert(folder, expected, kernels):
    backend, size = cpu_backend(kernels), 2 * 32 * 32 * 4
    assert load_model(Checkpoint.open(str(folder)), backend, 64, size).expert_cache
    assert_same(our_logits(folder, backend, SEQUENCES, expert_cache=size), expected)


def test_quantize_rounds_the_matrices(folder, expected):
    exact = torch.cat(expected)
    fine, coarse = (
        (torch.cat(our_logits(folder, cpu_backend("native"), SEQUENCES, quantize=x)) - exact).abs()
        for x in ("int8", "int4")
    )
    assert 0 < fine.median() < min(0.05 * exact.std(), coarse.median() / 2)


def test_8_bit_cache_stays_close(folder, expected):
    backend = CpuBackend(torch.float32, 1, int8_cache=True)
    errors = (torch.cat(our_logits(folder, backend, SEQUENCES)) - torch.cat(expected)).abs()
    assert 0.0001 < errors.median() < 0.05
