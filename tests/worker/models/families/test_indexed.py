"""DeepSeek V3.2 and GLM-5, whose indexers choose the tokens to attend to."""

import functools
import re
import shutil

import pytest
import torch

from tailrace.kernels.interface.packed import quantize_matrix
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.loader import load_model
from tests.support.adapters import peft_logits, save_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.published import published_checkpoint
from tests.worker.models.families.support import SEQUENCES, assert_same
from tests.worker.models.running import (
    adapted_logits,
    cpu_backend,
    edit_config,
    edit_weights,
    expected_logits,
    our_logits,
)

DEEPSEEK, GLM = "deepseek_v32", "glm_moe_dsa"
every_family = pytest.mark.parametrize("family", [DEEPSEEK, GLM])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return functools.cache(lambda family: tiny_checkpoint(tmp_path_factory.mktemp(family), family))


@every_family
@pytest.mark.parametrize("kernels", ["reference", "native"])
def test_logits_equal_transformers_where_the_indexer_drops_tokens(plain, family, kernels):
    folder, backend = plain(family), cpu_backend(kernels)
    sparse = our_logits(folder, backend, SEQUENCES)
    assert_same(sparse, expected_logits(folder, SEQUENCES))
    dense = our_logits(folder, backend, SEQUENCES, overrides={"index_topk": len(SEQUENCES[0])})
    kept, change = Checkpoint.open(str(folder)).config.index_topk, (sparse[0] - dense[0]).abs()
    assert change[:kept].max() < 1e-4
    assert change[2 * kept :].amax(dim=1).min() > 0.1


@pytest.mark.parametrize(
    ("family", "layout"),
    [(DEEPSEEK, "fp8-ue8m0"), (GLM, "fp8-blocks"), (GLM, "nvfp4"), (GLM, "nvfp4-experts")],
)
def test_release_gives_the_logits_of_its_dequantized_weights(plain, tmp_path, family, layout):
    folder = published_checkpoint(plain(family), tmp_path / "packed", layout, tmp_path / "twin")
    actual = our_logits(folder, cpu_backend("native"), SEQUENCES)
    assert_same(actual, expected_logits(tmp_path / "twin", SEQUENCES))


@pytest.mark.parametrize(
    "sharing",
    [
        {"index_topk_pattern": "FSSF"},
        {"index_topk_pattern": ["full", "full", "shared", "shared"]},
        {"index_topk_freq": 2, "index_skip_topk_offset": 1},
    ],
    ids=["letters", "list", "frequency"],
)
def test_layers_may_be_told_to_share_indexers_that_they_have(tmp_path, sharing):
    tiny_checkpoint(tmp_path, GLM, indexer_types=["full"] * 4)
    with edit_config(tmp_path) as fields:
        fields |= {"indexer_types": None, **sharing}
    actual = our_logits(tmp_path, cpu_backend("native"), SEQUENCES)
    assert_same(actual, expected_logits(tmp_path, SEQUENCES))


def test_quantize_leaves_the_indexers_keys_and_weights_alone(plain, tmp_path):
    exact = re.compile(r"\.(gate|kv_b_proj|wk|weights_proj)\.")
    with edit_weights(rounded := shutil.copytree(plain(GLM), tmp_path / "rounded")) as tensors:
        for name, tensor in tensors.items():
            if tensor.ndim == 2 and not exact.search(name):
                tensors[name] = quantize_matrix(tensor, "int8").unpack().contiguous()
    actual = our_logits(plain(GLM), cpu_backend("reference"), SEQUENCES, quantize="int8")
    assert_same(actual, expected_logits(rounded, SEQUENCES))


def test_only_layers_with_an_indexer_cache_its_keys(plain):
    checkpoint = Checkpoint.open(str(plain(GLM)))
    config, backend = checkpoint.config, cpu_backend("native", torch.bfloat16)
    latents = config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim)
    keys = config.indexer_types.count("full") * config.index_head_dim
    footprint = load_model(checkpoint, backend, 64).footprint
    assert footprint.page == backend.page_size * (latents + keys) * 2


def test_adapter_may_change_the_indexer(plain, tmp_path):
    modules = ["q_a_proj", "wq_b", "wk", "weights_proj"]
    adapter, tokens = save_adapter(plain(GLM), tmp_path, target_modules=modules), SEQUENCES[2]
    (actual,) = adapted_logits(plain(GLM), cpu_backend("native"), [adapter], [tokens])
    assert_same(actual, peft_logits(plain(GLM), adapter, tokens))


def test_experts_read_on_demand_equal_resident_ones(plain):
    resident, on_demand = (
        our_logits(plain(GLM), cpu_backend("native"), SEQUENCES, expert_cache=size)
        for size in (None, 2**17)
    )
    torch.testing.assert_close(on_demand, resident, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"indexer_types": ["shared", "full", "full", "full"]}, "first layer must have an indexer"),
        ({"indexer_types": ["full"]}, "indexer_types must name all 4 layers"),
        ({"indexer_types": None, "index_topk_pattern": "FXFF"}, "index_topk_pattern"),
        ({"index_head_dim": 4}, r"index_head_dim \(4\) must be at least qk_rope_head_dim"),
        ({"q_lora_rank": None}, "q_lora_rank"),
    ],
)
def test_config_that_no_indexer_can_follow_is_refused(plain, overrides, cause):
    with pytest.raises(SetupError, match=cause):
        Checkpoint.open(str(plain(GLM)), overrides=overrides)
