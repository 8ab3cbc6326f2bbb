"""GLM-4.5 and MiniMax M2 as they are published, and the routing that they share with DeepSeek."""

import functools
import shutil

import pytest
import torch

from tailrace.protocol.errors import SetupError
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.loader import memory_need
from tailrace.worker.models.weights.reader import MatrixReader
from tests.support.checkpoints import tiny_checkpoint
from tests.support.published import published_checkpoint
from tests.support.quantized import quantized_checkpoint
from tests.worker.models.families.support import SEQUENCES, assert_same
from tests.worker.models.running import (
    cpu_backend,
    edit_config,
    edit_weights,
    expected_logits,
    our_logits,
)

both = pytest.mark.parametrize("family", ["glm4_moe", "minimax_m2"])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return functools.cache(lambda family: tiny_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def folder(plain, family, tmp_path):
    return shutil.copytree(plain(family), tmp_path / "model")


def logits(folder, kernels="native", **options):
    return our_logits(folder, cpu_backend(kernels), SEQUENCES, **options)


@pytest.mark.parametrize("kernels", ["reference", "native"])
@pytest.mark.parametrize(
    "changes",
    [
        {"use_qk_norm": False, "n_shared_experts": 2, "norm_topk_prob": False},
        {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3},
    ],
    ids=["air", "groups"],
)
def test_glm_equals_transformers(tmp_path, changes, kernels):
    tiny_checkpoint(tmp_path, "glm4_moe", **changes)
    assert_same(logits(tmp_path, kernels), expected_logits(tmp_path, SEQUENCES))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("glm4_moe", "fp8-channel"),
        ("glm4_moe", "nvfp4"),
        ("minimax_m2", "fp8-blocks"),
        ("minimax_m2", "nvfp4-experts"),
    ],
)
def test_release_gives_the_logits_of_its_dequantized_weights(folder, tmp_path, layout):
    write = quantized_checkpoint if layout == "fp8-channel" else published_checkpoint
    packed = write(folder, tmp_path / "packed", layout, twin := tmp_path / "twin")
    assert any(".experts.7." in name for name in Checkpoint.open(str(packed)).weights.packed)
    assert_same(logits(packed), expected_logits(twin, SEQUENCES))


@pytest.mark.parametrize("family", ["glm4_moe"])
def test_glms_drafting_layer_is_neither_read_nor_counted(plain, family, folder):
    with edit_weights(folder) as tensors:
        tensors["model.layers.2.eh_proj.weight"] = torch.ones(64, 128)
        tensors["model.layers.2.shared_head.head.weight"] = torch.ones(256, 64)
    assert_same(logits(folder), logits(plain(family)))
    opened = (Checkpoint.open(str(x)) for x in (folder, plain(family)))
    needs = {memory_need(x, MatrixReader(x.weights, cpu_backend("native")), None) for x in opened}
    assert len(needs) == 1


@pytest.mark.parametrize("family", ["minimax_m2"])
def test_minimax_takes_its_own_spellings_and_transformers(folder, tmp_path):
    from transformers import AutoModelForCausalLM

    expected = expected_logits(folder, SEQUENCES)
    renamed = tmp_path / "renamed"
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(
        renamed, save_original_format=False
    )
    with edit_config(folder) as config:
        del config["rope_parameters"]
        config.pop("partial_rotary_factor", None)
        config |= {"rotary_dim": 16, "qk_norm_type": "per_layer", "scoring_func": "sigmoid"}
    for saved, name in [
        (folder, "block_sparse_moe.experts.0.w3.weight"),
        (renamed, "mlp.gate.weight"),
    ]:
        assert f"model.layers.0.{name}" in Checkpoint.open(str(saved)).weights.stored
        assert_same(logits(saved, "reference"), expected)


@both
def test_experts_read_on_demand_equal_resident_ones(folder):
    assert_same(logits(folder, expert_cache=3 * 3 * 64 * 32 * 4), logits(folder))


@both
@pytest.mark.parametrize(
    ("options", "loading"),
    [({}, {}), ({"int8_cache": True}, {}), ({}, {"quantize": "int8"})],
    ids=["bfloat16", "int8 cache", "int8 weights"],
)
def test_rounding_stays_close(folder, options, loading):
    backend = type(cpu_backend("native"))(torch.bfloat16, 1, **options)
    errors = torch.cat(our_logits(folder, backend, SEQUENCES, **loading)) - torch.cat(
        logits(folder)
    )
    # The median, because rounding sends a few tokens to other experts.
    assert 0 < errors.abs().median() < 0.15


@pytest.mark.parametrize(
    ("family", "overrides", "cause"),
    [
        ("glm4_moe", {"n_group": 3}, r"n_group \(3\) must divide n_routed_experts \(8\)"),
        ("glm4_moe", {"n_group": 8}, "groups of at least two"),
        ("glm4_moe", {"topk_group": 2}, r"topk_group \(2\) must be at most n_group \(1\)"),
        ("glm4_moe", {"n_group": 4, "num_experts_per_tok": 3}, r"num_experts_per_tok \(3\)"),
        ("glm4_moe", {"topk_method": "greedy"}, "sets topk_method"),
        ("minimax_m2", {"scoring_func": "softmax"}, "sets scoring_func"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "sets qk_norm_type"),
    ],
)
def test_faulty_config_is_named(plain, family, overrides, cause):
    with pytest.raises(SetupError, match=cause):
        Checkpoint.open(str(plain(family)), overrides=overrides)
