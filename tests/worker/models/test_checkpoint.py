import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tailrace.kernels.interface.state import PagedKV
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.families.idefics3 import Idefics3Config
from tailrace.worker.models.loader import load_model
from tests.support.checkpoints import tiny_checkpoint
from tests.worker.models.running import cpu_backend, our_logits, random_tokens

NORM = "model.norm.weight"
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("original"), "qwen2", tie_word_embeddings=True)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def sharded(original, tmp_path):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(original)
    model.save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    return tmp_path / "sharded"


def edit_tensors(folder, edit):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    save_file(edit(tensors), folder / "model.safetensors")


def logits(folder):
    return our_logits(folder, cpu_backend("reference"), random_tokens(5))[0]


def refusal(model, **options):
    with pytest.raises(SetupError) as caught:
        load_model(Checkpoint.open(str(model), **options), cpu_backend("reference"), 16)
    message = str(caught.value)
    assert "\n" not in message
    assert "; " in message, "a cause, then a remedy"
    return message


def test_real_checkpoint_is_described(smol):
    checkpoint = Checkpoint.open(str(smol))
    assert (checkpoint.vocab_size, checkpoint.max_positions) == (49152, 8192)
    assert (checkpoint.dtype, checkpoint.parameters) == (torch.bfloat16, 134_515_008)
    assert checkpoint.shapes == [PagedKV(9, 3, 64, 0.125)] * 30
    assert checkpoint.stop_ids == {2}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_mark_is_ignored(original, folder, encoding):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding)
    assert torch.equal(logits(folder), logits(original))


def test_yarn_lengthens_the_context(folder):
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}
    assert Checkpoint.open(str(folder), overrides={"rope_scaling": yarn}).max_positions == 4096


@pytest.mark.parametrize(
    "window",
    [
        {"use_sliding_window": False, "max_window_layers": 0},
        {"use_sliding_window": True, "max_window_layers": 2},
        {"use_sliding_window": True, "max_window_layers": 0, "max_position_embeddings": 8},
    ],
)
def test_window_that_never_applies_is_accepted(folder, window):
    overrides = {"sliding_window": 8, "layer_types": None} | window
    assert len(Checkpoint.open(str(folder), overrides=overrides).shapes) == 2


def test_shards_hold_the_same_model(original, sharded):
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert torch.equal(logits(sharded), logits(original))


@pytest.mark.parametrize("names", [["lm_head.weight"], ["lm_head.weight", EMBEDDING]])
def test_tied_table_may_be_stored_under_either_name(original, folder, names):
    def rename(tensors):
        table = tensors.pop(EMBEDDING)
        return tensors | {name: table.clone() for name in names}

    edit_tensors(folder, rename)
    assert torch.equal(logits(folder), logits(original))
    assert Checkpoint.open(str(folder)).parameters == Checkpoint.open(str(original)).parameters


def test_fingerprint_follows_config_and_weights_but_not_the_place(original, folder):
    def fingerprint(where, **overrides):
        return Checkpoint.open(str(where), overrides=overrides).fingerprint

    assert fingerprint(folder) == fingerprint(original)
    assert fingerprint(folder, rope_theta=99) != fingerprint(original)
    edit_tensors(folder, lambda tensors: tensors | {NORM: tensors[NORM] * 1.01})
    assert fingerprint(folder) != fingerprint(original)


@pytest.mark.parametrize(
    ("model_type", "overrides", "is_packed", "expected"),
    [
        ("llama", {}, False, "069d9923a552f2d9e2e2aca9909d4642"),
        (
            "llama",
            {"rope_scaling": {"type": "linear", "factor": 2}},
            False,
            "abb4c511e1e87c5610224a1002c05140",
        ),
        ("llama", {}, True, "63aee51d41648f3f561eecd751581386"),
        ("gemma", {}, False, "4aea6809b16ce255c8dc022bbf563bf6"),
    ],
    ids=["plain", "overridden", "quantized by a side file", "through transformers"],
)
def test_fingerprint_is_that_of_the_first_release(
    tmp_path, model_type, overrides, is_packed, expected
):
    """It is part of a pool's id, so another value would strand the jobs of a running fleet."""
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
    config = dict.fromkeys(sizes, 8) | {"model_type": model_type, "num_attention_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_theta": 500}))
    tensors = {NORM: torch.arange(8.0)}
    if is_packed:
        (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
        tensors["lm_head.weight"] = torch.eye(8).to(torch.float8_e4m3fn)
        tensors["lm_head.weight_scale"] = torch.ones(1)
    save_file(tensors, tmp_path / "model.safetensors")
    assert Checkpoint.open(str(tmp_path), overrides=overrides).fingerprint == expected


@pytest.mark.parametrize(
    "overrides",
    [{"hidden_act": "gelu"}, {"rope_scaling": {"type": "dynamic", "factor": 2.0}}],
)
def test_config_beyond_the_native_file_goes_to_transformers(original, overrides):
    checkpoint = Checkpoint.open(str(original), overrides=overrides)
    config = checkpoint.architecture.config
    assert load_model(checkpoint, cpu_backend("reference"), 16).implementation == "transformers"
    assert config.hidden_act == checkpoint.fields["hidden_act"]
    assert config.rope_parameters == checkpoint.fields["rope_parameters"]


def test_loaded_model_needs_its_files_no_more(folder):
    model = load_model(Checkpoint.open(str(folder)), cpu_backend("reference"), 16)
    maps = Path("/proc/self/maps")
    assert len(model.state) == 2
    assert not maps.exists() or str(folder) not in maps.read_text()


def test_weights_that_do_not_fit_are_explained(original):
    backend = cpu_backend("reference")
    backend.vocabulary = lambda weight: torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(SetupError, match="do not fit in the free memory of cpu"):
        load_model(Checkpoint.open(str(original)), backend, 16)


def test_smolvlm_takes_llamas_defaults_for_the_sizes_that_it_leaves_out():
    from transformers import LlamaConfig

    ours, theirs = Idefics3Config.parse({"text_config": {"model_type": "llama"}}), LlamaConfig()
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
    for name in (*sizes, "num_attention_heads", "max_position_embeddings"):
        assert getattr(ours, name) == getattr(theirs, name)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "Qwen2ForSequenceClassification"),
        ({"architectures": 3}, "architectures"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"rope_scaling": {"type": "yarn"}}, "`factor`"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor"),
        ({"rope_scaling": "yarn"}, "RoPE"),
        (
            {"use_sliding_window": True, "sliding_window": 8, "layer_types": ["sliding_attention"]},
            "layer_types must name all",
        ),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"intermediate_size": 100}, "shape [96, 64], where the config implies [100, 64]"),
        ({"tie_word_embeddings": False}, "lack the tensor lm_head.weight"),
    ],
)
def test_config_that_cannot_be_served_is_named(original, overrides, cause):
    assert cause in refusal(original, overrides=overrides)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("config.json", lambda data: data[:-20], "not valid JSON"),
        ("config.json", lambda data: b"\xff" + data, "not valid JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("generation_config.json", lambda data: b"", "not valid JSON"),
        ("generation_config.json", lambda data: b'{"top_p": 7}', "top_p"),
        ("model.safetensors", lambda data: data[:-1], "cut short"),
        ("model.safetensors", lambda data: data[:100], "cut short"),
        ("model.safetensors", lambda data: b"", "cut short"),
        ("model.safetensors", lambda data: b"<html>Not found</html>", "not a safetensors file"),
        ("model.safetensors", lambda data: data.replace(b'"F32"', b'"F16"'), "not a safetensors"),
        ("model.safetensors", lambda data: b"version https://git-lfs...", "git lfs pull"),
    ],
)
def test_damaged_file_is_named(folder, name, damage, cause):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    message = refusal(folder)
    assert name in message
    assert cause in message


def test_missing_shard_is_named(sharded):
    shard = max(sharded.glob("*.safetensors"))
    shard.unlink()
    assert f"{shard.name} is missing" in refusal(sharded)


def test_index_cannot_point_outside_its_folder(folder, sharded):
    index = {"weight_map": {NORM: f"../{folder.name}/model.safetensors"}}
    (sharded / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "inside its own folder" in refusal(sharded)


def test_pickled_weights_are_refused(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert ".bin" in refusal(folder)


def test_integer_weights_are_refused_though_the_config_is_silent(folder):
    edit_tensors(folder, lambda tensors: tensors | {NORM: tensors[NORM].to(torch.int8)})
    assert "stored as I8" in refusal(folder)


@pytest.mark.parametrize("path", ["absent", ".", "model/config.json"])
def test_path_that_holds_no_model_is_named(folder, path):
    assert "not a folder with a config.json" in refusal(folder.parent / path)


def test_folder_has_no_revisions(folder):
    assert "--revision" in refusal(folder, revision="main")
