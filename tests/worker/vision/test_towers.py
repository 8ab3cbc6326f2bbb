"""Each tower's tokens and embeddings are those of transformers."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.state import SequenceMetadata
from tailrace.protocol.errors import SetupError
from tailrace.worker.vision import tower
from tests.support.checkpoints import tiny_checkpoint
from tests.support.vision import image, tiny_vision_checkpoint
from tests.worker.models.running import edit_config, edit_weights
from tests.worker.vision.support import Sighted

GEMMAS = ["gemma3", "gemma4", "gemma4_unified"]
SIZES = [(1, 1), (48, 40), (7, 90), (301, 149), (20, 12), (200, 1), (100, 103)]


def assert_same_as_transformers(model, sizes):
    oracle, vision = model.oracle, model.vision()
    images = [image(seed, size) for seed, size in enumerate(sizes)]
    text = oracle.render("\n", *images, "\nWhat?")
    inputs = oracle.inputs(text, images)
    checked = vision.check(images)
    ids, _ = vision.expand(oracle.tokenizer.encode(text), checked)
    assert ids == inputs["input_ids"][0].tolist()

    step = ForwardBatch(list(ids), [SequenceMetadata(0, len(ids), [])], [])
    vision.media(ids, checked).fill(step, 0, len(ids))
    names = "pixel_values", "image_grid_thw", "pixel_attention_mask", "image_position_ids"
    with torch.no_grad():
        features = oracle.model.get_image_features(*(inputs[x] for x in names if x in inputs))
    scale = getattr(oracle.model.get_input_embeddings(), "embed_scale", 1)
    rows = [torch.cat(list(features.pooler_output)), *(features.get("deepstack_features") or ())]
    expected = torch.stack([x if torch.is_tensor(x) else torch.cat(x) for x in rows], dim=1)
    torch.testing.assert_close(
        step.embeddings * scale, expected.flatten(0, 1), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    "family", ["idefics3", "smolvlm", "qwen3_5", "qwen3_5_moe", "qwen3_vl", *GEMMAS]
)
def test_images_of_any_shape(sighted, family):
    assert_same_as_transformers(sighted(family), SIZES)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5", "gemma4"])
def test_work_cut_into_the_smallest_pieces(sighted, family, monkeypatch):
    monkeypatch.setattr(tower, "_CPU_PIECE", 1)
    assert_same_as_transformers(sighted(family), [(90, 70)])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"do_resize": False, "resample": 2}),
        ("qwen3_5", {"min_pixels": 1024, "max_pixels": 1500, "do_normalize": False}),
        ("gemma3", {"resample": 3, "do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}),
        ("gemma4", {"resample": 2, "do_normalize": True}),
    ],
)
def test_preprocessor_settings_are_followed(sighted, tmp_path, family, settings):
    model = Sighted(tiny_vision_checkpoint(tmp_path, family, **settings))
    assert_same_as_transformers(model, [(9, 9), (60, 45)])
    assert model.vision().fingerprint != sighted(family).vision().fingerprint


def test_preprocessor_may_lie_inside_the_processors_config(sighted, tmp_path):
    folder = shutil.copytree(sighted("idefics3").folder, tmp_path / "model")
    apart = folder / "preprocessor_config.json"
    settings = json.loads(apart.read_bytes())
    apart.unlink()
    with pytest.raises(SetupError, match=r"preprocessor_config.json is missing.*model-only"):
        Sighted(folder).vision()
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert Sighted(folder).vision().fingerprint == sighted("idefics3").vision().fingerprint


@pytest.mark.parametrize("fields", [{"rope_theta": 7.0}, {"num_attention_heads": 4}])
def test_qwens_tower_takes_transformers_other_spellings(tmp_path, fields):
    with edit_config(tiny_vision_checkpoint(tmp_path, "qwen3_5")) as config:
        del config["vision_config"]["rope_parameters"]
        config["vision_config"] |= fields
    assert_same_as_transformers(Sighted(tmp_path), [(60, 45)])


@pytest.mark.parametrize("setting", [{"do_resize": False}, {"merge_size": 4}, {"patch_size": 8}])
def test_preprocessor_setting_that_cannot_be_followed_is_refused(tmp_path, setting):
    with pytest.raises(SetupError, match=f"preprocessor's {min(setting)} is"):
        Sighted(tiny_vision_checkpoint(tmp_path, "qwen3_5", **setting)).vision()


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("idefics3", "model.connector.modality_projection.proj.bias"),
        ("qwen3_5", "model.visual.deepstack_merger_list.0.norm.weight"),
    ],
)
def test_tensor_with_no_place_in_the_tower_is_refused(sighted, tmp_path, family, name):
    folder = shutil.copytree(sighted(family).folder, tmp_path / "model")
    with edit_weights(folder) as tensors:
        tensors[name] = torch.ones(64)
    with pytest.raises(SetupError, match=f"hold the tensor {name}.*--language-model-only"):
        Sighted(folder).vision()


@pytest.mark.parametrize("blocks", [[0, 0], [0, 3]])
def test_features_of_a_block_that_the_tower_lacks_are_refused(sighted, tmp_path, blocks):
    folder = shutil.copytree(sighted("qwen3_vl").folder, tmp_path / "model")
    with edit_config(folder) as config:
        config["vision_config"]["deepstack_visual_indexes"] = blocks
    with pytest.raises(SetupError, match="must name different blocks of the tower's 3"):
        Sighted(folder).vision()


def test_text_model_has_no_vision(tmp_path):
    assert Sighted(tiny_checkpoint(tmp_path)).vision() is None


def test_towers_need_no_transformers():
    code = "import sys, tailrace.worker.vision; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
