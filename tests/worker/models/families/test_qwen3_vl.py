"""Qwen3-VL as it is published. tests/worker/vision has its answers about images."""

import shutil

import pytest

from tailrace.protocol.errors import SetupError
from tailrace.worker.models.checkpoint import Checkpoint, TransformersCheckpoint
from tests.support.checkpoints import tiny_checkpoint
from tests.support.quantized import Fp8, quantized_checkpoint
from tests.worker.models.families.support import SEQUENCES, assert_same
from tests.worker.models.running import cpu_backend, edit_weights, expected_logits, our_logits

GATE_UP = "model.language_model.layers.0.mlp.experts.gate_up_proj"


def turn(tensors):
    tensors |= {name: x.mT.contiguous() for name, x in tensors.items() if ".experts." in name}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Its experts have a row for each input, as those of Qwen's releases have."""
    folder = tiny_checkpoint(
        tmp_path_factory.mktemp("published"), "qwen3_vl_moe", mlp_only_layers=[1]
    )
    with edit_weights(folder) as tensors:
        if tensors[GATE_UP].shape != (8, 64, 192):
            turn(tensors)
    return folder


def logits(folder, **options):
    return our_logits(folder, cpu_backend("native"), SEQUENCES, **options)


@pytest.mark.parametrize("inner", [32, 64, 96], ids=["square gate", "square down", "oblong"])
def test_stacked_experts_may_lie_either_way_round(tmp_path, inner):
    tiny_checkpoint(tmp_path, "qwen3_vl_moe", moe_intermediate_size=inner)
    with edit_weights(tmp_path) as tensors:  # As transformers has them in memory.
        tensors |= {
            name: x.view((8, 2 * inner, 64) if "gate_up" in name else (8, 64, inner))
            for name, x in tensors.items()
            if ".experts." in name
        }
    expected = expected_logits(tmp_path, SEQUENCES)
    assert_same(logits(tmp_path), expected)
    with edit_weights(tmp_path) as tensors:
        turn(tensors)
    assert_same(logits(tmp_path), expected)


@pytest.mark.parametrize("expert_cache", [None, 50_000])
@pytest.mark.parametrize("block", [[32, 32], [16, 32]], ids=str)
def test_fp8_release_gives_the_logits_of_its_dequantized_weights(
    published, tmp_path, block, expert_cache
):
    folder = quantized_checkpoint(published, tmp_path / "a", Fp8(block), twin := tmp_path / "twin")
    assert Checkpoint.open(str(folder)).weights.packed[GATE_UP].shape == (8, 64, 192)
    assert_same(logits(folder, expert_cache=expert_cache), expected_logits(twin, SEQUENCES))


def test_quantize_rounds_turned_experts_along_their_inputs(published, tmp_path):
    with edit_weights(shutil.copytree(published, upright := tmp_path / "upright")) as tensors:
        turn(tensors)
    assert_same(logits(published, quantize="int8"), logits(upright, quantize="int8"))


def test_features_for_the_last_layer_are_not_native(published):
    overrides = {"vision_config": {"deepstack_visual_indexes": [0, 1, 2]}}
    checkpoint = Checkpoint.open(str(published), overrides=overrides)
    assert isinstance(checkpoint, TransformersCheckpoint)
    assert "features in the last layer" in checkpoint.reason


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ({"norm_topk_prob": False}, "sets norm_topk_prob"),
        ({"rope_parameters": {"mrope_section": [1, 2]}}, "mrope_section"),
        ({"rope_parameters": {"mrope_interleaved": False}}, "mrope_interleaved"),
    ],
)
def test_faulty_config_is_named(published, text, cause):
    with pytest.raises(SetupError, match=cause):
        Checkpoint.open(str(published), overrides={"text_config": text})
